"""A paired comparison of two finished models, on images that neither was trained or chosen on."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np

from spotsweep.data.dataset import Manifest
from spotsweep.data.listing import Item
from spotsweep.errors import BadInput
from spotsweep.evaluation.json_values import jsonable
from spotsweep.formatting import counted
from spotsweep.hashing import image_hash
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.significance import CONFIDENCE, FEWEST_WINS, Lead
from spotsweep.serving.classifier import Classifier
from spotsweep.tasks.base import Task

BATCH_SIZE = 256
MIN_SHARED_IMAGES = 10  # It takes this many to tell whether two data sets label their images alike,
MAX_SHARED_IMAGES = 5_000  # and this many are plenty.
MIN_KAPPA = 0.5  # Cohen's kappa between two data sets' labels. It leaves room for corrected labels.


@dataclass(frozen=True)
class Model:
    """A finished model, with the manifest and the data source of the sweep that made it."""

    classifier: Classifier
    manifest: Manifest
    source: str
    seen_earlier: frozenset[str] = frozenset()  # The images of the sweeps that it built on, by identity.


@dataclass(frozen=True)
class PairedTest:
    """This is the result of testing the second model against the first."""

    metric: str
    images: int
    scores: tuple[float, float]
    lead: Lead

    def explain(self, sides: int) -> str:
        """Describe the result. Promotion asks only whether the second is better, and `compare` asks on both sides."""
        old_score, new_score = self.scores
        images = counted(self.images, "image")
        scores = f"{self.metric} went from {old_score:.4g} to {new_score:.4g} on {images} that are new to both"
        lead = self.lead
        level = f"at {CONFIDENCE:.0%} confidence (p = {min(1, sides * min(lead.p_better, lead.p_worse)):.2g})"
        if leader := lead.leader(sides):
            return f"{scores}, which is {'better' if leader == 'second' else 'worse'} {level}."
        undecided = f"{scores}, which shows no difference {level}."
        if lead.more_images is None:
            return f"{undecided} It takes at least {FEWEST_WINS} more images, on which the models differ, to settle it."
        return f"{undecided} If that gap holds, about {lead.more_images:,} more images to test on would settle it."


@dataclass(frozen=True)
class Comparison:
    """A comparison holds the paired test of two models, and counts the images that the test had to leave out."""

    test: PairedTest | None  # None if there was no image to compare them on.
    missing: int  # Images that would have counted, but are gone from the source or have changed.

    def as_dict(self) -> dict[str, Any]:
        """Return what `compare --json` prints, or raise if there was nothing to compare on."""
        if not self.test:
            raise BadInput("No image is new to both models. Give labelled images to compare on as a third argument.")
        better = self.test.lead.leader(sides=2)
        found = {"metric": self.test.metric, "images": self.test.images, "scores": self.test.scores}
        found |= asdict(self.test.lead) | ({"more_images": None} if better else {})
        return {"format": 1} | jsonable(found) | {"better": better}


def kind_difference(first: Model, task: Task) -> str | None:
    """Return why a model's predictions cannot be scored as those of this task, or None if they can."""
    return None if isinstance(first.classifier.rule, task.rule_type) else f"only one of the two is for {task.name}"


def task_difference(first: Model, second: Model, task: Task) -> str | None:
    """Return why the second model, whose task is given, seems to be for another problem. It may know more classes."""
    if difference := kind_difference(first, task):
        return difference
    if lost := [name for name in first.classifier.classes if name not in second.classifier.classes]:
        return f"it lacks the class {lost[0]!r}"
    if difference := label_difference(first, second, task):
        return difference
    if first.source == second.source or _shared_labels(first, second, task):
        return None
    return f"its data is {second.source}, which has too few images in common with {first.source}"


def label_difference(first: Model, second: Model, task: Task) -> str | None:
    """Return how the two data sets disagree, if they label the images that they share in unrelated ways."""
    pairs = _shared_labels(first, second, task)
    if not pairs or _kappa(pairs[:MAX_SHARED_IMAGES], task.knowing(first.classifier.classes)) >= MIN_KAPPA:
        return None
    return f"its data gives other labels to {sum(old != new for old, new in pairs):,} of {len(pairs):,} shared images"


def compare(first: Model, second: Model, items: list[Item], task: Task, objective: Objective) -> Comparison:
    """Compare the models on the second one's test images, found among `items`, by its task and its objective."""
    group_of = unseen_images(first.manifest, second.manifest, first.seen_earlier)
    images = _find(set(group_of), _likeliest_first(items, second.manifest, group_of))
    found: list[str] = []
    outputs: dict[Classifier, list[np.ndarray]] = {first.classifier: [], second.classifier: []}
    while batch := dict(islice(images, BATCH_SIZE)):
        found.extend(batch)
        for classifier, batches in outputs.items():
            batches.append(classifier.outputs(classifier.decoded(list(batch.values()))))
    if not found:
        return Comparison(None, len(group_of))

    label_of = _labels(second.manifest)
    labels = [label_of[identity] for identity in found]
    groups = np.array([group_of[identity] for identity in found])
    task = task.knowing(first.classifier.classes)
    old, new = (
        task.served_scores(objective, classifier.rule, np.concatenate(outputs[classifier]), labels, groups)
        for classifier in (first.classifier, second.classifier)
    )
    # A model can win the rate that an operating point leaves free by giving up the other, so both must count.
    metric = "balanced_accuracy" if objective.has_operating_point else objective.metric
    scores = old.paired_score(metric), new.paired_score(metric)
    return Comparison(PairedTest(metric, len(found), scores, new.lead_over(old, metric)), len(group_of) - len(found))


def unseen_images(first: Manifest, second: Manifest, also_seen: frozenset[str] = frozenset()) -> dict[str, str]:
    """Return the second manifest's test images whose group neither model has seen, as that group by image identity.

    A group that only one of the two sweeps knew of counts for both. An image with no group is a group of its own.
    """
    groups_of = _groups_by_identity([second, first])
    seen = {name for identity in also_seen for name in (identity, *groups_of[identity])}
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


def _shared_labels(first: Model, second: Model, task: Task) -> list[tuple[str, str]]:
    """Return both labels of each image that the models share, unless the second label names a new class.

    It returns nothing if there are too few to tell whether the two data sets agree.
    """
    first_labels = _labels(first.manifest)
    known = set(first.classifier.classes)
    pairs = [
        (first_labels[identity], label)
        for identity, label in _labels(second.manifest).items()
        if identity in first_labels and known.issuperset(task.classes_in(label))
    ]
    return pairs if len(pairs) >= MIN_SHARED_IMAGES and len(set(pairs)) > 1 else []


def _kappa(pairs: list[tuple[str, str]], task: Task) -> float:
    """Return the agreement beyond chance, by squared distances, which for classes is Cohen's kappa.

    Two problems in which most images are `good` agree on most of them by chance.
    """
    first, second = (task.dense(task.encode(labels)).astype(np.float32) for labels in zip(*pairs, strict=True))
    disagreement = ((first - second) ** 2).mean(0).sum()
    by_chance = (first.var(0) + second.var(0) + (first.mean(0) - second.mean(0)) ** 2).sum()
    return float(1 - disagreement / by_chance)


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
