"""Reading an earlier sweep's splits, trials and weights, for a new sweep to start from."""

import json

from spotsweep.data.dataset import DataSummary
from spotsweep.errors import BadInput
from spotsweep.formatting import counted
from spotsweep.spec.load import with_changes
from spotsweep.spec.recipe import Model
from spotsweep.spec.references import INITIAL_CLASSES, bundle_path, is_file_reference
from spotsweep.spec.resolve import resolve
from spotsweep.spec.space import flatten
from spotsweep.spec.spec import Spec, Tree
from spotsweep.state import keys
from spotsweep.state.records import Trial
from spotsweep.state.sweep import Sweep
from spotsweep.state.warm_start import EarlierTrial, EarlierWinner, WarmStart

WINNER_WEIGHTS = keys.model_file("0.safetensors")  # Of an ensemble, they are the first member's.
MAX_EARLIER_TRIALS = 100  # More would slow the sampler down, and outweigh the new trials.
LAYER_SETTINGS = ("depth", "width", "activation", "pretrained")
HALVED_TEST_NOTE = (
    "The weights of model.weights were trained on the earlier validation images too. Those are now training images, "
    "and half of the earlier test split is the validation split."
)


def add_trials(start: WarmStart, earlier: Sweep, metric: str | None) -> None:
    """Add the sweep that `search.warm_start` names. `metric` is the one that the new sweep asks for, if any."""
    start.splits = start.splits.merged(earlier.all_splits)
    start.trials = earlier_trials(earlier, metric)
    source = earlier.store.url
    if start.trials:
        start.notes.append(f"The search starts from {counted(len(start.trials), 'trial')} of {source}.")
    else:
        start.notes.append(f"{source} has completed no trial, so the search takes only its splits.")


def add_winner(start: WarmStart, earlier: Sweep) -> None:
    """Add the sweep that `model.weights` names."""
    result = earlier.result()
    if not (result and result.winner and WINNER_WEIGHTS in earlier.store.list(keys.MODEL)):
        raise BadInput(f"model.weights: {earlier.store.url} has no model yet. Run that sweep to its end first.")
    model = earlier.trials()[result.winner.number].recipe.model
    code_folder = bundle_path(model.name).partition("/")[0]
    code = [name for name in earlier.metadata.files if name.partition("/")[0] == code_folder]
    start.winner = EarlierWinner(model=model, data=earlier.metadata.data, code=code)
    start.notes.append(f"Training starts from the weights of trial {result.winner.number} of {earlier.store.url}.")
    splits = earlier.all_splits
    was_refitted = result.model is not None and result.model.finals[0].endswith("-refit")
    if was_refitted or earlier.spec.config.search.folds:
        splits = splits.with_new_validation(earlier.manifest)
        start.notes.append(HALVED_TEST_NOTE)
    start.splits = start.splits.merged(splits)


def earlier_trials(sweep: Sweep, metric: str | None) -> list[EarlierTrial]:
    """Return a sweep's scored and diverged trials, and those that it started from itself, best first."""
    trials = sweep.trials()
    complete = sweep.ranked(trials, "complete")
    if not complete:
        return sweep.warm_start.trials

    def value(trial: Trial) -> float:
        if metric == "loss" and trial.val_loss is not None:  # Every trial records it, whatever it was ranked by.
            return -trial.val_loss
        return sweep.metadata.objective.sign * (trial.score or 0)

    complete.sort(key=value, reverse=True)
    scored = complete + sweep.ranked(trials, "pruned")
    regrets = {trial.number: max(0, value(complete[0]) - value(trial)) for trial in scored}
    worst = max(regrets.values())
    regrets |= {trial.number: worst for trial in trials.values() if trial.state == "diverged"}
    found = [_as_earlier(trials[number], regret) for number, regret in regrets.items()]
    # The sweep's first searched trial repeated the winner before it, which ties the two sets of scores together.
    shift = regrets.get(len(sweep.spec.backbones), 0)
    found += [trial.model_copy(update={"regret": trial.regret + shift}) for trial in sweep.warm_start.trials]
    found.sort(key=lambda trial: trial.regret)
    return found[:: 1 + (len(found) - 1) // MAX_EARLIER_TRIALS]


def _as_earlier(trial: Trial, regret: float) -> EarlierTrial:
    sections = trial.recipe.settings()
    sections["data"] = {"balance": sections.pop("balance")}
    settings = flatten(sections) | trial.params
    return EarlierTrial(
        params=trial.params, settings=settings, is_probe=trial.recipe.model.is_probe_only, regret=regret
    )


def with_architecture(given: Tree, winner: EarlierWinner) -> Spec:
    """Return the sweep in which the model and the image size are the winner's, wherever the file leaves them open."""
    inherited: Tree = {"data": {"image_size": list(winner.data.size), "fit": winner.data.fit}}
    layers = winner.model.architecture | {"pretrained": winner.model.pretrained}
    if "name" not in given["model"]:
        inherited["model"] = layers | {"freeze": winner.model.freeze}
    elif given["model"]["name"] == winner.model.name:
        inherited["model"] = layers
    spec = Spec(with_changes(inherited, given))
    for recipe in spec.corners:
        _check_architecture(resolve(recipe, train_images=0).model, winner.model)
    return spec


def _check_architecture(model: Model, trained: Model) -> None:
    """Refuse the settings that give other layers. For the user's own code, only a dry run can tell."""
    if is_file_reference(model.name) or is_file_reference(trained.name):
        return
    for key in ("name", *LAYER_SETTINGS):
        wanted = getattr(model, key)
        found = getattr(trained, key)
        if wanted != found and (wanted or found):
            raise BadInput(
                f"model.{key}: is {wanted}, but the weights of model.weights were trained with {found}. "
                f"Remove model.{key} to continue from them, or remove model.weights."
            )


def with_normalisation(data: DataSummary, winner: EarlierWinner) -> DataSummary:
    """Return the data's summary with the mean and the deviation that the winner's weights expect."""
    if data.channels != winner.data.channels:
        return data
    return data.model_copy(update={"mean": winner.data.mean, "std": winner.data.std})


def classes_file(data: DataSummary, winner: EarlierWinner) -> dict[str, bytes]:
    """Return the file that tells a worker which of the classifier's rows to keep."""
    return {INITIAL_CLASSES: json.dumps({"earlier": winner.data.outputs, "now": data.outputs}).encode()}
