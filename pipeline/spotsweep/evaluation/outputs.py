"""The files that a sweep ends with: result.json, report.html, best.yaml, table.csv and the model."""

import io
import json
import math
from typing import Any

import numpy as np

from spotsweep.errors import SweepError
from spotsweep.evaluation.classifier import FORMAT
from spotsweep.evaluation.evaluate import Evaluation
from spotsweep.evaluation.report import render_report
from spotsweep.evaluation.spreadsheet import write_rows
from spotsweep.records import Trial
from spotsweep.search.claims import Claims
from spotsweep.spec.load import dump
from spotsweep.spec.references import relocated
from spotsweep.store import Store, put_many, read
from spotsweep.sweep import Sweep

TRIAL_FIELDS = ("number", "state", "params", "epochs", "score", "weights_sha256", "error")

Outputs = tuple[dict[str, Any], dict[str, bytes]]  # result.json, and the other files by name.


def save_outputs(sweep: Sweep, cloud: dict[str, Any] | None, copy: Store, stopped: str = "budget") -> Outputs:
    """Write them to the sweep folder and to the user's copy of it. `stopped` is the status if work is left."""
    result, files = _conclude(sweep, cloud, "cancelled" if sweep.is_cancelled() else stopped)
    save_result(sweep, copy, result, files)
    sweep.save_summary()
    return result, files


def save_result(sweep: Sweep, copy: Store, result: dict[str, Any], files: dict[str, bytes]) -> None:
    for store in {each.url: each for each in (sweep.store, copy)}.values():
        put_many(store, files | {"result.json": json.dumps(result, indent=1).encode()})


def _conclude(sweep: Sweep, cloud: dict[str, Any] | None, stopped: str) -> Outputs:
    trials = sweep.trials()
    finals = [(final, sweep.outcome(final)) for final in sweep.finals(trials)]
    ended = [(final, outcome) for final, outcome in finals if outcome]
    ranked = sweep.ranked(trials, "complete")
    result: dict[str, Any] = {
        "format": 1,
        "status": stopped if sweep.pending() else "finished" if ranked else "failed",
        "metric": sweep.header.objective.metric,
        **sweep.header.data.as_result(),
        "trials": [{field: getattr(trial, field) for field in TRIAL_FIELDS} for trial in trials.values()],
        "best": {field: getattr(ranked[0], field) for field in ("number", "params", "score")} if ranked else None,
        "mlflow": (sweep.result() or {}).get("mlflow"),
        "cloud": cloud,
    }
    files = {"best.yaml": best_yaml(sweep, ranked[0]).encode()} if ranked else {}
    files |= {f"files/{name}": read(sweep.store, f"files/{name}") for name in sweep.header.files}
    if not finals or finals[0][1] is None:
        return result, files
    if finals[0][1].error:
        sweep.store.delete(f"finals/{finals[0][0].name}/outcome.json")  # So that the next run tries again.
        Claims(sweep.store).forget(finals[0][0].name)
        raise SweepError(f"Trial {ranked[0].number} won, but could not be tested: {finals[0][1].error}")
    evaluation = Evaluation(sweep, trials, ended)
    result["best"] |= _plain(
        {
            "test": evaluation.test,
            "intervals": evaluation.intervals,
            "temperature": evaluation.temperature,
            "threshold": evaluation.threshold,
            "members": len(evaluation.served),
            "bias_and_variance": evaluation.bias_and_variance,
            "curvature": evaluation.winner.outcome.curvature,
            "export_error": next(filter(None, (each.outcome.export_error for each in evaluation.served)), None),
        }
    )
    files["report.html"] = render_report(evaluation, result, files["best.yaml"].decode()).encode()
    if table := evaluation.comparison:
        write_rows(text := io.StringIO(), [table[0].keys(), *(row.values() for row in table)])
        files["table.csv"] = text.getvalue().encode()
    return result, files | ({} if result["best"]["export_error"] else _model(evaluation))


def best_yaml(sweep: Sweep, winner: Trial) -> str:
    """A sweep of one trial that gives the winner's weights again, on the same kind of CPU."""
    config, recipe = sweep.spec.config, winner.recipe.model_dump(mode="json")
    tree = config.model_dump(mode="json", include={"seed", "data", "evaluate", "cloud"})
    tree["evaluate"] |= sweep.header.objective.model_dump(include={"max_fpr", "min_recall"})  # They chose its epoch.
    tree["data"]["balance"] = recipe.pop("balance")
    tree["data"]["image_size"] = list(sweep.header.data.size)
    search = {"metric": config.search.metric, "threads": winner.threads}
    return dump({"name": f"{config.name[:75]}-best", **tree, **relocated(recipe), "search": search})


def _model(evaluation: Evaluation) -> dict[str, bytes]:
    data, files = evaluation.data, {}
    for index, member in enumerate(evaluation.served):
        for source, target in (("network.onnx", "onnx"), ("weights.safetensors", "safetensors")):
            files[f"model/{index}.{target}"] = read(evaluation.sweep.store, f"finals/{member.final.name}/{source}")
    settings = {
        "format": FORMAT,
        **data.model_dump(include={"classes", "size", "fit", "channels"}),
        "batch_size": data.shape.chunk,
        "members": [f"{index}.onnx" for index in range(len(evaluation.served))],
        "offset": evaluation.rule.offset,
        "temperature": evaluation.temperature,
        "bias": evaluation.rule.bias,
    }
    return files | {"model/model.json": json.dumps(_plain(settings), indent=1).encode()}


def _plain(node: Any) -> Any:
    """In JSON's types, with null for what is undefined."""
    if isinstance(node, dict):
        return {key: _plain(node[key]) for key in sorted(node)}
    if isinstance(node, list | tuple | np.ndarray):
        return [_plain(value) for value in node]
    if isinstance(node, float | np.floating):
        return float(node) if math.isfinite(node) else None
    return node
