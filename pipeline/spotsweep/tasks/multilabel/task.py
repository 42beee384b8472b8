"""The task of giving each image any number of tags."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from spotsweep.errors import BadInput
from spotsweep.formatting import counted
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.rules import Rule, TagRule, join_tags
from spotsweep.spec.config import Config
from spotsweep.tasks.base import TWO_CLASS_SETTINGS, Task
from spotsweep.tasks.multilabel.calibration import fit_platt, fit_thresholds
from spotsweep.tasks.multilabel.scores import TagScores
from spotsweep.tasks.scores import RANKED_METRICS
from spotsweep.tasks.targets import LabelsBySplit, TargetSummary, in_order

MIN_STRATUM = 10  # Each stratum gives the held-out splits an image, so smaller ones are pooled.
SMALL_STRATA = "[]"
FEW_POSITIVES = 5


class MultiLabel(Task):
    """A label is a JSON list of tags. The targets are 0 or 1 for each tag, and a network gives a logit for each."""

    name = "multilabel"
    rule_type = TagRule
    loss = "binary_cross_entropy"
    metrics = ("map", "f1", "macro_f1", "micro_f1", "auc", "loss")
    headline = ("map", "f1", "micro_f1")
    refused = ("train.loss", "data.balance", *TWO_CLASS_SETTINGS)

    @staticmethod
    def strata(labels: Sequence[str]) -> list[str]:
        """An image counts for its rarest tag, which is the one that a split is likeliest to lack."""
        tags = list(map(json.loads, labels))
        counts = Counter(chain.from_iterable(tags))
        rarest = [min(own, key=lambda tag: (counts[tag], tag), default="") for own in tags]
        sizes = Counter(rarest)
        return [tag if sizes[tag] >= MIN_STRATUM else SMALL_STRATA for tag in rarest]

    @classmethod
    def summarise(cls, labels: LabelsBySplit, order: list[str]) -> TargetSummary:
        if len(set(labels["train"])) < 2:
            raise BadInput("data.source: all the training images have the same tags. Check data.label_column.")
        counts = {split: Counter(chain.from_iterable(map(json.loads, labels[split]))) for split in labels}
        tags = in_order(set().union(*counts.values()), order)
        return TargetSummary(
            task=cls.name,
            classes=tags,
            counts={split: [counts[split][tag] for tag in tags] for split in labels},
            sizes={split: len(labels[split]) for split in labels},
        )

    @staticmethod
    def classes_in(label: str) -> list[str]:
        return list(json.loads(label))

    @staticmethod
    def show(label: str) -> str:
        return join_tags(json.loads(label))

    def describe(self) -> str:
        return counted(len(self.classes), "tag")

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        indices = {tag: index for index, tag in enumerate(self.classes)}
        targets = np.zeros((len(labels), len(self.classes)), bool)
        for row, label in enumerate(labels):
            targets[row, [indices[tag] for tag in json.loads(label)]] = True
        return targets

    def fit_rule(
        self, objective: Objective, outputs: np.ndarray, targets: np.ndarray, balance: str, *, for_selection: bool
    ) -> TagRule:
        ones = np.ones(len(self.classes))
        if for_selection and objective.metric in RANKED_METRICS:  # They need no thresholds.
            return TagRule(self.classes, scale=ones, offset=0 * ones, thresholds=ones / 2)
        scale, offset = fit_platt(outputs, targets)
        return TagRule(self.classes, scale, offset, fit_thresholds(outputs, targets))

    def scores(
        self, objective: Objective, rule: Rule, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray
    ) -> TagScores:
        assert isinstance(rule, TagRule)
        return TagScores(objective, rule, outputs, targets, groups)

    def too_few_images(self, objective: Objective) -> str | None:
        rare = sum(0 < count < FEW_POSITIVES for count in self.summary.counts["test"])
        if rare <= len(self.classes) / 10:
            return None
        return (
            f"{rare:,} of the {len(self.classes):,} tags have fewer than {FEW_POSITIVES} test images. Their average "
            "precision is noisy, and higher than it would be on more images, so the mean over tags is too."
        )

    def _objective(self, config: Config, defaults: int) -> Objective:
        return Objective(metric=config.search.metric or "map")
