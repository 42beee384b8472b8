"""A sweep's outcome in its MLflow run: the files, the scores and the registered model."""

import json
import tempfile
import time
from typing import Any

from mlflow.entities import Metric

from spotsweep.hashing import digest
from spotsweep.passwords import without_password
from spotsweep.spec.load import dump
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep.tracking.mirror import Mirror
from spotsweep.tracking.model import register_model
from spotsweep.tracking.server import TRAINING_VIEW, ui_url
from spotsweep.wording import describe


def publish(mirror: Mirror, sweep: Sweep, result: dict[str, Any], files: dict[str, bytes]) -> dict[str, str | None]:
    """Returns the `mlflow` of result.json. The same outcome is published once."""
    model = {name.removeprefix("model/"): data for name, data in files.items() if name.startswith("model/")}
    links = {
        "tracking_uri": without_password(mirror.client.tracking_uri),
        "run_id": mirror.run_id,
        "model_uri": _register(mirror, sweep, result["best"]["number"], model) if model else None,
        "url": f"{ui_url()}/#/experiments/{mirror.experiment}/runs/{mirror.run_id}{TRAINING_VIEW}",
    }
    result = result | {"mlflow": links}
    if mirror.client.get_run(mirror.run_id).data.tags.get("spotsweep.result") != digest(result):
        _log_files(mirror, sweep, result, {name: data for name, data in files.items() if not name.startswith("model/")})
        _log_scores(mirror, result)
    return links


def _register(mirror: Mirror, sweep: Sweep, winner: int, model: dict[str, bytes]) -> str:
    config = sweep.spec.config
    identity = digest(sweep.header.id, sweep.trials()[winner].weights_sha256, model["model.json"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = FolderStore(f"{scratch}/model")
        for name, data in model.items():
            folder.put(name, data)
        return register_model(
            mirror.client, mirror.run_id, config.mlflow.model_name or config.name, identity, folder.root
        )


def _log_files(mirror: Mirror, sweep: Sweep, result: dict[str, Any], files: dict[str, bytes]) -> None:
    records = {
        "result.json": json.dumps(result, indent=1).encode(),
        "sweep.yaml": dump(sweep.spec.tree).encode(),
        "manifest.json": sweep.manifest.model_dump_json().encode(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in (files | records).items():
            FolderStore(scratch).put(f"run/{name}", data)
        mirror.client.log_artifacts(mirror.run_id, f"{scratch}/run")


def _log_scores(mirror: Mirror, result: dict[str, Any]) -> None:
    best, cloud = result["best"] or {}, result["cloud"] or {}
    values = {f"test_{key}": value for key, value in best.get("test", {}).items()}
    values |= {"score": best.get("score"), "trials": len(result["trials"]), "cost_usd": cloud.get("cost_usd")}
    # A sweep that is continued gets a later step, which is the one that MLflow shows.
    step, now = len(mirror.client.get_metric_history(mirror.run_id, "trials")), int(1000 * time.time())
    metrics = [Metric(key, value, now, step) for key, value in values.items() if value is not None]
    mirror.client.log_batch(mirror.run_id, metrics)
    winner = best and f"{best['number']} {describe(best['params'])}"
    mirror.tag(mirror.run_id, winner=winner, image=cloud.get("image"), state=result["status"], result=digest(result))
