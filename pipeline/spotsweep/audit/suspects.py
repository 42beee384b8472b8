"""Ranking labels by how strongly out-of-fold predictions contradict them."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from spotsweep.data.dataset import Manifest
from spotsweep.data.folds import assign_folds
from spotsweep.errors import BadInput
from spotsweep.training.epoch import balancing_weights
from spotsweep.training.linear import Targets, fit_linear
from spotsweep.training.losses import LOSSES
from spotsweep.training.probe import MAX_VALUES

FOLDS = 5
MIN_GROUPS = 3  # With fewer, the model that judges one of a class's images has seen at most one other.
UNDECIDED = 0.5  # The score of a label that is as likely as the best other class.


def rare_classes(images: pd.DataFrame) -> list[str]:
    """Return the classes that have too few groups for their labels to be checked."""
    counts = images.groupby("label")["group"].nunique()
    return list(counts.index[counts < MIN_GROUPS])


def has_conflict(images: pd.DataFrame) -> pd.Series:
    """Return whether each image has a copy with another label."""
    return images.groupby("key")["label"].transform("nunique") > 1


def checked_classes(images: pd.DataFrame) -> list[str]:
    """Return the classes that a model can learn to tell apart. Raise if an audit could find nothing at all."""
    classes = sorted(set(images["label"]) - set(rare_classes(images)))
    if len(classes) >= 2:
        return classes
    if has_conflict(images).any():
        return []
    raise BadInput(
        f"data.source: an audit needs two classes with at least {MIN_GROUPS} different images, or groups, and this "
        f"source has {len(classes)}. An image and its near-copies count as one. Add more images."
    )


def rank_labels(images: pd.DataFrame, features: Tensor) -> pd.DataFrame:
    """Add the columns `suggested` and `score`, and sort the likeliest wrong labels first.

    `images` has a row for each row of `features`, with its `path`, its `label`, the `key` that its copies share, and
    its `group`. The score is the probability of the best other class, given that either it or the label is right.
    """
    ranked = images.assign(suggested=images["label"], score=0.0)
    if classes := checked_classes(images):
        is_checked = images["label"].isin(classes).to_numpy()
        labels = pd.Index(classes).get_indexer(images["label"][is_checked])
        groups = images["group"].to_numpy()[is_checked]
        probabilities = _out_of_fold(features[np.flatnonzero(is_checked)], labels, groups, len(classes))
        ranked.loc[is_checked, "suggested"] = np.array(classes, object)[probabilities.argmax(1)]
        ranked.loc[is_checked, "score"] = _scores(probabilities, labels)
    ranked["score"] = _with_conflicts(ranked)
    return ranked.sort_values(["score", "path"], ascending=[False, True])


def _out_of_fold(features: Tensor, labels: np.ndarray, groups: np.ndarray, classes: int) -> np.ndarray:
    """Return each image's class probabilities, from a linear probe that has seen no image of its group."""
    most_rows = MAX_VALUES // max(features.shape[1], FOLDS * classes)
    rows = _sample(labels, groups, most_rows)
    weights = np.sqrt(balancing_weights(labels[rows], classes))[labels[rows]]
    targets = Targets(torch.from_numpy(labels[rows]), torch.tensor(weights).float(), classes, LOSSES["cross_entropy"])
    fit = fit_linear(features[rows], targets, torch.from_numpy(_folds(labels[rows], groups[rows])), every_fold=True)
    logits = F.linear(features, fit.weight, fit.bias)  # These are out of fold for the rows outside the sample.
    logits[rows] = fit.held_out_logits
    return logits.double().softmax(1).numpy()


def _sample(labels: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    """Return about `size` rows, or all if there are fewer. They are whole groups, and rare classes are kept whole."""
    rank_in_class = pd.Series(labels).groupby(labels).cumcount().to_numpy()
    first = np.argsort(rank_in_class, kind="stable")[:size]
    return np.flatnonzero(np.isin(groups, groups[first]))


def _folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    names = list(map(str, groups))
    manifest = Manifest(
        identities=names, names=names, labels=list(map(str, labels)), splits=["train"] * len(names), groups=[*names]
    )
    _, folds = np.unique(assign_folds(manifest, FOLDS), return_inverse=True)
    return folds


def _scores(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    is_label = labels[:, None] == np.arange(probabilities.shape[1])
    best_other = np.where(is_label, 0, probabilities).max(1)
    return best_other / (best_other + probabilities[is_label])


def _with_conflicts(images: pd.DataFrame) -> pd.Series:
    """Return the scores, raised for copies whose labels differ: only the likeliest of those labels can be right."""
    scores = images["score"]
    is_likeliest = scores == images.groupby("key")["score"].transform("min")
    raised = scores.clip(lower=UNDECIDED).where(is_likeliest, 1.0)
    return scores.mask(has_conflict(images), raised)
