"""Two finished models, paired, on images that neither was trained or chosen on."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from spotsweep.data.dataset import Manifest
from spotsweep.data.listing import Item
from spotsweep.hashing import image_hash
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.significance import PairedTest, Predictions, paired_test
from spotsweep.serving.classifier import Classifier

CHUNK = 256
UNKNOWN = 1e-12  # The probability that a model gives to a class that it does not know.
FEWEST_SHARED = 10  # Images, to tell whether two data sets label them alike.
LEAST_AGREEMENT = 0.5  # Cohen's kappa. It leaves room for corrected labels.


@dataclass(frozen=True)
class Model:
    classifier: Classifier
    manifest: Manifest  # Of the sweep that made it.
    source: str


@dataclass(frozen=True)
class Comparison:
    test: PairedTest | None  # None if there was no image to compare them on.
    missing: int  # Images that would have counted, but are gone from the source or have changed.


def task_difference(first: Model, second: Model) -> str | None:
    """Why the second model may not do the first one's job, if it may not. It can know more classes."""
    if lost := [name for name in first.classifier.classes if name not in second.classifier.classes]:
        return f"it lacks the class {lost[0]!r}"
    theirs, known = _labels(first.manifest), set(first.classifier.classes)
    pairs = [
        (theirs[key], label) for key, label in _labels(second.manifest).items() if key in theirs and label in known
    ]
    if len(pairs) >= FEWEST_SHARED and len(set(pairs)) > 1:
        if _kappa(pairs) >= LEAST_AGREEMENT:
            return None
        return f"its data gives other labels to {sum(a != b for a, b in pairs):,} of {len(pairs):,} shared images"
    if first.source == second.source:
        return None
    return f"its data is {second.source}, which has too few images in common with {first.source}"


def _labels(manifest: Manifest) -> dict[str, str]:
    return dict(zip(manifest.identities, manifest.labels, strict=True))


def _kappa(pairs: list[tuple[str, str]]) -> float:
    """Agreement beyond chance: two tasks in which most images are `good` agree on most by chance."""
    first, second = (Counter(labels) for labels in zip(*pairs, strict=True))
    chance = sum(first[label] * second[label] for label in first) / len(pairs) ** 2
    return (sum(a == b for a, b in pairs) / len(pairs) - chance) / (1 - chance)


def compare(first: Model, second: Model, items: list[Item], objective: Objective) -> Comparison:
    """On the second model's test images, which are looked for among `items`. `objective` is the second's."""
    manifest, groups = second.manifest, unseen_images(first.manifest, second.manifest)
    classes = list(dict.fromkeys([*second.classifier.classes, *first.classifier.classes]))
    names = {name for identity, name in zip(manifest.identities, manifest.names, strict=True) if identity in groups}
    found, outputs = list[str](), (list[Predictions](), list[Predictions]())
    images = _find(set(groups), sorted(items, key=lambda item: item.name not in names))
    while chunk := dict(islice(images, CHUNK)):
        found += chunk
        for model, parts in zip((first, second), outputs, strict=True):
            parts.append(_predict(model.classifier, list(chunk.values()), classes))
    if not found:
        return Comparison(None, len(groups))
    label_of, numbers = _labels(manifest), {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[label_of[identity]] for identity in found])
    # The rate that a working point leaves free can be won by giving up the other, so both must count.
    metric = "balanced_accuracy" if objective.has_operating_point else objective.metric
    models = _joined(outputs[0]), _joined(outputs[1])
    test = paired_test(metric, labels, np.array([groups[identity] for identity in found]), models, objective.positive)
    return Comparison(test, len(groups) - len(found))


def unseen_images(first: Manifest, second: Manifest) -> dict[str, str]:
    """The identities of the second's test images whose group neither model has seen, each with that group.

    A group that only one of the two sweeps knew of counts for both. An image with no group is a group of its own.
    """
    memberships: dict[str, list[str]] = {}
    for manifest in (second, first):
        for identity, group in zip(manifest.identities, manifest.groups, strict=True):
            memberships.setdefault(identity, []).extend([f"group {group}"] if group else [])
    seen = {
        key
        for manifest in (first, second)
        for identity, split in zip(manifest.identities, manifest.splits, strict=True)
        if split != "test"
        for key in (identity, *memberships[identity])
    }
    keys = {identity: [*memberships[identity], identity] for identity in second.identities}
    return {identity: its[0] for identity, its in keys.items() if seen.isdisjoint(its)}


def _find(wanted: set[str], items: list[Item]) -> Iterator[tuple[str, bytes | np.ndarray]]:
    """Images by their identities, whatever they are called now."""
    for item in items:
        if not wanted:
            return
        try:
            image = item.load()
        except (OSError, LookupError, ValueError):  # Its file has gone, or is now another table.
            continue
        identity = image_hash(image)
        if identity in wanted:
            wanted.remove(identity)
            yield identity, image


def _predict(classifier: Classifier, images: list[bytes | np.ndarray], classes: list[str]) -> Predictions:
    rows, numbers = classifier.predict(images), {name: number for number, name in enumerate(classes)}
    logs = np.full((len(rows), len(classes)), math.log(UNKNOWN))
    logs[:, [numbers[name] for name in classifier.classes]] = np.log(np.maximum([row[2:] for row in rows], UNKNOWN))
    return Predictions(np.array([numbers[row[0]] for row in rows]), logs)


def _joined(parts: list[Predictions]) -> Predictions:
    return Predictions(np.hstack([each.decisions for each in parts]), np.vstack([e.log_probabilities for e in parts]))
