"""A sweep that has run: its scores, its trials and its model."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spotsweep.errors import BadInput
from spotsweep.formatting import counted
from spotsweep.serving.classifier import Classifier
from spotsweep.serving.inputs import Failures, ImageInput, as_inputs, refuse_none
from spotsweep.serving.predict import load_classifier, predict_each
from spotsweep.spec.load import as_assignments
from spotsweep.state import keys
from spotsweep.state.published import Files, read_model
from spotsweep.state.result import SweepResult
from spotsweep.state.sweep import Sweep
from spotsweep.store import Store, on_disk
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.backends.registry import open_sweep

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from spotsweep.evaluation.comparison import Comparison
    from spotsweep.evaluation.source_scores import SourceScores

Address = str | PathLike[str]
Overrides = Mapping[str, Any] | None


@dataclass(frozen=True, repr=False)
class Result:
    """Gives the scores and the model of a sweep that has run."""

    _result: SweepResult
    _store: Store  # It holds the result and the model.
    _address: str  # Of the whole sweep.
    _on: str

    def __repr__(self) -> str:
        winner = self._result.winner
        score = winner.test.get(self._result.metric) if winner else None
        tested = "" if score is None else f", test {self._result.metric} {score:.4g}"
        trials = counted(len(self._result.trials), "trial")
        return f"<Result of {self._address}: {self._result.status}, {trials}{tested}>"

    @cached_property
    def data(self) -> dict[str, Any]:
        """The contents of result.json."""
        return self._result.as_dict()

    @property
    def trials(self) -> "pd.DataFrame":
        """A row for each trial, indexed by its number, with a column for each swept setting."""
        import pandas as pd

        fields = {"number", "state", "score", "epochs", "error"}
        rows = [trial.model_dump(include=fields) | trial.params for trial in self._result.trials]
        return pd.DataFrame(rows, columns=None if rows else sorted(fields)).set_index("number")

    @cached_property
    def classifier(self) -> Classifier:
        """The winner's model, loaded from its ONNX export."""
        with on_disk(self._model_files()) as folder:
            return load_classifier(folder / keys.MODEL)

    @cached_property
    def embedding_classifier(self) -> Classifier:
        from spotsweep.serving.embeddings import EmbeddingClassifier

        with on_disk(self._model_files()) as folder:
            return EmbeddingClassifier(folder / keys.MODEL)

    def predict(self, files: Any, *, embeddings: bool = False) -> list[dict[str, Any]]:
        """Return a row for each image, with the columns of `spotsweep predict`.

        `files` is a path, a folder, a file's bytes, a PIL image, an array, or a list of those. If a folder is among
        them, each row also has the image's `path`, and an unreadable file in it is skipped with a warning.
        """
        classifier = self.embedding_classifier if embeddings else self.classifier
        predicted = _predicted(classifier, files)
        has_paths = any(image.is_from_folder for image, _ in predicted)
        columns = classifier.columns
        return [
            ({"path": image.name} if has_paths else {}) | dict(zip(columns, row, strict=True))
            for image, row in predicted
        ]

    def embeddings(self, images: Any) -> np.ndarray:
        """Return the features before the last layer, with a row for each row of `predict`."""
        classifier = self.embedding_classifier
        rows = [row for _, row in _predicted(classifier, images)]
        start = len(classifier.rule.columns)
        return np.array([row[start:] for row in rows], np.float32).reshape(len(rows), len(classifier.columns) - start)

    def evaluate(self, data: Address, overrides: Overrides = None) -> dict[str, Any]:
        """Score the model on a labelled source, and return what `spotsweep evaluate --json` prints."""
        return self.score_source(fspath(data), as_assignments(overrides)).as_dict()

    def torch_module(self, member: int = 0) -> "nn.Module":
        """Return the winner, or a member of its ensemble, on the CPU and in evaluation mode.

        It takes (batch, channel, height, width) values from 0 to 1, and gives outputs before calibration.
        """
        from spotsweep.worker.finished_network import load_network

        count = len(self.classifier.settings["members"])
        if not 0 <= member < count:
            raise BadInput(f"member: the model's networks are numbered from 0 to {count - 1}, not {member}.")
        assert self._result.model and self._result.best
        with self._opened() as (sweep, _):
            return load_network(sweep, self._result.best.number, self._result.model.finals[member])

    def score_source(self, source: str, overrides: Sequence[str]) -> "SourceScores":
        from spotsweep.evaluation.source_scores import score_source
        from spotsweep_flows.labelled_data import decoded_for, list_source
        from spotsweep_flows.ui.console import progress_bar

        classifier = self.classifier
        with self._opened() as (sweep, account):
            listed = list_source(sweep, source, overrides, account)
            with decoded_for(sweep, listed, account) as (decoded, manifest), progress_bar("Predicting") as progress:
                return score_source(classifier, sweep.task, sweep.served_objective, decoded, manifest, progress)

    def compare_with(self, first: "Result", source: str | None, overrides: Sequence[str]) -> "Comparison":
        """Test this model against the first, on a source or else on this sweep's own."""
        from spotsweep.evaluation.comparison import Model, compare, kind_difference, label_difference
        from spotsweep_flows.labelled_data import decoded_for, list_source

        with first._opened() as (first_sweep, _), self._opened() as (sweep, account):
            old = Model(first.classifier, first_sweep.manifest, first_sweep.spec.config.data.source)
            new = Model(self.classifier, sweep.manifest, sweep.spec.config.data.source)
            difference = kind_difference(old, sweep.task) or (not source and label_difference(old, new, sweep.task))
            if difference:
                raise BadInput(f"{self._address} cannot be compared with {first._address}, since {difference}.")
            if not source and Path(new.source).is_absolute() and not Path(new.source).exists():
                raise BadInput(f"{new.source} is gone. Give the labelled images to compare on as a third argument.")
            listed = list_source(sweep, source or new.source, overrides, account)
            listed_for_first = listed
            with suppress(BadInput):  # The first sweep may group the images in a way of its own.
                listed_for_first = list_source(first_sweep, listed.address, overrides, account)
            with decoded_for(first_sweep, listed_for_first, account) as (_, manifest):
                old = replace(old, manifest=manifest)
            with decoded_for(sweep, listed, account) as (_, manifest):
                new = replace(new, manifest=manifest)
            return compare(old, new, listed.listing.items, sweep.task, sweep.served_objective)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Sweep, Account]]:
        with open_sweep(self._address, self._on) as location:
            yield Sweep(location.store), location.backend.account

    def _model_files(self) -> Files:
        if (winner := self._result.winner) is None:
            raise BadInput(f"{self._store.url} has no model yet. Run the sweep to its end.")
        if cause := winner.export_error:
            raise BadInput(f"{self._store.url} has no model, since its winner's export to ONNX failed: {cause}")
        return read_model(self._store, self._result)


def _predicted(classifier: Classifier, images: Any) -> list[tuple[ImageInput, list[Any]]]:
    skipped: Failures = []
    inputs = as_inputs(images, skipped)
    if isinstance(images, str | Path):
        refuse_none(inputs, str(images), skipped)
    predicted = []
    for image, row in predict_each(classifier, inputs):
        if not isinstance(row, str):
            predicted.append((image, row))
        elif image.is_from_folder:
            skipped.append((image.name, row))
        else:
            raise BadInput(f"{image.name} cannot be read: {row}.")
    for name, reason in skipped:
        warnings.warn(f"Skipped {name}: {reason}.", stacklevel=3)
    return predicted
