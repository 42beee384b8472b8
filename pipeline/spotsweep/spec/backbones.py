"""What is known of timm's pretrained backbones, by their names alone."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """How the backbones whose names match a pattern are fine-tuned by default."""

    pattern: str
    lr_factor: float  # Of the optimizer's learning rate for training from scratch.
    layer_decay: float = 1.0


BATCH_NORM_CONVNETS = (
    "resnet|resnext|resnest|res2net|regnet|efficientnet|mobilenet|mnasnet|lcnet|tinynet|mixnet|ghostnet|rexnet|fbnet"
    "|densenet|inception|xception|hrnet|darknet|repvgg|dla|dpn"
)
# The first that matches applies. Too high a learning rate destroys a backbone, so unknown ones get a low one.
FAMILIES = (
    Family(r"^resnet\d+(\.a\d\w*)?$", lr_factor=1 / 2),  # Trained with LAMB, these have large weights.
    Family(BATCH_NORM_CONVNETS, lr_factor=1 / 4),
    Family(r"^(vit_|deit|beit|eva|flexivit|naflexvit|aimv2)", lr_factor=1 / 20, layer_decay=0.75),
    Family("", lr_factor=1 / 20),
)

# The backbones that `init` tries, all under the Apache 2.0 licence. Each has the CPU seconds that it takes for an
# image at 224 pixels, on one core in bfloat16.
STARTER_BACKBONES = {
    "timm/vit_small_patch14_dinov2.lvd142m": 0.055,
    "timm/convnext_tiny.fb_in22k_ft_in1k": 0.03,
    "timm/vit_base_patch14_dinov2.lvd142m": 0.165,
}
SMALLEST_BACKBONE_SIDE = 32  # In pixels.


def family_of(timm_name: str) -> Family:
    return next(family for family in FAMILIES if re.search(family.pattern, timm_name))
