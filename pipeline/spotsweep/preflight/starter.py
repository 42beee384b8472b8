"""A first sweep file that suits the data and the machine."""

import json
import platform
import shutil
import sys

from spotsweep.data.listing import Listing
from spotsweep.data.prepare import PRETRAINED_SIDE, SCRATCH_SIDE, typical_size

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
    """A good guess, without the seconds that importing torch takes."""
    return bool(shutil.which("nvidia-smi")) or (sys.platform == "darwin" and platform.machine() == "arm64")


def starter(listing: Listing, source: str, name: str, gpu: bool) -> str:
    side, count = max(typical_size(listing.items)), len(listing.items)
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
    return f"{HEADER}name: {json.dumps(name, ensure_ascii=False)}\n{body}"
