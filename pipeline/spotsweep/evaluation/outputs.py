"""The files that a sweep ends with: result.json, report.html, the sweep files, the tables and the model."""

from pathlib import Path

import numpy as np

from spotsweep.evaluation import predictions
from spotsweep.evaluation.evaluate import Evaluation
from spotsweep.evaluation.json_values import jsonable
from spotsweep.evaluation.next_sweep import next_sweep
from spotsweep.evaluation.report import render_report
from spotsweep.evaluation.selection import ended_finals, export_error, outcomes_to_publish
from spotsweep.evaluation.templating import render
from spotsweep.serving.csv import as_csv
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
    result, files = _build_outputs(sweep, cloud, "cancelled" if sweep.is_cancelled() else stopped, Path(copy.url))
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


def _build_outputs(sweep: Sweep, cloud: Spending | None, stopped: Status, folder: Path) -> Outputs:
    trials = sweep.trials()
    stored = sweep.result()
    best = next(iter(sweep.ranked(trials, "complete")), None)
    earlier_error = stored.error if stored and stopped == "failed" else None
    error = _winner_error(sweep, trials) or earlier_error
    result = SweepResult(
        status=_status(sweep, stopped, error, best),
        error=error,
        task=sweep.task.name,
        metric=sweep.metadata.objective.metric,
        classes=sweep.metadata.data.classes,
        data=sweep.metadata.data.totals(),
        trials=_summaries(trials),
        best=BestTrial(number=best.number, params=best.params, score=best.score) if best else None,
        cloud=cloud,
    )
    if outcomes := outcomes_to_publish(sweep, trials):
        return _with_evaluation(result, Evaluation(sweep, trials, outcomes), folder)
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


def _with_evaluation(result: SweepResult, evaluation: Evaluation, folder: Path) -> Outputs:
    sweep = evaluation.sweep
    trial = evaluation.winner.final.trial
    winner = _winner(evaluation)
    model = None if winner.export_error else _served_model(evaluation)
    result = result.model_copy(update={"best": winner, "model": model, "architectures": evaluation.architectures})
    best_yaml = _best_yaml(sweep, trial)
    following = next_sweep(sweep.spec, trial, evaluation.verdict.remedies, folder)
    files = {
        keys.BEST_YAML: best_yaml.encode(),
        keys.NEXT_YAML: following.text.encode(),
        keys.PREDICTIONS: _predictions(evaluation),
        keys.REPORT: render_report(evaluation, result, best_yaml, following).encode(),
    }
    if table := evaluation.comparison:
        files[keys.TABLE] = as_csv([table[0].keys(), *(row.values() for row in table)])
    if model:
        files[keys.MODEL_README] = render(f"{evaluation.task.name}/model.md.j2", settings=model.settings).encode()
        files |= assemble_model(sweep.store, model)
    return result, files


def _winner(evaluation: Evaluation) -> Winner:
    trial = evaluation.winner.final.trial
    return Winner(
        number=trial.number,
        params=trial.params,
        score=trial.score,
        test=jsonable(evaluation.test.by_metric),
        intervals=jsonable(evaluation.test.intervals),
        without_leaks=ScoresWithoutLeaks(**evaluation.without_leaks) if evaluation.without_leaks else None,
        members=len(evaluation.served),
        bias_and_variance=jsonable(evaluation.bias_and_variance),
        curvature=jsonable(evaluation.winner.outcome.curvature),
        export_error=export_error([(tested.final, tested.outcome) for tested in evaluation.tested]),
        overtaken_by=evaluation.overtaken_by,
        profile=evaluation.profile,
        **jsonable(evaluation.test.rule_details()),
    )


def _predictions(evaluation: Evaluation) -> bytes:
    """With folds, the validation split's rows are the last of those that have out-of-fold outputs."""
    manifest = evaluation.sweep.manifest
    table = [predictions.header(evaluation.rule)]
    for split in ("val", "test"):
        rows = evaluation.data.rows(split)
        scores = evaluation.scores[split].subset(np.arange(-evaluation.data.sizes[split], 0))
        columns = evaluation.paths[rows], manifest.splits[rows], manifest.labels[rows]
        table += predictions.prediction_rows(evaluation.task, scores, *columns)
    return as_csv(table)


def _best_yaml(sweep: Sweep, winner: Trial) -> str:
    """Return a sweep file of one trial that reproduces the winner's weights, on the same kind of CPU."""
    config = sweep.spec.config
    recipe = winner.recipe.settings()
    tree = config.model_dump(mode="json", include={"seed", "data", "evaluate", "cloud"})
    # The winner's best epoch was chosen at the search's operating point.
    tree["evaluate"] |= sweep.metadata.objective.model_dump(include={"max_fpr", "min_recall"})
    tree["data"]["task"] = sweep.task.name
    tree["data"]["balance"] = recipe.pop("balance")
    tree["data"]["image_size"] = list(sweep.metadata.data.size)
    objective = sweep.metadata.objective
    metric = None if objective.has_operating_point else objective.metric
    search = {"metric": metric, "folds": config.search.folds, "threads": winner.threads}
    return dump({"name": f"{config.name[:75]}-best", **tree, **relocated(recipe), "search": search})


def _served_model(evaluation: Evaluation) -> ServedModel:
    data = evaluation.data
    settings = {
        "format": 2 if data.pixel_range else 1,  # Unless the rule needs a later one.
        **data.model_dump(include={"size", "fit", "channels", "pixel_range"}, exclude_none=True),
        "batch_size": data.shape.chunk,
        "members": [f"{index}.onnx" for index in range(len(evaluation.served))],
        **evaluation.rule.settings(),
    }
    finals = [member.final.name for member in evaluation.served]
    return ServedModel(finals=finals, settings=jsonable(dict(sorted(settings.items()))))
