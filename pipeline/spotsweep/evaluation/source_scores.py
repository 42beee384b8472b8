"""Scoring a finished model on a labelled source, for `evaluate`."""

import shlex
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from spotsweep.data.dataset import Manifest
from spotsweep.data.decoded import Failures, ProgressCallback
from spotsweep.data.listing import Listing
from spotsweep.data.overlap import DecodedSource
from spotsweep.data.sources.advice import some_of
from spotsweep.errors import BadInput
from spotsweep.evaluation.json_values import jsonable, subset_scores
from spotsweep.scoring.objective import Objective
from spotsweep.serving.classifier import Classifier
from spotsweep.tasks.base import Task
from spotsweep.tasks.scores import Scores


@dataclass(frozen=True)
class SourceScores:
    task: Task
    scores: Scores
    manifest: Manifest  # Each image has the split in which the sweep has seen it, or else test.
    unreadable: Failures
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        """Return what `evaluate --json` prints."""
        splits = Counter(self.manifest.splits)
        classes = [set(self.task.classes_in(label)) for label in self.manifest.labels]
        present = set().union(*classes)
        known = set(self.task.classes)
        found = {
            "task": self.task.name,
            "metric": self.scores.objective.metric,
            "images": len(self.scores),
            "test": self.scores.by_metric,
            "intervals": self.scores.intervals,
            "seen": {"train": splits["train"], "val": splits["val"]},
            "unseen": subset_scores(self.scores, np.array(self.manifest.splits) == "test"),
            "new_classes": sorted(present - known),
            "absent_classes": [name for name in self.task.classes if name not in present],
            "known_classes": subset_scores(self.scores, np.array([own <= known for own in classes])),
            "skipped": [{"path": name, "reason": reason} for name, reason in self.unreadable],
            "notes": [note for note in self.notes if "the task is" not in note],  # The model settles that.
        }
        return {"format": 1} | jsonable(found | self.scores.details())


def refuse_other_labels(task: Task, listing: Listing, trained_column: object) -> None:
    """Raise if a source's labels seem to be of another kind than those that the model has learnt."""
    present = dict.fromkeys(chain.from_iterable(task.classes_in(item.label) for item in listing.items))
    if not listing.items:
        raise BadInput("The data has no labelled image. Say where the labels are with --set data.label_column=NAME.")
    if present and present.keys().isdisjoint(task.classes):
        raise BadInput(
            f"None of the data's labels ({some_of(present)}) is known to the model ({some_of(task.classes)}). "
            "Spell them as in training, or say where they are with --set data.label_column=NAME or data.label_pattern."
        )
    # Numbers have no names by which another quantity would show.
    if not task.classes and trained_column and listing.label_column not in ("", trained_column):
        raise BadInput(
            f"The model has learnt the column {trained_column}, and the data has {listing.label_column}. "
            f"If that is the same quantity, add --set data.label_column={shlex.quote(listing.label_column)}."
        )


def score_source(
    classifier: Classifier,
    task: Task,
    objective: Objective,
    source: DecodedSource,
    manifest: Manifest,
    progress: ProgressCallback,
) -> SourceScores:
    size = classifier.settings["batch_size"]
    batches = []
    for start in range(0, len(source.images), size):
        batches.append(classifier.outputs(list(map(source.pixels, source.images[start : start + size]))))
        progress(start + len(batches[-1]), len(source.images))
    outputs = np.concatenate(batches)
    scores = task.served_scores(objective, classifier.rule, outputs, manifest.labels, np.array(manifest.groups))
    return SourceScores(task, scores, manifest, source.unreadable, source.notes)
