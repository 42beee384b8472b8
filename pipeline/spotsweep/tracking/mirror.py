"""Copying a sweep folder into MLflow: a parent run, and a child for each trial. Repeating any of it is harmless."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from spotsweep.errors import SweepError
from spotsweep.records import Trial
from spotsweep.spec.space import flatten
from spotsweep.sweep import Sweep
from spotsweep.tracking.server import artifact_location
from spotsweep.wording import describe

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
        config, header = sweep.spec.config, sweep.header
        self.experiment = self._open_experiment(config.mlflow.experiment or config.name)
        self._tags = {
            "spotsweep.sweep": header.id,
            "spotsweep.version": header.version,
            "spotsweep.data": header.data.hash,
        }
        runs = {run.data.tags.get("spotsweep.trial", ""): run for run in self._existing_runs()}
        if "" not in runs:
            runs[""] = self._create(config.name, header.created, {"spotsweep.folder": sweep.store.url})
        self._parent = runs.pop("")
        self.run_id = self._parent.info.run_id
        self._children = {int(number): run for number, run in runs.items()}
        self._mirrored: dict[int, Trial] = {}
        self._steps: dict[str, set[tuple[str, int]]] = {}
        if not self._parent.data.params:
            client.log_batch(self.run_id, params=_params(sweep.spec.identity))
        if not (self._parent.inputs and self._parent.inputs.dataset_inputs):
            source = config.data.source
            dataset = Dataset(source.rpartition("/")[2], header.data.hash, "local", json.dumps({"uri": source}))
            client.log_inputs(self.run_id, [DatasetInput(dataset, [])])
        client.update_run(self.run_id, "RUNNING")

    def _open_experiment(self, name: str) -> str:
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            return self.client.create_experiment(
                name, artifact_location(name), {"mlflow.experimentKind": "custom_model_development"}
            )
        if experiment.lifecycle_stage != "active":
            raise SweepError(f"mlflow.experiment: {name} was deleted in MLflow. Restore it, or name another.", 2)
        return experiment.experiment_id

    def _existing_runs(self) -> Iterator[Run]:
        query, token = f"tags.`spotsweep.sweep` = '{self._sweep.header.id}'", None
        while True:
            page = self.client.search_runs([self.experiment], query, ViewType.ACTIVE_ONLY, page_token=token)
            yield from page
            if not (token := page.token):
                return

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
            tags = {"spotsweep.trial": str(trial.number), "mlflow.parentRunId": self.run_id}
            child = self._children[trial.number] = self._create(
                f"{trial.number} {describe(trial.params)}".strip(), trial.started, tags
            )
        run_id, params = child.info.run_id, dict[str, Any]()
        if trial.number not in self._mirrored:
            # An epoch that is trained again, after a lost checkpoint, must not get a second value.
            histories = (self.client.get_metric_history(run_id, key) for key in child.data.metrics)
            self._steps[run_id] = {(metric.key, metric.step) for history in histories for metric in history}
            params = flatten(trial.recipe.model_dump(exclude={"balance"}))
            params |= {"data.balance": trial.recipe.balance, "optimizer.lr": trial.recipe.lr}
            if child.info.status != "RUNNING":
                self.client.update_run(run_id, "RUNNING")
        metrics = [metric for metric in self._metrics(trial) if (metric.key, metric.step) not in self._steps[run_id]]
        self.client.log_batch(run_id, metrics, _params(params))
        self._steps[run_id] |= {(metric.key, metric.step) for metric in metrics}
        if trial.ended:
            self.client.set_terminated(run_id, STATUS[trial.state], int(1000 * trial.ended))
            self.tag(run_id, error=trial.error, weights_sha256=trial.weights_sha256, state=trial.state)

    def _metrics(self, trial: Trial) -> Iterator[Metric]:
        score = f"val_{self._sweep.header.objective.metric}"
        for repeat, curve in enumerate(trial.curves):
            prefix = f"repeat{repeat}/" if repeat else ""
            for step, epoch in enumerate(curve, 1):
                values = {
                    "train_loss": epoch.train_loss,
                    "val_loss": epoch.val_loss,
                    score: epoch.val_score,
                    "lr": epoch.lr,
                }
                yield from (Metric(prefix + key, value, int(1000 * epoch.time), step) for key, value in values.items())
        if trial.ended:
            totals = {"score": trial.score, "epochs": trial.epochs, "seconds": trial.seconds}
            yield from (
                Metric(key, value, int(1000 * trial.ended), 0) for key, value in totals.items() if value is not None
            )

    def tag(self, run_id: str, **tags: object) -> None:
        given = [RunTag(f"spotsweep.{key}", str(value)[:5000]) for key, value in tags.items() if value]
        self.client.log_batch(run_id, tags=given)

    def close(self, status: str) -> None:
        """Leave no run RUNNING."""
        for number, child in self._children.items():
            trial = self._mirrored.get(number)
            if trial.state == "running" if trial else child.info.status == "RUNNING":
                with suppress(MlflowException):  # The user may have deleted it.
                    self.client.set_terminated(child.info.run_id, "KILLED")
        self.client.set_terminated(self.run_id, STATUS.get(status, "KILLED"))


def _params(values: dict[str, Any]) -> list[Param]:
    return [
        Param(re.sub(r"[^\w .-]", "_", key)[:250], str(value)) for key, value in values.items() if value is not None
    ]
