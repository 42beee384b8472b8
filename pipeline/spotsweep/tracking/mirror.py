"""Copying a sweep folder into MLflow: a parent run, and a child for each trial. Repeating any of it is harmless."""

import json
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from spotsweep.errors import SweepError
from spotsweep.hashing import digest
from spotsweep.passwords import without_password
from spotsweep.records import Trial, describe
from spotsweep.spec.load import dump
from spotsweep.spec.space import flatten
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep.tracking.model import register_model
from spotsweep.tracking.server import TRAINING_VIEW, artifact_location, ui_url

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
        self._experiment = self._open_experiment(config.mlflow.experiment or config.name)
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
            client.log_batch(
                self.run_id, params=_params({k: v for k, v in sweep.spec.identity.items() if v is not None})
            )
        if not (self._parent.inputs and self._parent.inputs.dataset_inputs):
            dataset = Dataset(
                config.data.source.rpartition("/")[2],
                header.data.hash,
                "local",
                json.dumps({"uri": config.data.source}),
            )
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
            page = self.client.search_runs([self._experiment], query, ViewType.ACTIVE_ONLY, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(self, name: str, started: float, tags: dict[str, str]) -> Run:
        tags = self._tags | tags | {"mlflow.source.name": "spotsweep", "mlflow.source.type": "JOB"}
        return self.client.create_run(self._experiment, int(1000 * started), tags, name[:250])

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
        run_id, params = child.info.run_id, {}
        if trial.number not in self._mirrored:
            # An epoch that is trained again, after a lost checkpoint, must not get a second value.
            histories = (self.client.get_metric_history(run_id, key) for key in child.data.metrics)
            self._steps[run_id] = {(metric.key, metric.step) for history in histories for metric in history}
            settings = flatten(trial.recipe.model_dump(exclude={"balance"})) | {"data.balance": trial.recipe.balance}
            params = {key: value for key, value in settings.items() if value is not None} | {
                "optimizer.lr": trial.recipe.lr
            }
            if child.info.status != "RUNNING":
                self.client.update_run(run_id, "RUNNING")
        metrics = [metric for metric in self._metrics(trial) if (metric.key, metric.step) not in self._steps[run_id]]
        self.client.log_batch(run_id, metrics, _params(params))
        self._steps[run_id] |= {(metric.key, metric.step) for metric in metrics}
        if trial.ended:
            self.client.set_terminated(run_id, STATUS[trial.state], int(1000 * trial.ended))
            self._tag(run_id, {"state": trial.state, "error": trial.error, "weights_sha256": trial.weights_sha256})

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

    def _tag(self, run_id: str, tags: dict[str, Any]) -> None:
        self.client.log_batch(
            run_id, tags=[RunTag(f"spotsweep.{key}", str(value)[:5000]) for key, value in tags.items() if value]
        )

    def publish(self, result: dict[str, Any], files: dict[str, bytes]) -> dict[str, str | None]:
        """Add the sweep's outcome, and register its model. Returns the `mlflow` of result.json."""
        config, best, cloud = self._sweep.spec.config, result["best"] or {}, result["cloud"] or {}
        model_uri = None
        with tempfile.TemporaryDirectory() as scratch:
            folder = FolderStore(scratch)
            for name, contents in files.items():
                folder.put(name if name.startswith("model/") else f"artifacts/{name}", contents)
            if "model/model.json" in files:
                identity = digest(
                    self._sweep.header.id,
                    self._sweep.trials()[best["number"]].weights_sha256,
                    files["model/model.json"],
                )
                name = config.mlflow.model_name or config.name
                model_uri = register_model(self.client, self.run_id, name, identity, folder.root / "model")
            links = {
                "tracking_uri": without_password(self.client.tracking_uri),
                "run_id": self.run_id,
                "model_uri": model_uri,
            }
            links["url"] = f"{ui_url()}/#/experiments/{self._experiment}/runs/{self.run_id}{TRAINING_VIEW}"
            if self._parent.data.tags.get("spotsweep.result") == (outcome := digest(result, links)):
                return links
            folder.put("artifacts/result.json", json.dumps(result | {"mlflow": links}, indent=1).encode())
            folder.put("artifacts/sweep.yaml", dump(self._sweep.spec.tree).encode())
            folder.put("artifacts/manifest.json", self._sweep.manifest.model_dump_json().encode())
            self.client.log_artifacts(self.run_id, str(folder.root / "artifacts"))
        values = {f"test_{key}": value for key, value in best.get("test", {}).items()}
        values |= {"score": best.get("score"), "trials": len(result["trials"]), "cost_usd": cloud.get("cost_usd")}
        step, now = len(self.client.get_metric_history(self.run_id, "trials")), int(1000 * time.time())
        self.client.log_batch(
            self.run_id, [Metric(key, value, now, step) for key, value in values.items() if value is not None]
        )
        winner = best and f"{best['number']} {describe(best['params'])}"
        self._tag(
            self.run_id, {"winner": winner, "image": cloud.get("image"), "state": result["status"], "result": outcome}
        )
        return links

    def close(self, status: str) -> None:
        """Leave no run RUNNING."""
        for number, child in self._children.items():
            trial = self._mirrored.get(number)
            if trial.state == "running" if trial else child.info.status == "RUNNING":
                with suppress(MlflowException):  # The user may have deleted it.
                    self.client.set_terminated(child.info.run_id, "KILLED")
        self.client.set_terminated(self.run_id, STATUS.get(status, "KILLED"))


def _params(values: dict[str, Any]) -> list[Param]:
    return [Param(re.sub(r"[^\w .-]", "_", key)[:250], str(value)) for key, value in values.items()]
