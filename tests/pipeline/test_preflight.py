import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

from spotsweep.errors import BadInput
from spotsweep.preflight import checks as preflight
from spotsweep.preflight.build_and_export import dry_run_recipe
from spotsweep.preflight.checks import dry_run_models, user_code
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import BUILT_IN_MODELS
from spotsweep.spec.references import bundle_path, relocated
from spotsweep.spec.spec import Spec
from spotsweep.store import on_disk
from spotsweep.training import export
from spotsweep.training.model_loading import user_function
from spotsweep.training.models import ACTIVATIONS
from spotsweep.training.network import Network
from support import prepared, resolved, tiny

SHAPE = DataSpec(3, (10, 7), 2, [0.5] * 3, [0.2] * 3)
MODEL = """
import os, sys, time
from torch import nn

class Branching(nn.Flatten):
    def forward(self, images):
        return super().forward(images if len(images) == 2 else -images)

def build(channels, size, classes, mood="calm"):
    {"exit": sys.exit, "kill": os._exit, "hang": lambda _: time.sleep(99)}.get(mood, id)(0)
    return nn.Sequential(Branching() if mood == "branch" else nn.Flatten(), nn.Linear(64, classes))
"""
# The first file is the model's. Each layout must give it the value 7.
LAYOUTS = {
    "a folder with no __init__.py": {"net.py": "from parts.deep import a\nvalue = a.b", "parts/deep/a.py": "b = 7"},
    "a package": {
        "net.py": "from parts import value",
        "parts/__init__.py": "from .inner.a import value",
        "parts/inner/a.py": "from .. import b\nvalue = b.value",
        "parts/b.py": "value = 7",
    },
    "names from the project's root": {
        "src/nets/net.py": "from nets.a import value",
        "src/nets/a.py": "import settings\nvalue = settings.value",
        "settings.py": "value = 7",
    },
    "a file named like its folder": {"net/net.py": "from net.a import value", "net/a.py": "value = 7"},
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return Spec(tiny(model={"name": f"{next(iter(files))}:build"}))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_travels_with_all_that_it_imports(tmp_path, layout):
    spec = write(tmp_path, LAYOUTS[layout] | {"unused.py": "", "parts/unused.py": ""})
    code = user_code(spec, tmp_path)
    assert not [name for name in code if "unused" in name]
    with on_disk({f"files/{name}": contents for name, contents in code.items()}) as folder:
        entry = folder / "files" / bundle_path(spec.config.model.name)
        script = f"import runpy; print(runpy.run_path({entry.name!r})['value'])"
        assert subprocess.check_output([sys.executable, "-c", script], cwd=entry.parent) == b"7\n"
        assert sorted(user_code(Spec(relocated(spec.tree)), folder).values()) == sorted(code.values())


def test_a_model_may_import_its_neighbours_relatively(tmp_path):
    spec = write(tmp_path, {"nets/net.py": "from .parts.a import build", "nets/parts/a.py": "def build(): return 7"})
    with on_disk(user_code(spec, tmp_path)) as folder:
        assert user_function(spec.config.model.name, folder)() == 7


def test_the_project_hides_no_installed_library(tmp_path):
    files = {"nets/net.py": "import json, timm.layers", "json.py": "", "timm.py": "", "nets/timm/weights.bin": ""}
    assert [Path(name).name for name in user_code(write(tmp_path, files), tmp_path)] == ["net.py"]


@pytest.mark.parametrize(
    ("line", "message"), [("from ..a import b", "line 1: a relative import"), ("import a", r"a\.py, line 1: invalid")]
)
def test_code_that_could_not_be_imported_is_refused(tmp_path, line, message):
    with pytest.raises(BadInput, match=message):
        user_code(write(tmp_path, {"nets/net.py": line, "a.py": "b ="}), tmp_path)


def tried(folder, moods, **options):
    (folder / "net.py").write_text(MODEL)
    spec = Spec(tiny(model={"name": "net.py:build", "args": {"mood": {"choice": moods}}}))
    return dry_run_models(spec, prepared("digits").summary, user_code(spec, folder), **options)


def test_one_variant_that_cannot_be_exported_is_refused_however_late_it_comes(tmp_path):
    with pytest.raises(BadInput, match=r"net\.py:build with mood=branch cannot be exported to ONNX at 8x8"):
        tried(tmp_path, ["kill", *map(str, range(preflight.COMBINATIONS_TRIED)), "branch"])


def test_a_model_that_exits_or_hangs_is_only_reported(tmp_path):
    assert tried(tmp_path, ["hang", "exit"], seconds=0.5).endswith("still being built or exported after 0.5 s.")


@pytest.fixture
def dry_runs(monkeypatch, tmp_path):
    """The models that were tried. They all pass."""
    models = []
    monkeypatch.setenv("SPOTSWEEP_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(preflight, "dry_run", lambda recipes, *_: [models.append(each.model) for each in recipes])
    return models


def test_a_timm_model_is_tried_once_for_each_size_and_library_version(dry_runs, monkeypatch):
    spec = Spec(tiny(model={"name": "timm/vgg11", "pretrained": False}))
    for size in (32, 32, 64):
        dry_run_models(spec, prepared("digits").summary.model_copy(update={"size": (size, size)}), {})
    assert len(dry_runs) == 2
    monkeypatch.setattr(preflight, "version", lambda _: "99")
    dry_run_models(spec, prepared("digits").summary.model_copy(update={"size": (64, 64)}), {})
    assert len(dry_runs) == 3


def test_a_built_in_model_is_tried_only_if_it_may_be_too_large(dry_runs):
    spec = Spec(tiny(model={"name": {"choice": list(BUILT_IN_MODELS)}, "width": {"choice": [64, 8192]}}))
    dry_run_models(spec, prepared("digits").summary.model_copy(update={"size": (256, 256)}), {})
    assert sorted((model.name, model.width) for model in dry_runs) == [(name, 8192) for name in sorted(BUILT_IN_MODELS)]


@pytest.mark.parametrize("model", [{"name": "cnn", "width": 4}, {"name": "timm/test_resnet", "pretrained": False}])
def test_any_kind_of_model_that_does_not_export_is_refused(model, monkeypatch):
    monkeypatch.setattr(export, "MAX_BYTES", 1000)
    with pytest.raises(BadInput, match=r"cannot be exported .* its weights take .* Choose another model"):
        dry_run_recipe(resolved(model=model), SHAPE, Path(), export=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_exports(activation):
    recipe = resolved(model={"name": "cnn", "width": 2, "activation": activation})
    assert export.to_onnx(Network(recipe, SHAPE, Path()))


@pytest.mark.parametrize(
    "layers",
    [
        [nn.AdaptiveAvgPool2d((3, 4))],
        [nn.AdaptiveAvgPool2d(11)],
        [nn.AdaptiveMaxPool2d((None, 3))],
        [nn.AdaptiveMaxPool2d(1)],
        [nn.Flatten(2), nn.AdaptiveAvgPool1d(9)],
        [nn.Flatten(2), nn.TransformerEncoderLayer(70, 2, 8, batch_first=True)],
    ],
    ids=lambda layers: str(layers[-1]).partition("\n")[0],
)
def test_common_layers_export_and_give_torchs_values(layers):
    network = Network(resolved(model={"name": "mlp"}), SHAPE, Path())
    network.model = nn.Sequential(*layers, nn.Flatten())
    assert export.to_onnx(network)  # It compares the two.


@pytest.mark.parametrize(
    ("name", "side", "batch_size", "advice"),
    [
        ("convnext_atto", 28, 8, r"^data\.image_size: .* It runs with data\.image_size: 32"),
        ("test_resnet", 32, 1, r"^train\.batch_size: .* Use 2 or more"),
    ],
)
def test_what_would_fail_in_training_is_refused_by_its_key(name, side, batch_size, advice):
    recipe = resolved(model={"name": f"timm/{name}", "pretrained": False}, train={"batch_size": batch_size})
    with pytest.raises(BadInput, match=advice):
        dry_run_recipe(recipe, DataSpec(3, (side, side), 2, [0.5] * 3, [0.2] * 3), Path(), export=False)
