"""The files that a sweep ends with: result.json, report.html, best.yaml, table.csv and the model."""

import io
import math
from typing import Any

import numpy as np

from spotsweep.evaluation.evaluate import Evaluation
from spotsweep.evaluation.report import render_report
from spotsweep.evaluation.selection import ended_finals, export_error, outcomes_to_publish
from spotsweep.serving.classifier import FORMAT, FORMAT_WITHOUT_PIXEL_RANGE
from spotsweep.serving.csv import write_rows
from spotsweep.spec.load import dump
from spotsweep.spec.references import relocated
from spotsweep.state import keys
from spotsweep.state.claims import Claims
from spotsweep.state.published import Files, assemble_model, holds_same_model, replace_outputs, stored_files
from spotsweep.state.records import FinalKind, Trial
from spotsweep.state.result import (
    BestTrial,
    ScoresWithoutLeaks,
    ServedModel,
    Spending,
    Status,
    SweepResult,
    TrialSummary,
    Winner,
)
from spotsweep.state.sweep import Sweep
from spotsweep.store import Store, put_many

Outputs = tuple[SweepResult, Files]  # The files are all the outputs but result.json, by key.


def save_outputs(sweep: Sweep, cloud: Spending | None, copy: Store, stopped: Status = "budget") -> Outputs:
    """Write the outputs to the sweep folder and to the user's copy of it. `stopped` is the status if work is left."""
    result, files = _build_outputs(sweep, cloud, "cancelled" if sweep.is_cancelled() else stopped)
    if holds_same_model(sweep.store, result, files) and (stored := sweep.result()):
        result.mlflow = stored.mlflow
    code = sweep.user_code()
    replace_outputs(sweep.store, result, files)
    if copy.url != sweep.store.url:
        put_many(copy, code)
        replace_outputs(copy, result, files)
    sweep.save_summary()
    return result, files | code


def save_result(sweep: Sweep, copy: Store, result: SweepResult) -> None:
    """Write result.json again, after a change that leaves its model as it was."""
    stores_by_url = {store.url: store for store in (sweep.store, copy)}
    for store in stores_by_url.values():
        store.put(keys.RESULT, result.as_bytes())


def stored_status(sweep: Sweep) -> Status:
    """Return why the last run left work undone, or `stopped` if that run died before it could record why."""
    result = sweep.result()
    if result and result.status != "finished" and result.trials == _summaries(sweep.trials()):
        return result.status
    return "stopped"


def retry_failed_test(sweep: Sweep) -> None:
    """Let the next run test the winner again, if its test has failed. Call this only while no worker runs."""
    for final, outcome in ended_finals(sweep, sweep.trials()):
        if final.kind == FinalKind.WINNER and outcome.error:
            sweep.store.delete(keys.final_outcome(final.name))
            Claims(sweep.store).delete_claims(final.name)


def _build_outputs(sweep: Sweep, cloud: Spending | None, stopped: Status) -> Outputs:
    trials = sweep.trials()
    stored = sweep.result()
    best = next(iter(sweep.ranked(trials, "complete")), None)
    earlier_error = stored.error if stored and stopped == "failed" else None
    error = _winner_error(sweep, trials) or earlier_error
    result = SweepResult(
        status=_status(sweep, stopped, error, best),
        error=error,
        metric=sweep.metadata.objective.metric,
        classes=sweep.metadata.data.classes,
        data=sweep.metadata.data.totals(),
        trials=_summaries(trials),
        best=BestTrial(number=best.number, params=best.params, score=best.score) if best else None,
        cloud=cloud,
    )
    if outcomes := outcomes_to_publish(sweep, trials):
        return _with_evaluation(result, Evaluation(sweep, trials, outcomes))
    if stored and stored.winner:  # Someone has deleted `finals/`, so these files are all that is left of the model.
        return result.model_copy(
            update={"best": stored.best, "model": stored.model, "architectures": stored.architectures}
        ), stored_files(sweep.store)
    if best:
        return result, {keys.BEST_YAML: _best_yaml(sweep, best).encode()}
    return result, {}


def _status(sweep: Sweep, stopped: Status, error: str | None, best: Trial | None) -> Status:
    if error:
        return "failed"
    if sweep.pending():
        return stopped
    return "finished" if best else "failed"


def _summaries(trials: dict[int, Trial]) -> list[TrialSummary]:
    return [TrialSummary.of(trial) for trial in trials.values()]


def _winner_error(sweep: Sweep, trials: dict[int, Trial]) -> str | None:
    """Return why the best trial gives no model, if its test or its export has failed."""
    outcomes = ended_finals(sweep, trials)
    for final, outcome in outcomes:
        if final.kind == FinalKind.WINNER and outcome.error:
            return f"Trial {final.trial.number} won, but could not be tested: {outcome.error}"
    if cause := export_error(outcomes):
        winner, _ = outcomes[0]
        return (
            f"Trial {winner.trial.number} won, but cannot be served, since its export to ONNX failed: {cause}\n"
            "Change the model, and run the sweep with another --out."
        )
    return None


def _with_evaluation(result: SweepResult, evaluation: Evaluation) -> Outputs:
    winner = _winner(evaluation)
    model = None if winner.export_error else _served_model(evaluation)
    result = result.model_copy(update={"best": winner, "model": model, "architectures": evaluation.architectures})
    best_yaml = _best_yaml(evaluation.sweep, evaluation.winner.final.trial)
    report = render_report(evaluation, result, best_yaml)
    files = {keys.BEST_YAML: best_yaml.encode(), keys.REPORT: report.encode()}
    if evaluation.comparison:
        files[keys.TABLE] = _as_csv(evaluation.comparison).encode()
    if model:
        files |= assemble_model(evaluation.sweep.store, model)
    return result, files


def _winner(evaluation: Evaluation) -> Winner:
    trial = evaluation.winner.final.trial
    return Winner(
        number=trial.number,
        params=trial.params,
        score=trial.score,
        test=_jsonable(evaluation.test),
        intervals=_jsonable(evaluation.scored.intervals),
        without_leaks=_without_leaks(evaluation),
        temperature=evaluation.rule.temperature,
        threshold=evaluation.threshold,
        members=len(evaluation.served),
        bias_and_variance=_jsonable(evaluation.bias_and_variance),
        curvature=_jsonable(evaluation.winner.outcome.curvature),
        export_error=export_error([(tested.final, tested.outcome) for tested in evaluation.tested]),
        overtaken_by=evaluation.overtaken_by,
        profile=evaluation.profile,
    )


def _without_leaks(evaluation: Evaluation) -> ScoresWithoutLeaks | None:
    clean = evaluation.without_leaks
    if not clean:
        return None
    return ScoresWithoutLeaks(
        images=len(clean.labels), test=_jsonable(clean.scores), intervals=_jsonable(clean.intervals)
    )


def _best_yaml(sweep: Sweep, winner: Trial) -> str:
    """Return a sweep file of one trial that reproduces the winner's weights, on the same kind of CPU."""
    config = sweep.spec.config
    recipe = winner.recipe.settings()
    tree = config.model_dump(mode="json", include={"seed", "data", "evaluate", "cloud"})
    # The winner's best epoch was chosen at the search's operating point.
    tree["evaluate"] |= sweep.metadata.objective.model_dump(include={"max_fpr", "min_recall"})
    tree["data"]["balance"] = recipe.pop("balance")
    tree["data"]["image_size"] = list(sweep.metadata.data.size)
    objective = sweep.metadata.objective
    metric = None if objective.has_operating_point else objective.metric
    search = {"metric": metric, "folds": config.search.folds, "threads": winner.threads}
    return dump({"name": f"{config.name[:75]}-best", **tree, **relocated(recipe), "search": search})


def _served_model(evaluation: Evaluation) -> ServedModel:
    data = evaluation.data
    settings = {
        "format": FORMAT if data.pixel_range else FORMAT_WITHOUT_PIXEL_RANGE,
        **data.model_dump(include={"classes", "size", "fit", "channels", "pixel_range"}, exclude_none=True),
        "batch_size": data.shape.chunk,
        "members": [f"{index}.onnx" for index in range(len(evaluation.served))],
        "offset": evaluation.rule.offset,
        "temperature": evaluation.rule.temperature,
        "bias": evaluation.rule.bias,
    }
    return ServedModel(finals=[member.final.name for member in evaluation.served], settings=_jsonable(settings))


def _as_csv(table: list[dict[str, Any]]) -> str:
    columns = table[0].keys()
    rows = [row.values() for row in table]
    text = io.StringIO()
    write_rows(text, [columns, *rows])
    return text.getvalue()


def _jsonable(node: Any) -> Any:
    """Convert a value to JSON's types. A number that is not finite becomes None."""
    if isinstance(node, dict):
        return {key: _jsonable(node[key]) for key in sorted(node)}
    if isinstance(node, list | tuple | np.ndarray):
        return [_jsonable(value) for value in node]
    if isinstance(node, float | np.floating):
        return float(node) if math.isfinite(node) else None
    return node
