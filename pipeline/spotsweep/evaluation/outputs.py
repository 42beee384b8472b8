"""The files that a sweep ends with: result.json, report.html, best.yaml, table.csv and the model."""

import io
import math
from typing import Any

import numpy as np

from spotsweep.evaluation.classifier import FORMAT
from spotsweep.evaluation.evaluate import Evaluation
from spotsweep.evaluation.published import (
    RESULT,
    Files,
    as_json,
    assemble_model,
    holds_same_model,
    replace_outputs,
    stored_files,
)
from spotsweep.evaluation.report import render_report
from spotsweep.evaluation.selection import export_error, outcomes_of, outcomes_to_publish
from spotsweep.evaluation.spreadsheet import write_rows
from spotsweep.records import Trial, is_tested
from spotsweep.search.claims import Claims
from spotsweep.spec.load import dump
from spotsweep.spec.references import relocated
from spotsweep.store import Store, put_many, read
from spotsweep.sweep import Sweep

TRIAL_FIELDS = ("number", "state", "params", "epochs", "score", "weights_sha256", "error")

Outputs = tuple[dict[str, Any], Files]  # result.json, and the other files by name.


def save_outputs(sweep: Sweep, cloud: dict[str, Any] | None, copy: Store, stopped: str = "budget") -> Outputs:
    """Write them to the sweep folder and to the user's copy of it. `stopped` is the status if work is left."""
    result, files = _conclude(sweep, cloud, "cancelled" if sweep.is_cancelled() else stopped)
    if holds_same_model(sweep.store, result, files):
        result["mlflow"] = (sweep.result() or {}).get("mlflow")
    code = {f"files/{name}": read(sweep.store, f"files/{name}") for name in sweep.header.files}
    replace_outputs(sweep.store, result, files)
    if copy.url != sweep.store.url:
        put_many(copy, code)
        replace_outputs(copy, result, files)
    sweep.save_summary()
    return result, files | code


def save_result(sweep: Sweep, copy: Store, result: dict[str, Any]) -> None:
    """Write result.json again, after a change that leaves its model as it was."""
    for store in {each.url: each for each in (sweep.store, copy)}.values():
        store.put(RESULT, as_json(result))


def stored_status(sweep: Sweep) -> str:
    """Why the last run left work undone. It is `stopped` if that run did not live to say."""
    result = sweep.result()
    is_current = result and result["trials"] == _trial_rows(sweep.trials())
    return result["status"] if result and is_current and result["status"] != "finished" else "stopped"


def retry_failed_test(sweep: Sweep) -> None:
    """Let the next run test the winner again, if that has failed. Only while no worker runs."""
    for final, outcome in outcomes_of(sweep, sweep.trials()):
        if final.kind == "winner" and outcome.error:
            sweep.store.delete(f"finals/{final.name}/outcome.json")
            Claims(sweep.store).forget(final.name)


def _conclude(sweep: Sweep, cloud: dict[str, Any] | None, stopped: str) -> Outputs:
    trials, stored = sweep.trials(), sweep.result()
    ranked = sweep.ranked(trials, "complete")
    error = _failure(sweep, trials) or (stored.get("error") if stored and stopped == "failed" else None)
    result: dict[str, Any] = {
        "format": 1,
        "status": "failed" if error else stopped if sweep.pending() else "finished" if ranked else "failed",
        "error": error,
        "metric": sweep.header.objective.metric,
        **sweep.header.data.as_result(),
        "trials": _trial_rows(trials),
        "best": _best(ranked[0]) if ranked else None,
        "mlflow": None,
        "cloud": cloud,
        "model": None,
    }
    if outcomes := outcomes_to_publish(sweep, trials):
        return _with_evaluation(result, Evaluation(sweep, trials, outcomes))
    if stored and is_tested(stored):  # Someone has deleted `finals/`, so these files are all that is left of the model.
        return result | {key: stored.get(key) for key in ("best", "model")}, stored_files(sweep.store)
    return result, {"best.yaml": best_yaml(sweep, ranked[0]).encode()} if ranked else {}


def _trial_rows(trials: dict[int, Trial]) -> list[dict[str, Any]]:
    return [{field: getattr(trial, field) for field in TRIAL_FIELDS} for trial in trials.values()]


def _best(trial: Trial) -> dict[str, Any]:
    return {field: getattr(trial, field) for field in ("number", "params", "score")}


def _failure(sweep: Sweep, trials: dict[int, Trial]) -> str | None:
    """Why the best trial gives no model, if it has been tried."""
    outcomes = outcomes_of(sweep, trials)
    for final, outcome in outcomes:
        if final.kind == "winner" and outcome.error:
            return f"Trial {final.trial.number} won, but could not be tested: {outcome.error}"
    if cause := export_error(outcomes):
        return (
            f"Trial {outcomes[0][0].trial.number} won, but cannot be served, since its export to ONNX failed: {cause}\n"
            "Change the model, and run the sweep with another --out."
        )
    return None


def _with_evaluation(result: dict[str, Any], evaluation: Evaluation) -> Outputs:
    sweep, winner = evaluation.sweep, evaluation.winner.final.trial
    unexported = export_error([(each.final, each.outcome) for each in evaluation.tested])
    scores = {
        "test": evaluation.test,
        "intervals": evaluation.intervals,
        "temperature": evaluation.rule.temperature,
        "threshold": evaluation.threshold,
        "members": len(evaluation.served),
        "bias_and_variance": evaluation.bias_and_variance,
        "curvature": evaluation.winner.outcome.curvature,
        "export_error": unexported,
        "overtaken_by": evaluation.overtaken_by,
    }
    result = result | {"best": _best(winner) | _plain(scores), "model": None if unexported else _model(evaluation)}
    files = {"best.yaml": best_yaml(sweep, winner).encode()}
    files["report.html"] = render_report(evaluation, result, files["best.yaml"].decode()).encode()
    if table := evaluation.comparison:
        write_rows(text := io.StringIO(), [table[0].keys(), *(row.values() for row in table)])
        files["table.csv"] = text.getvalue().encode()
    return result, files | ({} if unexported else assemble_model(sweep.store, result["model"]))


def best_yaml(sweep: Sweep, winner: Trial) -> str:
    """A sweep of one trial that gives the winner's weights again, on the same kind of CPU."""
    config, recipe = sweep.spec.config, winner.recipe.model_dump(mode="json")
    tree = config.model_dump(mode="json", include={"seed", "data", "evaluate", "cloud"})
    tree["evaluate"] |= sweep.header.objective.model_dump(include={"max_fpr", "min_recall"})  # They chose its epoch.
    tree["data"]["balance"] = recipe.pop("balance")
    tree["data"]["image_size"] = list(sweep.header.data.size)
    search = {"metric": config.search.metric, "threads": winner.threads}
    return dump({"name": f"{config.name[:75]}-best", **tree, **relocated(recipe), "search": search})


def _model(evaluation: Evaluation) -> dict[str, Any]:
    """The finals whose networks are served, and the contents of model.json."""
    data = evaluation.data
    settings = {
        "format": FORMAT,
        **data.model_dump(include={"classes", "size", "fit", "channels"}),
        "batch_size": data.shape.chunk,
        "members": [f"{index}.onnx" for index in range(len(evaluation.served))],
        "offset": evaluation.rule.offset,
        "temperature": evaluation.rule.temperature,
        "bias": evaluation.rule.bias,
    }
    return {"finals": [member.final.name for member in evaluation.served], "settings": _plain(settings)}


def _plain(node: Any) -> Any:
    """In JSON's types, with null for what is undefined."""
    if isinstance(node, dict):
        return {key: _plain(node[key]) for key in sorted(node)}
    if isinstance(node, list | tuple | np.ndarray):
        return [_plain(value) for value in node]
    if isinstance(node, float | np.floating):
        return float(node) if math.isfinite(node) else None
    return node
