"""A paired comparison of two finished models, on images that neither was trained or chosen on."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from spotsweep.data.dataset import Manifest
from spotsweep.data.listing import Item
from spotsweep.hashing import image_hash
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.significance import PairedTest, Predictions, paired_test
from spotsweep.serving.classifier import Classifier

BATCH_SIZE = 256
MIN_PROBABILITY = 1e-12  # A model also gives this probability to a class that it does not know.
MIN_SHARED_IMAGES = 10  # It takes this many to tell whether two data sets label their images alike.
MIN_KAPPA = 0.5  # Cohen's kappa between two data sets' labels. It leaves room for corrected labels.


@dataclass(frozen=True)
class Model:
    """A finished model, with the manifest and the data source of the sweep that made it."""

    classifier: Classifier
    manifest: Manifest
    source: str


@dataclass(frozen=True)
class Comparison:
    """A comparison holds the paired test of two models, and counts the images that the test had to leave out."""

    test: PairedTest | None  # None if there was no image to compare them on.
    missing: int  # Images that would have counted, but are gone from the source or have changed.


def task_difference(first: Model, second: Model) -> str | None:
    """Return why the second model seems to be for another task than the first, or None. It may know more classes."""
    if lost := [name for name in first.classifier.classes if name not in second.classifier.classes]:
        return f"it lacks the class {lost[0]!r}"
    pairs = _shared_labels(first, second)
    if len(pairs) >= MIN_SHARED_IMAGES and len(set(pairs)) > 1:
        if _kappa(pairs) >= MIN_KAPPA:
            return None
        relabelled = sum(old != new for old, new in pairs)
        return f"its data gives other labels to {relabelled:,} of {len(pairs):,} shared images"
    if first.source == second.source:
        return None
    return f"its data is {second.source}, which has too few images in common with {first.source}"


def compare(first: Model, second: Model, items: list[Item], objective: Objective) -> Comparison:
    """Compare the models on the second one's test images, found among `items`. `objective` is the second one's."""
    group_of = unseen_images(first.manifest, second.manifest)
    classes = list(dict.fromkeys([*second.classifier.classes, *first.classifier.classes]))
    images = _find(set(group_of), _likeliest_first(items, second.manifest, group_of))
    found: list[str] = []
    first_batches: list[Predictions] = []
    second_batches: list[Predictions] = []
    while batch := dict(islice(images, BATCH_SIZE)):
        found.extend(batch)
        first_batches.append(_predict(first.classifier, list(batch.values()), classes))
        second_batches.append(_predict(second.classifier, list(batch.values()), classes))
    if not found:
        return Comparison(None, len(group_of))

    label_of = _labels(second.manifest)
    class_index = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_index[label_of[identity]] for identity in found])
    groups = np.array([group_of[identity] for identity in found])
    # A model can win the rate that an operating point leaves free by giving up the other, so both must count.
    metric = "balanced_accuracy" if objective.has_operating_point else objective.metric
    predictions = _concatenate(first_batches), _concatenate(second_batches)
    test = paired_test(metric, labels, groups, predictions, objective.positive)
    return Comparison(test, len(group_of) - len(found))


def unseen_images(first: Manifest, second: Manifest) -> dict[str, str]:
    """Return the second manifest's test images whose group neither model has seen, as that group by image identity.

    A group that only one of the two sweeps knew of counts for both. An image with no group is a group of its own.
    """
    groups_of = _groups_by_identity([second, first])
    seen: set[str] = set()
    for manifest in (first, second):
        for identity, split in zip(manifest.identities, manifest.splits, strict=True):
            if split != "test":
                seen.update([identity, *groups_of[identity]])
    unseen = {}
    for identity in second.identities:
        groups = [*groups_of[identity], identity]
        if seen.isdisjoint(groups):
            unseen[identity] = groups[0]
    return unseen


def _groups_by_identity(manifests: list[Manifest]) -> dict[str, list[str]]:
    groups_of: dict[str, list[str]] = defaultdict(list)
    for manifest in manifests:
        for identity, group in zip(manifest.identities, manifest.groups, strict=True):
            if group:
                groups_of[identity].append(f"group {group}")
    return groups_of


def _labels(manifest: Manifest) -> dict[str, str]:
    return dict(zip(manifest.identities, manifest.labels, strict=True))


def _shared_labels(first: Model, second: Model) -> list[tuple[str, str]]:
    """Return both labels of each image that the models share, unless the second label is a new class."""
    first_labels = _labels(first.manifest)
    known = set(first.classifier.classes)
    return [
        (first_labels[identity], label)
        for identity, label in _labels(second.manifest).items()
        if identity in first_labels and label in known
    ]


def _kappa(pairs: list[tuple[str, str]]) -> float:
    """Return the agreement beyond chance. Two tasks in which most images are `good` agree on most of them by chance."""
    first, second = (Counter(labels) for labels in zip(*pairs, strict=True))
    chance = sum(first[label] * second[label] for label in first) / len(pairs) ** 2
    agreement = sum(old == new for old, new in pairs) / len(pairs)
    return (agreement - chance) / (1 - chance)


def _likeliest_first(items: list[Item], manifest: Manifest, wanted: Container[str]) -> list[Item]:
    """Put first the items that have the name which a wanted image had in the manifest."""
    names = {name for identity, name in zip(manifest.identities, manifest.names, strict=True) if identity in wanted}
    return sorted(items, key=lambda item: item.name not in names)


def _find(wanted: set[str], items: list[Item]) -> Iterator[tuple[str, bytes | np.ndarray]]:
    """Yield each wanted image with its identity, whatever its name is now. It is then removed from `wanted`."""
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
    """Return the classifier's predictions over `classes`, which may include some that it does not know."""
    rows = classifier.predict(images)  # Each has the label, the confidence, and then each class's probability.
    class_index = {name: index for index, name in enumerate(classes)}
    known_columns = [class_index[name] for name in classifier.classes]
    log_probabilities = np.full((len(rows), len(classes)), math.log(MIN_PROBABILITY))
    log_probabilities[:, known_columns] = np.log(np.maximum([row[2:] for row in rows], MIN_PROBABILITY))
    decisions = np.array([class_index[row[0]] for row in rows])
    return Predictions(decisions, log_probabilities)


def _concatenate(batches: list[Predictions]) -> Predictions:
    decisions = np.hstack([batch.decisions for batch in batches])
    log_probabilities = np.vstack([batch.log_probabilities for batch in batches])
    return Predictions(decisions, log_probabilities)
