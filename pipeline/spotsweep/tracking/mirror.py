"""A sweep is copied into MLflow as a parent run with a child run for each trial. Repeating any step is harmless."""

import json
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Run, RunTag

from spotsweep.errors import BadInput
from spotsweep.formatting import describe
from spotsweep.state.records import Trial
from spotsweep.state.sweep import Sweep
from spotsweep.tracking.params import as_params, recipe_settings, sweep_settings
from spotsweep.tracking.server import artifact_location

PARENT = -1  # The parent run has this where a child run has its trial's number.
PARENT_TAG = "mlflow.parentRunId"
# Without it, MLflow takes an experiment for one about language models.
EXPERIMENT_KIND = {"mlflow.experimentKind": "custom_model_development"}
WINNER_TAG = "spotsweep.is_winner"
WINNER_PREFIX = "★ winner: "
RUN_STATUS = {
    "complete": "FINISHED",
    "pruned": "FINISHED",
    "finished": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}


class Mirror:
    """A mirror keeps a sweep's runs in MLflow up to date.

    After an error, make a new mirror, which finds out afresh what MLflow has.
    """

    def __init__(self, client: MlflowClient, sweep: Sweep) -> None:
        self.client = client
        self._sweep = sweep
        config = sweep.spec.config
        self.experiment_id = self._open_experiment(config.mlflow.experiment or config.name)
        self._tags = {
            "spotsweep.sweep": sweep.metadata.id,
            "spotsweep.version": sweep.metadata.version,
            "spotsweep.data": sweep.metadata.data.hash,
        }
        if git := sweep.metadata.git:
            self._tags |= {"mlflow.source.git.commit": git.commit, "mlflow.source.git.dirty": str(git.dirty).lower()}
        self._children = self._existing_runs()
        self._mirrored: dict[int, Trial] = {}  # Each trial as it was when it was last sent.
        self._logged_steps: dict[str, set[tuple[str, int]]] = {}  # By run: the key and step of each logged metric.
        parent = self._children.pop(PARENT, None) or self._create_parent()
        self.run_id = parent.info.run_id
        self._open_parent(parent)

    def sync(self, trials: dict[int, Trial]) -> None:
        """Send MLflow whatever it lacks of these trials."""
        for number, trial in trials.items():
            if self._mirrored.get(number) == trial:
                continue
            child = self._children.get(number) or self._create_child(trial)
            if number not in self._mirrored:
                self._add_params(child, recipe_settings(trial.recipe))
            if trial.state == "running" or child.data.tags.get("spotsweep.state") != trial.state:
                self._sync_trial(trial, child)
            self._mirrored[number] = trial

    def replace_parent(self, version: str) -> None:
        """Leave the parent run to the model version that was registered from it, and move the trials to a new one."""
        self.client.update_run(self.run_id, "FINISHED", f"{self._sweep.spec.config.name} (version {version})")
        self.tag(self.run_id, earlier_run_of=self._sweep.metadata.id)
        self.client.delete_tag(self.run_id, "spotsweep.sweep")
        parent = self._create_parent()
        self.run_id = parent.info.run_id
        self._open_parent(parent)

    def log_to_trial(self, number: int, values: dict[str, Any]) -> None:
        self.update_metrics(self._children[number].info.run_id, values)

    def update_metrics(self, run_id: str, values: dict[str, Any]) -> None:
        """Log the values that a run does not show yet. A changed one goes at a later step, which MLflow then shows."""
        shown = self.client.get_run(run_id).data.metrics
        metrics = []
        for key, value in values.items():
            if shown.get(key) != value:
                history = self.client.get_metric_history(run_id, key) if key in shown else []
                step = 1 + max((metric.step for metric in history), default=-1)
                metrics += as_metrics({key: value}, time.time(), step)
        if metrics:
            self.client.log_batch(run_id, metrics)

    def log_settings(self, settings: dict[str, Any]) -> None:
        """Add the parameters that the parent run lacks."""
        self._add_params(self.client.get_run(self.run_id), settings)

    def mark_winner(self, number: int) -> None:
        """Mark this trial's run as the winner, by its name and a tag, and take the marks from an earlier winner."""
        winner_id = self._children[number].info.run_id
        for run in list(self._search(f" and tags.`{WINNER_TAG}` = 'true'")):
            if run.info.run_id != winner_id:
                self.client.update_run(run.info.run_id, name=run.info.run_name.removeprefix(WINNER_PREFIX))
                self.client.delete_tag(run.info.run_id, WINNER_TAG)
        winner = self.client.get_run(winner_id)
        if WINNER_TAG not in winner.data.tags:
            name = WINNER_PREFIX + winner.info.run_name.removeprefix(WINNER_PREFIX)
            self.client.update_run(winner_id, name=name[:250])
            self.client.set_tag(winner_id, WINNER_TAG, "true")

    def tag(self, run_id: str, **tags: object) -> None:
        """Set `spotsweep.` tags on a run, leaving out those with an empty value."""
        texts = {key: str(value).replace("\0", "") for key, value in tags.items() if value}  # PostgreSQL takes no NUL.
        self.client.log_batch(run_id, tags=[RunTag(f"spotsweep.{key}", text[:5000]) for key, text in texts.items()])

    def close(self, status: str) -> None:
        """End the parent run with the sweep's status, and mark any run that is still RUNNING as KILLED."""
        self.client.set_terminated(self.run_id, RUN_STATUS.get(status, "KILLED"))
        for run in list(self._search(" and attributes.status = 'RUNNING'")):
            self.client.set_terminated(run.info.run_id, "KILLED")

    def _open_experiment(self, name: str) -> str:
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            return self.client.create_experiment(name, artifact_location(name), EXPERIMENT_KIND)
        if experiment.lifecycle_stage != "active":
            raise BadInput(f"mlflow.experiment: {name} was deleted in MLflow. Restore it, or name another.")
        return experiment.experiment_id

    def _existing_runs(self) -> dict[int, Run]:
        """Return the sweep's runs by trial number. If a retried request made two runs, the one in use is returned."""
        runs = sorted(self._search(), key=lambda run: bool(run.data.params))
        return {int(run.data.tags.get("spotsweep.trial", PARENT)): run for run in runs}

    def _search(self, condition: str = "") -> Iterator[Run]:
        query = f"tags.`spotsweep.sweep` = '{self._sweep.metadata.id}'{condition}"
        token = None
        while True:
            page = self.client.search_runs([self.experiment_id], query, page_token=token)
            yield from page
            token = page.token
            if not token:
                return

    def _create_parent(self) -> Run:
        tags = {"spotsweep.folder": self._sweep.store.url}
        return self._create_run(self._sweep.spec.config.name, self._sweep.metadata.created, tags)

    def _create_child(self, trial: Trial) -> Run:
        tags = {"spotsweep.trial": str(trial.number), PARENT_TAG: self.run_id}
        name = f"{trial.number} {describe(trial.params)}".strip()
        child = self._create_run(name, trial.started, tags)
        self._children[trial.number] = child
        return child

    def _create_run(self, name: str, started: float, tags: dict[str, str]) -> Run:
        tags = self._tags | tags | {"mlflow.source.name": "spotsweep", "mlflow.source.type": "JOB"}
        return self.client.create_run(self.experiment_id, int(1000 * started), tags, name[:250])

    def _open_parent(self, parent: Run) -> None:
        """Log what the parent run lacks, make it the parent of every child run, and mark it RUNNING."""
        self._add_params(parent, sweep_settings(self._sweep))
        if not (parent.inputs and parent.inputs.dataset_inputs):
            dataset = _dataset(self._sweep.spec.config.data.source, self._sweep.metadata.data.hash)
            self.client.log_inputs(self.run_id, [DatasetInput(dataset, [])])
        for child in self._children.values():
            if child.data.tags.get(PARENT_TAG) != self.run_id:  # Its parent was deleted, or has been replaced.
                self.client.set_tag(child.info.run_id, PARENT_TAG, self.run_id)
        self.client.update_run(self.run_id, "RUNNING")

    def _add_params(self, run: Run, settings: dict[str, Any]) -> None:
        if missing := as_params(settings, run.data.params):
            self.client.log_batch(run.info.run_id, params=missing)

    def _open_child(self, child: Run) -> None:
        """Find out which metrics the child run already has, and mark it RUNNING."""
        run_id = child.info.run_id
        # An epoch that is trained again, after a lost checkpoint, must not get a second value.
        histories = (self.client.get_metric_history(run_id, key) for key in child.data.metrics)
        self._logged_steps[run_id] = {(metric.key, metric.step) for metric in chain.from_iterable(histories)}
        if child.info.status != "RUNNING":
            self.client.update_run(run_id, "RUNNING")

    def _sync_trial(self, trial: Trial, child: Run) -> None:
        run_id = child.info.run_id
        if run_id not in self._logged_steps:
            self._open_child(child)
        logged = self._logged_steps[run_id]
        metrics = [metric for metric in self._metrics(trial) if (metric.key, metric.step) not in logged]
        self.client.log_batch(run_id, metrics)
        logged.update((metric.key, metric.step) for metric in metrics)
        if trial.ended:
            self.client.set_terminated(run_id, RUN_STATUS[trial.state], int(1000 * trial.ended))
            self.tag(run_id, error=trial.error, weights_sha256=trial.weights_sha256, state=trial.state)

    def _metrics(self, trial: Trial) -> Iterator[Metric]:
        score_key = f"val_{self._sweep.metadata.objective.metric}"
        for index, curve in enumerate(trial.curves):
            repeat, fold = divmod(index, self._sweep.spec.config.search.folds or 1)
            prefix = "".join(f"{name}{number}/" for name, number in (("repeat", repeat), ("fold", fold)) if number)
            for step, epoch in enumerate(curve, 1):
                values = epoch.model_dump(include={"train_loss", "val_loss", "lr"}) | {score_key: epoch.val_score}
                yield from as_metrics({prefix + key: value for key, value in values.items()}, epoch.time, step)
        if trial.ended:
            totals = {"score": trial.score, "epochs": trial.epochs, "seconds": trial.seconds}
            yield from as_metrics(totals, trial.ended, 0)


def as_metrics(values: dict[str, Any], timestamp: float, step: int) -> list[Metric]:
    """Convert the values that are not None to MLflow metrics. `timestamp` is in seconds."""
    return [Metric(key, value, int(1000 * timestamp), step) for key, value in values.items() if value is not None]


def _dataset(source: str, data_hash: str) -> Dataset:
    source_type = "s3" if source.startswith("s3://") else "local"
    return Dataset(PurePosixPath(source).name, data_hash, source_type, json.dumps({"uri": source}))
