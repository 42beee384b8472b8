"""Each sweep's saved view in the MLflow UI, which lists its runs by score, and the links to those views."""

import json
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from spotsweep.state.sweep import Sweep
from spotsweep.tracking.server import ui_url

if TYPE_CHECKING:
    from mlflow import MlflowClient

VIEW_TAG = "mlflow.sharedViewState.{sweep_id}"  # Of the experiment.
TRAINING_PAGES = {"workflowType": "machine_learning"}  # MLflow otherwise opens on its pages for language models.
MOST_SETTINGS = 20  # The swept ones that get a column.


def save_view(client: "MlflowClient", experiment_id: str, sweep: Sweep) -> None:
    """Save the sweep's view, unless the experiment has it."""
    metadata = sweep.metadata
    key = VIEW_TAG.format(sweep_id=metadata.id)
    if key in client.get_experiment(experiment_id).tags:
        return
    swept = dict.fromkeys(name for trial in sweep.trials().values() for name in trial.params)
    columns = ["attributes.`Models`"]
    columns += [f"metrics.`{name}`" for name in ("score", f"test_{metadata.objective.metric}", "epochs")]
    columns += [f"params.`{name}`" for name in list(swept)[:MOST_SETTINGS]]
    state = {
        "searchFilter": f"tags.`spotsweep.sweep` = '{metadata.id}'",
        "orderByKey": "metrics.`score`",
        "orderByAsc": metadata.objective.sign < 0,
        "selectedColumns": columns,
    }
    view = {"name": sweep.spec.config.name, "createdAt": int(1000 * metadata.created), "state": json.dumps(state)}
    client.set_experiment_tag(experiment_id, key, json.dumps(view))


def experiments_url() -> str:
    return f"{ui_url()}/#/experiments?{urlencode(TRAINING_PAGES)}"


def runs_url(experiment_id: str, sweep_id: str | None) -> str:
    """Return the address of a sweep's saved view, or without a sweep that of all the experiment's runs."""
    query = TRAINING_PAGES | {"viewStateShareKey": sweep_id} if sweep_id else TRAINING_PAGES
    return f"{ui_url()}/#/experiments/{experiment_id}/runs?{urlencode(query)}"


def latest_sweeps(client: "MlflowClient", count: int) -> list[tuple[str, str]]:
    """Return the name and the address of the runs of the sweeps that began last, the latest first."""
    experiments = {experiment.experiment_id: experiment for experiment in client.search_experiments()}
    parents = "tags.`spotsweep.sweep` != '' and tags.`spotsweep.folder` != ''"
    sweeps = []
    for run in client.search_runs(list(experiments), parents, max_results=count):
        sweep_id = run.data.tags["spotsweep.sweep"]
        has_view = VIEW_TAG.format(sweep_id=sweep_id) in experiments[run.info.experiment_id].tags
        sweeps.append((run.info.run_name, runs_url(run.info.experiment_id, sweep_id if has_view else None)))
    return sweeps
