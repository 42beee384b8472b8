"""A first sweep file that suits the data and the machine."""

import io
import json
import platform
import shutil
import sys
from collections.abc import Sequence

from ruamel.yaml import YAML

from spotsweep.data.listing import Listing
from spotsweep.data.prepare import PRETRAINED_SIDE, SCRATCH_SIDE, typical_size
from spotsweep.spec.load import with_overrides

FEW_IMAGES = 10_000
SMALLEST_PHOTO = 32  # Below this side, a pretrained network has nothing to recognise.

FROZEN = """\
data:
  source: {source}
  image_size: {side}
model:
  name: timm/resnet18.a1_in1k
  freeze: backbone                # Only the classifier trains, which is quick on a CPU. On a GPU, try none.
optimizer:
  lr: {{log: [1e-4, 3e-3]}}
augment:
  flip: true                      # Turn it off if a mirror image is another class.
regularize:
  dropout: {{choice: [0, 0.2, 0.4]}}
  label_smoothing: {{choice: [0, 0.1]}}
train:
  epochs: 30
  patience: 10
search:
  trials: 12
"""
FINE_TUNED = """\
data:
  source: {source}
  image_size: {side}
model:
  name: timm/resnet50.a1_in1k
optimizer:
  lr: {{log: [1e-4, 1e-3]}}
augment:
  flip: true                      # Turn it off if a mirror image is another class.
  shift: 0.1
  zoom: {{uniform: [0, 0.3]}}
  brightness: 0.2
regularize:
  label_smoothing: 0.1
train:
  epochs: 12
search:
  trials: 8
"""
FROM_SCRATCH = """\
data:
  source: {source}
model:
  name: cnn
  width: {width}
optimizer:
  name: muon
  lr: {{log: [5e-3, 5e-2]}}
augment:
  flip: {{choice: [false, true]}}   # The sweep finds out whether a mirror image is the same class.
  shift: {{uniform: [0, 0.1]}}
regularize:
  dropout: {{uniform: [0, 0.3]}}
  label_smoothing: 0.1
train:
  epochs: {epochs}
search:
  trials: 8
"""
HEADER = """\
# Written by `spotsweep init`. Any setting of a trial can be a value, or swept as
# {choice: [a, b]}, {uniform: [a, b]}, {log: [a, b]} or {int: [a, b]}.
"""


def has_gpu() -> bool:
    """Guesses whether there is a GPU, without the seconds that importing torch takes."""
    return bool(shutil.which("nvidia-smi")) or (sys.platform == "darwin" and platform.machine() == "arm64")


def starter(listing: Listing, source: str, name: str, gpu: bool, overrides: Sequence[str] = ()) -> str:
    """Returns a sweep file that spells out how the data was read, with the `key=value` overrides written in."""
    side = max(typical_size(listing.items))
    count = len(listing.items)
    if side > SCRATCH_SIDE or (side >= SMALLEST_PHOTO and count < FEW_IMAGES):
        template = FINE_TUNED if gpu else FROZEN
    else:
        template = FROM_SCRATCH
    body = template.format(
        source=json.dumps(source, ensure_ascii=False),
        side=PRETRAINED_SIDE if side > SCRATCH_SIDE else 128,
        width=32 if gpu else 16,
        epochs=20 if gpu or count < FEW_IMAGES else 6,
    )
    text = f"name: {json.dumps(name, ensure_ascii=False)}\n{body}"
    detected = [f"data.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in listing.settings.items()]
    # What was detected comes last, since it already includes the overrides that it touches.
    return HEADER + _edited(text, [*overrides, *detected])


def _edited(text: str, overrides: Sequence[str]) -> str:
    """Sets keys in a sweep file's text, and keeps its comments."""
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
