"""Gathering the user's code and pretrained weights, and checking a sweep's models, before anything trains."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from spotsweep import __version__
from spotsweep.data.cache import read_cached, write_cached
from spotsweep.data.dataset import DataSummary
from spotsweep.errors import BadInput, SweepError, first_line, suggest
from spotsweep.filesystem import home
from spotsweep.hashing import digest
from spotsweep.preflight.dry_run import Launcher, dry_run, in_a_new_interpreter
from spotsweep.preflight.user_code import imported_files
from spotsweep.spec.backbones import SMALLEST_BACKBONE_SIDE, STARTER_BACKBONES
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import BUILT_IN_MODELS, Model, Recipe
from spotsweep.spec.references import bundle_path, is_file_reference
from spotsweep.spec.resolve import ResolvedRecipe, resolve
from spotsweep.spec.space import flatten
from spotsweep.spec.spec import Spec

COMBINATIONS_TRIED = 12
DRY_RUN_SECONDS = 600
LARGE_MODEL_WEIGHTS = 2**28  # A model with more weights gets a dry run. ONNX holds twice as many.
LIBRARIES = ("onnx", "onnxruntime", "timm", "torch")
MAX_CACHED_PASSES = 500
MAX_CACHED_WEIGHTS = 16


def user_code(spec: Spec, base: Path) -> dict[str, bytes]:
    """Return the user's files, and the modules that they import, by their names under `files/`."""
    sections = {}
    for recipe in spec.corners:
        sections[recipe.model.name] = "model"
        sections[recipe.optimizer.name] = "optimizer"
    code: dict[str, bytes] = {}
    for name, section in sections.items():
        if is_file_reference(name):
            code |= _bundle(name, section, base)
    return code


def _bundle(reference: str, section: str, base: Path) -> dict[str, bytes]:
    """Return the file of one `my_file.py:function` with its imports. `section` is named in any complaint."""
    path = (base / reference.rpartition(":")[0]).resolve()
    if not path.is_file():
        nearby = [file.name for file in path.parent.glob("*.py")] or ["a path relative to the sweep file"]
        raise BadInput(f"{section}.name: {path} does not exist. {suggest(path.name, nearby)}")
    try:
        imported = imported_files(path, base.resolve())
    except SyntaxError as error:
        raise BadInput(f"{section}.name: {error.filename}, line {error.lineno}: {error.msg}.") from None
    folder = bundle_path(reference).partition("/")[0]
    files = {f"{folder}/{name}": contents for name, contents in imported.items()}
    files[bundle_path(reference)] = path.read_bytes()
    return files


def pretrained_weights(spec: Spec, warn: Callable[[str], None]) -> dict[str, bytes]:
    """Return the pretrained models' weights, by their names under `files/`.

    With `search.probe_backbones`, the sweep goes on without those that cannot be downloaded.
    """
    if spec.config.model.weights:  # Those replace the pretrained ones.
        return {}
    weights = {}
    for name in dict.fromkeys(recipe.model.name for recipe in spec.corners if recipe.model.is_pretrained):
        try:
            weights[bundle_path(name)] = _cached_weights(name)
        except SweepError as error:
            if isinstance(error, BadInput) or not spec.backbones:
                raise
            warn(f"{first_line(error)}\nThe sweep goes on without that backbone.")
    if spec.backbones and not weights:
        raise SweepError(
            "No backbone could be downloaded. Check the connection to huggingface.co, or train from scratch with a "
            "sweep file that has model: {name: cnn}."
        )
    return weights


def _cached_weights(name: str) -> bytes:
    file = home("cache", "weights", "timm") / bundle_path(name).removeprefix("timm/")
    if (contents := read_cached(file)) is None:
        from spotsweep.training.model_loading import download_timm_weights

        contents = download_timm_weights(name.removeprefix("timm/"))
        write_cached(file, contents, room=MAX_CACHED_WEIGHTS)
    return contents


def dry_run_models(
    spec: Spec,
    data: DataSummary,
    files: dict[str, bytes],
    seconds: float = DRY_RUN_SECONDS,
    launch: Launcher = in_a_new_interpreter,
) -> str | None:
    """Refuse settings that a model cannot honour, and models that cannot be exported.

    Each dry run may take `seconds`. If no model can even be built, it returns the reason.
    """
    if data.channels == 1 and any(recipe.augment.saturation for recipe in spec.corners):
        raise BadInput("augment.saturation: the images are grey. Remove it.")
    recipes = [resolve(recipe, train_images=data.sizes["train"]) for recipe in spec.corners]
    if spec.backbones:  # One that could not be downloaded fails its own trial.
        recipes = [recipe for recipe in recipes if bundle_path(recipe.model.name) in files]
    doubtful = [recipe for recipe in recipes if _needs_dry_run(recipe, data.shape)]
    variants = list(_variants(doubtful))
    untried = [recipe for recipe in variants if read_cached(_pass_file(recipe, data.shape)) is None]
    errors = []
    for recipe, error in zip(untried, dry_run(untried, data.shape, files, seconds, launch), strict=True):
        if error:  # Such a trial will be recorded as failed, and the others may do well.
            errors.append(f"{recipe.model.name}: {error}")
        elif not _has_user_files(recipe):  # They may hold anything, so their passes are not cached.
            write_cached(_pass_file(recipe, data.shape), b"", room=MAX_CACHED_PASSES)
    all_failed = len(errors) == len(variants) and len(doubtful) == len(recipes)
    return errors[0] if errors and all_failed else None


def _needs_dry_run(recipe: Recipe, shape: DataSpec) -> bool:
    """Return whether a recipe could fail to build or export. Skipping the others spares importing torch."""
    if not _is_known_to_export(recipe.model, shape):
        return True
    has_rare_setting = _named_layers(recipe) or recipe.optimizer.full_matrix or recipe.train.batch_size == 1
    return bool(has_rare_setting or _has_user_files(recipe))


def _is_known_to_export(model: Model, shape: DataSpec) -> bool:
    if model.name in STARTER_BACKBONES:
        return not model.args and min(shape.size) >= SMALLEST_BACKBONE_SIDE
    return model.name in BUILT_IN_MODELS and not _may_be_large(model, shape)


def _may_be_large(model: Model, shape: DataSpec) -> bool:
    """Return whether a built-in model may be too large to export, by overestimating its largest layers.

    Nothing but its size can keep a built-in model from exporting.
    """
    assert model.depth and model.width
    if model.name == "mlp":
        return model.width * shape.channels * shape.size[0] * shape.size[1] > LARGE_MODEL_WEIGHTS
    return 3 * model.depth * 9 * (8 * model.width) ** 2 > LARGE_MODEL_WEIGHTS


def _has_user_files(recipe: Recipe) -> bool:
    has_code = is_file_reference(recipe.model.name) or is_file_reference(recipe.optimizer.name)
    return has_code or bool(recipe.model.weights)


def _named_layers(recipe: Recipe) -> list[list[str]]:
    """Return the layers' names for each penalty that is given by layer."""
    return [list(penalty) for penalty in (recipe.regularize.l1, recipe.regularize.l2) if isinstance(penalty, dict)]


def _variants(recipes: list[ResolvedRecipe]) -> Iterator[ResolvedRecipe]:
    """Yield the first few distinct recipes, then as many as give each model each value of each setting."""
    distinct = {digest(_build_settings(recipe)): recipe for recipe in recipes}
    seen: set[tuple[str, str, str]] = set()
    for index, recipe in enumerate(distinct.values()):
        flat = flatten(_build_settings(recipe))
        settings = {(recipe.model.name, key, repr(value)) for key, value in flat.items()}
        if index < COMBINATIONS_TRIED or not settings <= seen:
            yield recipe
        seen |= settings


def _build_settings(recipe: Recipe) -> dict[str, object]:
    """Return the settings on which a dry run's outcome depends."""
    regularize = recipe.regularize
    optimizer = recipe.optimizer
    return {
        "model": recipe.model.model_dump(),
        "layers": _named_layers(recipe),
        "batch_of_one": recipe.train.batch_size == 1,
        "full_matrix": optimizer.full_matrix,
        "own_optimizer": is_file_reference(optimizer.name) and optimizer.name,
        "drops_paths": bool(regularize.drop_path),
        "disturbs_layers": bool(regularize.dropout or regularize.hidden_noise),
    }


def _pass_file(recipe: Recipe, shape: DataSpec) -> Path:
    """Return the path of the cache file that exists if the same dry run has passed before."""
    versions = [__version__, *map(version, LIBRARIES)]
    name = digest(_build_settings(recipe), shape.channels, shape.size, shape.classes, versions)
    return home("cache", "dry-runs") / name
