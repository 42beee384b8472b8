"""The settings by which a schedule names a sweep. They must give the same name in every later version."""

from typing import Any

from spotsweep.spec.config import Config
from spotsweep.spec.space import flatten

# The names of format 1 include these keys even at their defaults. Never add to them.
FORMAT_1_KEYS = {
    "data": "image_size fit val_fraction test_fraction split_seed group_by image_column label_column balance positive",
    "model": "name depth width activation pretrained freeze",
    "optimizer": "name lr momentum beta2 weight_decay full_matrix schedule warmup",
    "augment": "flip vflip shift rotate_deg shear_deg zoom brightness contrast saturation erase mixup cutmix",
    "regularize": "l1 l2 dropout input_dropout dropout_kind label_smoothing input_noise hidden_noise weight_noise "
    "label_noise",
    "train": "epochs batch_size patience precision",
    "search": "strategy pruner metric repeats compare storage",
}


def naming_settings(identity: dict[str, Any]) -> dict[str, Any]:
    """A sweep's identity without the newer keys that it leaves at their defaults."""
    always = {"seed", *(f"{section}.{key}" for section, keys in FORMAT_1_KEYS.items() for key in keys.split())}
    defaults = flatten(Config.model_validate({"data": {"source": "digits"}}).model_dump(mode="json"))
    newer_defaults = {key: value for key, value in defaults.items() if key not in always}
    settings = {key: value for key, value in identity.items() if (key, value) not in newer_defaults.items()}
    if not {"train.choice", "train.cuda_graph.choice"} & settings.keys():
        settings["train.cuda_graph"] = False  # It changes no weights, but format 1 made it part of the name.
    return settings
