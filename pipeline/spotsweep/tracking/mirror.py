"""Copying a sweep folder into MLflow: a parent run, and a child for each trial. Repeating any of it is harmless."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag

from spotsweep.errors import BadInput
from spotsweep.formatting import describe
from spotsweep.spec.space import flatten
from spotsweep.state.records import Trial
from spotsweep.state.sweep import Sweep
from spotsweep.tracking.server import artifact_location

PARENT = -1  # In the place of a trial's number.
PARENT_TAG = "mlflow.parentRunId"
STATUS = {
    "complete": "FINISHED",
    "pruned": "FINISHED",
    "finished": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}


class Mirror:
    """After an error, make a new one: it finds out afresh what MLflow has."""

    def __init__(self, client: MlflowClient, sweep: Sweep) -> None:
        self.client, self._sweep = client, sweep
        config, header = sweep.spec.config, sweep.metadata
        self.experiment = self._open_experiment(config.mlflow.experiment or config.name)
        self._tags = {
            "spotsweep.sweep": header.id,
            "spotsweep.version": header.version,
            "spotsweep.data": header.data.hash,
        }
        self._children = self._existing_runs()
        self._mirrored: dict[int, Trial] = {}
        self._steps: dict[str, set[tuple[str, int]]] = {}
        self._open_parent(self._children.pop(PARENT, None))

    def _open_parent(self, parent: Run | None) -> None:
        config, header = self._sweep.spec.config, self._sweep.metadata
        parent = parent or self._create(config.name, header.created, {"spotsweep.folder": self._sweep.store.url})
        self.run_id = parent.info.run_id
        if not parent.data.params:
            self.client.log_batch(self.run_id, params=_params(self._sweep.spec.identity))
        if not (parent.inputs and parent.inputs.dataset_inputs):
            self.client.log_inputs(self.run_id, [DatasetInput(_dataset(config.data.source, header.data.hash), [])])
        for child in self._children.values():
            if child.data.tags.get(PARENT_TAG) != self.run_id:  # Its parent was deleted, or has been replaced.
                self.client.set_tag(child.info.run_id, PARENT_TAG, self.run_id)
        self.client.update_run(self.run_id, "RUNNING")

    def replace_parent(self, version: str) -> None:
        """Leave the parent run to the model version that was registered from it, and move the trials to a new one."""
        self.client.update_run(self.run_id, "FINISHED", f"{self._sweep.spec.config.name} (version {version})")
        self.tag(self.run_id, earlier_run_of=self._sweep.metadata.id)
        self.client.delete_tag(self.run_id, "spotsweep.sweep")
        self._open_parent(None)

    def _open_experiment(self, name: str) -> str:
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return self.client.create_experiment(name, artifact_location(name), kind)
        if experiment.lifecycle_stage != "active":
            raise BadInput(f"mlflow.experiment: {name} was deleted in MLflow. Restore it, or name another.")
        return experiment.experiment_id

    def _search(self, condition: str = "") -> Iterator[Run]:
        query, token = f"tags.`spotsweep.sweep` = '{self._sweep.metadata.id}'{condition}", None
        while True:
            page = self.client.search_runs([self.experiment], query, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _existing_runs(self) -> dict[int, Run]:
        """By trial. If a request that was sent again has made two, the one that was used."""
        runs = sorted(self._search(), key=lambda run: bool(run.data.params))
        return {int(run.data.tags.get("spotsweep.trial", PARENT)): run for run in runs}

    def _create(self, name: str, started: float, tags: dict[str, str]) -> Run:
        tags = self._tags | tags | {"mlflow.source.name": "spotsweep", "mlflow.source.type": "JOB"}
        return self.client.create_run(self.experiment, int(1000 * started), tags, name[:250])

    def sync(self, trials: dict[int, Trial]) -> None:
        for number, trial in trials.items():
            child = self._children.get(number)
            is_done = child and child.data.tags.get("spotsweep.state") == trial.state != "running"
            if not is_done and self._mirrored.get(number) != trial:
                self._sync_trial(trial, child)
                self._mirrored[number] = trial

    def _sync_trial(self, trial: Trial, child: Run | None) -> None:
        if child is None:
            tags = {"spotsweep.trial": str(trial.number), PARENT_TAG: self.run_id}
            name = f"{trial.number} {describe(trial.params)}".strip()
            child = self._children[trial.number] = self._create(name, trial.started, tags)
        run_id, params = child.info.run_id, dict[str, Any]()
        if trial.number not in self._mirrored:
            # An epoch that is trained again, after a lost checkpoint, must not get a second value.
            histories = (self.client.get_metric_history(run_id, key) for key in child.data.metrics)
            self._steps[run_id] = {(metric.key, metric.step) for history in histories for metric in history}
            params = flatten(trial.recipe.model_dump(exclude={"balance"}))
            params |= {"data.balance": trial.recipe.balance}
            if child.info.status != "RUNNING":
                self.client.update_run(run_id, "RUNNING")
        metrics = [metric for metric in self._metrics(trial) if (metric.key, metric.step) not in self._steps[run_id]]
        self.client.log_batch(run_id, metrics, _params(params))
        self._steps[run_id] |= {(metric.key, metric.step) for metric in metrics}
        if trial.ended:
            self.client.set_terminated(run_id, STATUS[trial.state], int(1000 * trial.ended))
            self.tag(run_id, error=trial.error, weights_sha256=trial.weights_sha256, state=trial.state)

    def _metrics(self, trial: Trial) -> Iterator[Metric]:
        score = f"val_{self._sweep.metadata.objective.metric}"
        for repeat, curve in enumerate(trial.curves):
            prefix = f"repeat{repeat}/" if repeat else ""
            for step, epoch in enumerate(curve, 1):
                values = epoch.model_dump(include={"train_loss", "val_loss", "lr"}) | {score: epoch.val_score}
                yield from as_metrics({prefix + key: value for key, value in values.items()}, epoch.time, step)
        if trial.ended:
            totals = {"score": trial.score, "epochs": trial.epochs, "seconds": trial.seconds}
            yield from as_metrics(totals, trial.ended, 0)

    def tag(self, run_id: str, **tags: object) -> None:
        texts = {key: str(value).replace("\0", "") for key, value in tags.items() if value}  # PostgreSQL takes no NUL.
        self.client.log_batch(run_id, tags=[RunTag(f"spotsweep.{key}", text[:5000]) for key, text in texts.items()])

    def close(self, status: str) -> None:
        """Leave no run RUNNING."""
        self.client.set_terminated(self.run_id, STATUS.get(status, "KILLED"))
        for run in list(self._search(" and attributes.status = 'RUNNING'")):
            self.client.set_terminated(run.info.run_id, "KILLED")


def as_metrics(values: dict[str, Any], at: float, step: int) -> list[Metric]:
    return [Metric(key, value, int(1000 * at), step) for key, value in values.items() if value is not None]


def _dataset(source: str, contents: str) -> Dataset:
    kind = "s3" if source.startswith("s3://") else "local"
    return Dataset(PurePosixPath(source).name, contents, kind, json.dumps({"uri": source}))


def _params(values: dict[str, Any]) -> list[Param]:
    given = {key: value for key, value in values.items() if value is not None}
    return [Param(re.sub(r"[^\w .-]", "_", key)[:250], str(value)) for key, value in given.items()]
