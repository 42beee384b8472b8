"""A first sweep file that suits the data and the machine."""

import io
import json
import sys
from collections import Counter
from collections.abc import Sequence

import joblib
import numpy as np
from ruamel.yaml import YAML

from spotsweep.data.listing import Listing
from spotsweep.data.prepare import SCRATCH_SIDE, typical_size
from spotsweep.spec.backbones import SMALLEST_BACKBONE_SIDE, STARTER_BACKBONES
from spotsweep.spec.config import Data
from spotsweep.spec.load import with_overrides
from spotsweep.tasks.registry import TASKS

FEW_IMAGES = 10_000  # Small images are trained on from scratch if there are more.
SMALLEST_PHOTO = 24  # Below this side, a pretrained network has nothing to recognise.
SMALL_VALIDATION = 200  # With fewer validation images, trials are cross-validated.
MIN_GROUPS_FOR_FOLDS = 10  # Each fold needs a group, and so does the test split. A lone image counts as one.
BACKBONE_SECONDS = 130  # On a CPU, a backbone that would take longer is left out, unless it is one of the two quickest.
FLOAT32_COST = 3  # Test images run in float32, which takes this many times as long.

PRETRAINED = """\
model:
  name:
    choice:
{backbones}
search:
  probe_backbones: true           # Fit a linear probe on each backbone. The weaker ones are dropped on a subsample.
  fine_tune: auto                 # With a GPU or on AWS, then fine-tune the best one with the settings below.
  trials: 8
{folds}optimizer:
  lr: {{log: [3e-5, 2e-4]}}
  weight_decay: {{log: [0.01, 0.2]}}
augment:
  flip: {{choice: [false, true]}}   # The sweep finds out whether a mirror image has the same label.
  crop: {{uniform: [0.5, 0.95]}}
  brightness: 0.2
regularize:
  drop_path: {{choice: [0, 0.1]}}
{smoothing}train:
  epochs: 12
"""
FOLDS = "  folds: 5                        # The validation split alone is too small to tell the trials apart.\n"
SMOOTHING = "  label_smoothing: 0.1\n"
FROM_SCRATCH = """\
model:
  name: cnn
  width: {width}
optimizer:
  name: muon
  lr: {{log: [5e-3, 5e-2]}}
augment:
  flip: {{choice: [false, true]}}   # The sweep finds out whether a mirror image has the same label.
  shift: {{uniform: [0, 0.1]}}
regularize:
  dropout: {{uniform: [0, 0.3]}}
{smoothing}train:
  epochs: {epochs}
search:
  trials: 8
{folds}"""
HEADER = """\
# Written by `spotsweep init`. Any setting of a trial can be a value, or swept as
# {choice: [a, b]}, {uniform: [a, b]}, {log: [a, b]} or {int: [a, b]}.
"""


def starter(listing: Listing, data: Data, name: str, gpu: bool, overrides: Sequence[str] = ()) -> str:
    """Return a sweep file that spells out how the data was read, with the `key=value` overrides written in."""
    head = f"name: {_quoted(name)}\ndata:\n  source: {_quoted(data.source)}\n"
    detected = [f"data.{key}={_quoted(value)}" for key, value in listing.settings.items()]
    # What was detected comes last, since it already includes the overrides that it touches.
    return HEADER + _edited(head + training_sections(listing, data, gpu), [*overrides, *detected])


def training_sections(listing: Listing, data: Data, gpu: bool) -> str:
    """Return the sections of a sweep file that say what to train, as YAML."""
    count = len(listing.items)
    has_small_validation = _split_size(listing, "val", data.val_fraction) < SMALL_VALIDATION
    groups = {item.group or item.name for item in listing.items if item.split != "test"}
    folds = FOLDS if has_small_validation and len(groups) >= MIN_GROUPS_FOR_FOLDS else ""
    smoothing = "" if "regularize.label_smoothing" in TASKS[listing.task].refused else SMOOTHING
    if suits_pretrained(listing, data):
        backbones = _affordable_backbones(count, _split_size(listing, "test", data.test_fraction), gpu)
        return PRETRAINED.format(
            backbones="\n".join(f"      - {name}" for name in backbones), folds=folds, smoothing=smoothing
        )
    return FROM_SCRATCH.format(
        width=32 if gpu else 16, epochs=20 if gpu or count < FEW_IMAGES else 6, folds=folds, smoothing=smoothing
    )


def suits_pretrained(listing: Listing, data: Data) -> bool:
    if data.image_size and np.min(data.image_size) < SMALLEST_BACKBONE_SIDE:
        return False
    side = max(typical_size(listing.items))
    return side > SCRATCH_SIDE or (side >= SMALLEST_PHOTO and len(listing.items) < FEW_IMAGES)


def _split_size(listing: Listing, split: str, fraction: float) -> float:
    """Return about how many images a held-out split will have."""
    sizes = Counter(item.split for item in listing.items)
    return sizes[split] or fraction * (sizes[None] + sizes["train"])


def _affordable_backbones(images: int, test_images: float, gpu: bool) -> list[str]:
    passes = images + (FLOAT32_COST - 1) * test_images
    affordable = max(BACKBONE_SECONDS * joblib.cpu_count() / passes, sorted(STARTER_BACKBONES.values())[1])
    return [name for name, seconds in STARTER_BACKBONES.items() if gpu or seconds <= affordable]


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _edited(text: str, overrides: Sequence[str]) -> str:
    """Set keys in a sweep file's text, and keep its comments."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = sys.maxsize
    document = yaml.load(text)
    for section, value in with_overrides(document, overrides).items():
        if isinstance(value, dict) and isinstance(document.get(section), dict):
            _update(document[section], value)
        else:
            document[section] = value
    edited = io.StringIO()
    yaml.dump(document, edited)
    return edited.getvalue()


def _update(section: dict[str, object], values: dict[str, object]) -> None:
    for key in section.keys() - values.keys():
        del section[key]
    section.update(values)
