"""What a sweep needs from outside, and whether its models can do what it asks, settled before anything trains."""

from modulefinder import ModuleFinder
from pathlib import Path

from spotsweep.data.dataset import Summary
from spotsweep.errors import BadInput, SweepError, explain, suggest
from spotsweep.home import home
from spotsweep.spec.recipe import SHAPES, Recipe
from spotsweep.spec.references import is_file_reference, travelling_name
from spotsweep.spec.spec import Spec
from spotsweep.store import FolderStore, on_disk, read

MODELS_BUILT = 12


def user_code(spec: Spec, base: Path) -> dict[str, bytes]:
    """The user's files, and the modules beside them that they import, by their names under `files/`."""
    code = {}
    names = {getattr(recipe, key).name: key for recipe in spec.corners for key in ("model", "optimizer")}
    for reference, section in names.items():
        if not is_file_reference(reference):
            continue
        if not (path := (base / reference.rpartition(":")[0]).resolve()).is_file():
            nearby = [file.name for file in path.parent.glob("*.py")] or ["a path relative to the sweep file"]
            raise BadInput(f"{section}.name: {path} does not exist. {suggest(path.name, nearby)}")
        finder = ModuleFinder([str(path.parent)])
        try:
            finder.run_script(str(path))
        except SyntaxError as error:
            raise BadInput(f"{section}.name: {error.filename}, line {error.lineno}: {error.msg}.") from None
        folder = travelling_name(reference).partition("/")[0]
        for file in filter(None, (getattr(module, "__file__", None) for module in finder.modules.values())):
            code[f"{folder}/{Path(file).relative_to(path.parent).as_posix()}"] = Path(file).read_bytes()
    return code


def pretrained_weights(spec: Spec) -> dict[str, bytes]:
    """By their names under `files/`. Each is downloaded once."""
    cache, weights = FolderStore(home("cache", "weights")), {}
    for model in {recipe.model.name: recipe.model for recipe in spec.corners if recipe.model.is_pretrained}.values():
        if not (cache.root / (name := travelling_name(model.name))).exists():
            from spotsweep.training.outside import download_timm_weights

            cache.put(name, download_timm_weights(str(model.timm_name)))
        weights[name] = read(cache, name)
    return weights


def try_models(spec: Spec, data: Summary, files: dict[str, bytes]) -> str | None:
    """Refuse settings that a model cannot honour. If no model can even be built, return why."""
    if data.channels == 1 and any(recipe.augment.saturation for recipe in spec.corners):
        raise BadInput("augment.saturation: the images are grey. Remove it.")
    doubtful = {_what_matters(recipe): recipe for recipe in spec.corners if _is_doubtful(recipe)}
    if not doubtful:
        return None  # Spares importing torch.
    from spotsweep.training.trying import try_recipe

    errors, exported = [], set()
    with on_disk(files) as folder:
        for recipe in list(doubtful.values())[:MODELS_BUILT]:
            try:
                try_recipe(recipe, data.shape, folder, export=recipe.model.name not in exported)
                exported.add(recipe.model.name)
            except SweepError:
                raise
            except Exception as error:  # Such a trial will be recorded as failed, and the others may do well.
                errors.append(f"{recipe.model.name}: {explain(error)}")
    return errors[0] if errors and not exported and all(map(_is_doubtful, spec.corners)) else None


def _is_doubtful(recipe: Recipe) -> bool:
    names_layers = isinstance(recipe.regularize.l1, dict) or isinstance(recipe.regularize.l2, dict)
    optimizer = recipe.optimizer
    return recipe.model.name not in SHAPES or names_layers or optimizer.full_matrix or is_file_reference(optimizer.name)


def _what_matters(recipe: Recipe) -> str:
    regularize, optimizer = recipe.regularize, recipe.optimizer
    layers = [list(penalty) for penalty in (regularize.l1, regularize.l2) if isinstance(penalty, dict)]
    own_optimizer = is_file_reference(optimizer.name) and optimizer.name
    disturbs_layers = bool(regularize.dropout or regularize.hidden_noise)
    return repr((recipe.model, layers, optimizer.full_matrix, own_optimizer, disturbs_layers))
