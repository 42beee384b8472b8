"""A sweep's outcome in its MLflow run: the files, the scores and the registered model."""

import json
import time
from typing import Any

from spotsweep.hashing import digest
from spotsweep.passwords import without_password
from spotsweep.spec.load import dump
from spotsweep.store import on_disk
from spotsweep.sweep import Sweep
from spotsweep.tracking.mirror import Mirror, as_metrics
from spotsweep.tracking.model import register_model
from spotsweep.tracking.server import TRAINING_VIEW, ui_url
from spotsweep.wording import describe


def publish(mirror: Mirror, sweep: Sweep, result: dict[str, Any], files: dict[str, bytes]) -> dict[str, str | None]:
    """Returns the `mlflow` of result.json. The same outcome is published once."""
    model = {name: data for name, data in files.items() if name.startswith("model/")}
    links = {
        "tracking_uri": without_password(mirror.client.tracking_uri),
        "run_id": mirror.run_id,
        "model_uri": _register(mirror, sweep, result["best"]["number"], model) if model else None,
        "url": f"{ui_url()}/#/experiments/{mirror.experiment}/runs/{mirror.run_id}{TRAINING_VIEW}",
    }
    result = result | {"mlflow": links}
    if mirror.client.get_run(mirror.run_id).data.tags.get("spotsweep.result") != digest(result):
        _log_files(mirror, sweep, result, {name: files[name] for name in files.keys() - model.keys()})
        _log_scores(mirror, result)
    return links


def _register(mirror: Mirror, sweep: Sweep, winner: int, model: dict[str, bytes]) -> str:
    config = sweep.spec.config
    identity = digest(sweep.header.id, sweep.trials()[winner].weights_sha256, model["model/model.json"])
    return register_model(mirror.client, mirror.run_id, config.mlflow.model_name or config.name, identity, model)


def _log_files(mirror: Mirror, sweep: Sweep, result: dict[str, Any], files: dict[str, bytes]) -> None:
    records = {
        "result.json": json.dumps(result, indent=1).encode(),
        "sweep.yaml": dump(sweep.spec.tree).encode(),
        "manifest.json": sweep.manifest.model_dump_json().encode(),
    }
    with on_disk(files | records) as folder:
        mirror.client.log_artifacts(mirror.run_id, str(folder))


def _log_scores(mirror: Mirror, result: dict[str, Any]) -> None:
    best, cloud = result["best"] or {}, result["cloud"] or {}
    values = {f"test_{key}": value for key, value in best.get("test", {}).items()}
    values |= {"score": best.get("score"), "trials": len(result["trials"]), "cost_usd": cloud.get("cost_usd")}
    # A sweep that is continued gets a later step, which is the one that MLflow shows.
    step = len(mirror.client.get_metric_history(mirror.run_id, "trials"))
    mirror.client.log_batch(mirror.run_id, as_metrics(values, time.time(), step))
    winner = best and f"{best['number']} {describe(best['params'])}"
    mirror.tag(mirror.run_id, winner=winner, image=cloud.get("image"), state=result["status"], result=digest(result))
