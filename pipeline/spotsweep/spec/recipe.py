"""The settings that can be swept: everything that decides how one network is trained."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from spotsweep.errors import suggest
from spotsweep.spec.references import is_file_reference
from spotsweep.spec.section import Count, Fraction, NonNegative, Positive, Section, refuse, setting

Balance = Literal["none", "oversample", "weights"]

# The defaults of each built-in model. `training/models.py` builds them.
BUILT_IN_MODELS: dict[str, dict[str, Any]] = {
    "mlp": {"depth": 2, "width": 256, "activation": "relu"},
    "cnn": {"depth": 2, "width": 32, "activation": "relu"},
    "resnet9": {"depth": 1, "width": 64, "activation": "relu"},
}
# The settings that each built-in optimizer takes, with their defaults. `training/optimizers.py` builds them.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.2, "weight_decay": 0.0},
    "momentum": {"lr": 0.03, "weight_decay": 0.0, "momentum": 0.9},
    "nesterov": {"lr": 0.03, "weight_decay": 0.0, "momentum": 0.9},
    "adagrad": {"lr": 0.02, "weight_decay": 0.0, "full_matrix": False},
    "rmsprop": {"lr": 1e-3, "weight_decay": 0.0, "beta2": 0.99, "full_matrix": False},
    "adam": {"lr": 2e-3, "weight_decay": 0.0, "momentum": 0.9, "beta2": 0.999},
    "adamw": {"lr": 2e-3, "weight_decay": 0.01, "momentum": 0.9, "beta2": 0.999},
    "muon": {"lr": 0.02, "weight_decay": 0.0, "momentum": 0.95},
}


class Model(Section):
    name: str = setting(
        "cnn",
        "The architecture: `mlp`, `cnn`, `resnet9`, `timm/<name>`, or your own function as `my_net.py:build`. A file "
        "that says nothing about training gets pretrained backbones for photos.",
    )
    depth: Annotated[int, Field(ge=1, le=32)] | None = setting(
        None,
        "The number of hidden layers in `mlp` (2), of stages in `cnn` (2), or of residual blocks in each stage of "
        "`resnet9` (1).",
    )
    width: Annotated[int, Field(ge=1, le=8192)] | None = setting(
        None,
        "The number of units or channels in the first layer. By default 256 for `mlp`, 32 for `cnn` and 64 for "
        "`resnet9`.",
    )
    activation: Literal["relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid"] | None = setting(
        None, "The activation function of a built-in model. By default `relu`."
    )
    pretrained: bool | None = setting(
        None, "Whether a timm model starts from its pretrained weights, as it does by default."
    )
    weights: str | None = setting(
        None,
        "The folder of an earlier sweep, whose winner's weights training starts from. This sweep keeps its splits, and "
        "by default the winner's architecture and image size.",
        min_length=1,
    )
    freeze: Literal["none", "backbone"] = setting(
        "none", "`backbone` freezes a pretrained model, and trains only its classifier."
    )
    probe: bool | None = setting(
        None,
        "Fit a pretrained model's classifier as a linear probe, on the backbone's features. Fine-tuning starts from "
        "that by default. With `freeze: backbone`, `true` makes the probe all the training.",
    )
    args: dict[str, Any] = setting({}, "Keyword arguments for your own model's function, or for `timm.create_model`.")

    @property
    def timm_name(self) -> str | None:
        return self.name.removeprefix("timm/") if self.name.startswith("timm/") else None

    @property
    def is_pretrained(self) -> bool:
        return self.timm_name is not None and self.pretrained is not False

    @property
    def is_probe_only(self) -> bool:
        return bool(self.probe) and self.freeze == "backbone"

    @property
    def awaits_architecture(self) -> bool:
        """Whether the name is yet to be taken from the winner that `weights` names."""
        return bool(self.weights) and "name" not in self.model_fields_set

    @property
    def architecture(self) -> dict[str, Any]:
        """The settings that decide the network's layers."""
        layers = self.model_dump(exclude={"pretrained", "weights", "freeze", "probe"}, exclude_defaults=True)
        return layers | {"name": self.name}

    @model_validator(mode="after")
    def _can_honour_its_settings(self) -> Self:
        if self.awaits_architecture:
            return self
        built_in = self.name in BUILT_IN_MODELS
        if not (built_in or self.timm_name or is_file_reference(self.name)):
            advice = suggest(self.name, [*BUILT_IN_MODELS, "timm/<name>", "my_net.py:build"])
            refuse("name", f"no model {self.name!r}. {advice}")
        for key in ("depth", "width", "activation"):
            if getattr(self, key) is not None and not built_in:
                refuse(key, f"{self.name} has no such setting. Remove it, or pass one through model.args.")
        if self.args and built_in:
            refuse("args", f"{self.name} takes none. Use model.depth, model.width and model.activation.")
        if self.pretrained is not None and not self.timm_name:
            refuse("pretrained", f"{self.name} has no pretrained weights. Use a timm/ model, or model.weights.")
        if self.freeze != "none" and not self.is_pretrained:
            refuse("freeze", "only a pretrained timm/ model has a backbone to freeze. Remove it.")
        if self.probe and not self.is_pretrained:
            refuse("probe", "only a pretrained timm/ model has features to probe. Remove it.")
        return self


class Optimizer(Section):
    name: str = setting(
        "adamw",
        "The optimizer: `sgd`, `momentum`, `nesterov`, `adagrad`, `rmsprop`, `adam`, `adamw`, `muon`, or your own "
        "function as `my_opt.py:build`.",
    )
    lr: Positive | None = setting(
        None,
        "The peak learning rate. Its default suits the optimizer, and a pretrained model's family. Without layer "
        "decay, a pretrained model's classifier gets 10 times this rate.",
    )
    momentum: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None,
        "The momentum of `momentum` and `nesterov` (0.9) and of `muon` (0.95), or the first beta of `adam` and "
        "`adamw` (0.9).",
    )
    beta2: Fraction | None = setting(
        None, "The decay rate of the squared gradients' average, in `adam` and `adamw` (0.999) and in `rmsprop` (0.99)."
    )
    weight_decay: NonNegative | None = setting(
        None,
        "Weight decay, which spares biases and normalisation layers. It is decoupled in `adamw` (0.01) and `muon` "
        "(0), and added to the gradient in the others (0).",
    )
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = setting(
        None,
        "Layer-wise learning rate decay for a timm model: each layer's rate is this factor times that of the layer "
        "after it. By default 0.75 for a pretrained vision transformer, and otherwise 1, which turns it off.",
    )
    clip_norm: Positive | None = setting(None, "Scale the gradients down whenever their total L2 norm exceeds this.")
    full_matrix: bool = setting(
        False, "Use the full-matrix form of `adagrad` or `rmsprop`. The model may train at most 2,000 parameters."
    )
    schedule: Literal["constant", "linear", "cosine", "step"] = setting(
        "linear",
        "How the learning rate decays after the warm-up. `step` divides it by 10 after half and after three quarters "
        "of the epochs.",
    )
    warmup: Fraction = setting(
        0.05, "The share of all training steps over which the learning rate rises linearly to its peak."
    )
    args: dict[str, Any] = setting({}, "Keyword arguments for your own optimizer's function.")

    @model_validator(mode="after")
    def _can_honour_its_settings(self) -> Self:
        is_user_code = is_file_reference(self.name)
        if not is_user_code and self.name not in OPTIMIZERS:
            advice = suggest(self.name, [*OPTIMIZERS, "my_opt.py:build"])
            refuse("name", f"no optimizer {self.name!r}. {advice}")
        applicable = ["args"] if is_user_code else OPTIMIZERS[self.name]
        for key in sorted({"args"}.union(*OPTIMIZERS.values()) - {"lr"}):
            if key not in applicable and getattr(self, key) != Optimizer.model_fields[key].default:
                refuse(key, f"{self.name} has no such setting. Remove it, or give each optimizer its own block.")
        return self


class Augment(Section):
    flip: bool = setting(False, "Flip half of the training images left to right.")
    vflip: bool = setting(False, "Flip half of the training images top to bottom.")
    crop: bool | Annotated[float, Field(gt=0, le=1)] = setting(
        False,
        "A random resized crop: the smallest share of an image's area that a crop may have. `true` is timm's 0.08.",
    )
    shift: Fraction = setting(
        0.0, "The largest random translation, as a fraction of the image's side. It is rounded to whole pixels."
    )
    rotate_deg: NonNegative = setting(0.0, "The largest random rotation in degrees, in either direction.", le=180)
    shear_deg: NonNegative = setting(0.0, "The largest random horizontal shear in degrees, in either direction.", lt=90)
    zoom: Fraction = setting(0.0, "The largest random change of scale: 0.2 scales each image by 0.8 to 1.2.")
    brightness: NonNegative = setting(
        0.0, "The largest random change of brightness: 0.2 multiplies it by 0.8 to 1.2.", le=1
    )
    contrast: NonNegative = setting(0.0, "The largest random change of contrast, given like `brightness`.", le=1)
    saturation: NonNegative = setting(
        0.0, "The largest random change of saturation, given like `brightness`. It needs colour images.", le=1
    )
    erase: NonNegative = setting(
        0.0, "Random erasing: the probability of blacking out a box that covers 2% to 33% of an image.", le=1
    )
    mixup: NonNegative = setting(0.0, "The alpha of mixup's Beta distribution. 0 turns mixup off.")
    cutmix: NonNegative = setting(
        0.0, "The alpha of CutMix's Beta distribution. If mixup is on too, each image gets one of the two."
    )


class Regularize(Section):
    l1: NonNegative | dict[str, NonNegative] = setting(
        0.0,
        "L1 penalty: this factor times the sum of the absolute weights is added to the loss. It can also be given by "
        "layer, as `{head: 1e-4}`.",
    )
    l2: NonNegative | dict[str, NonNegative] = setting(
        0.0,
        "L2 penalty: this factor times the sum of the squared weights is added to the loss. It can be given by layer "
        "too.",
    )
    dropout: Fraction = setting(
        0.0, "The dropout probability before each dense layer, other than one that takes the pixels."
    )
    input_dropout: Fraction = setting(0.0, "The dropout probability of each input pixel.")
    dropout_kind: Literal["bernoulli", "gaussian"] = setting(
        "bernoulli",
        "The kind of dropout. `gaussian` multiplies by noise with a mean of 1 and the same variance as ordinary "
        "dropout.",
    )
    drop_path: Fraction = setting(
        0.0, "Stochastic depth for a timm model: the probability of skipping its last block. Earlier blocks get less."
    )
    label_smoothing: Fraction = setting(
        0.0, "Label smoothing: the share of each target's probability that is spread evenly over all classes."
    )
    input_noise: NonNegative = setting(
        0.0, "The standard deviation of Gaussian noise that is added to the normalised pixels in training."
    )
    hidden_noise: NonNegative = setting(
        0.0, "The standard deviation of Gaussian noise that is added to the activations where `dropout` acts."
    )
    weight_noise: NonNegative = setting(
        0.0, "The standard deviation of Gaussian noise that is added to the weights for each training step."
    )
    label_noise: Fraction = setting(
        0.0, "The probability that a training image's label is replaced by a random one, drawn anew in each epoch."
    )


class Train(Section):
    epochs: Count = setting(20, "The number of epochs, unless early stopping ends a trial sooner.")
    batch_size: Count | Literal["full"] | None = setting(
        None,
        "The number of images in a batch. By default 128, or 32 for a pretrained model or fewer than 5,000 training "
        "images. `full` takes one step for each epoch.",
    )
    patience: Annotated[int, Field(ge=0)] | None = setting(
        5,
        "Early stopping: a trial ends when neither its validation score nor its validation loss has improved for more "
        "epochs than this, after the warm-up. `null` turns it off.",
    )
    loss: Literal["squared", "huber"] | None = setting(
        None,
        "The loss of a regression. By default `squared`. `huber` is linear for errors of more than one standard "
        "deviation of the target, so outliers count for less.",
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = setting(
        "auto", "The device that trains. `auto` prefers CUDA, then Apple's MPS, then the CPU."
    )
    cuda_graph: bool = setting(
        True, "On a GPU, replay each training step as a CUDA graph. `false` launches each kernel from Python."
    )
    compile: bool = setting(
        False, "Compile the model with `torch.compile`. It takes 10 to 30 s for each architecture, and a C++ compiler."
    )
    precision: Literal["mixed", "float32"] = setting(
        "mixed", "`mixed` trains in 16-bit floats on CUDA, and on a CPU that has bfloat16 instructions."
    )


class Recipe(Section):
    """One point of the search space."""

    model: Model = Model()
    optimizer: Optimizer = Optimizer()
    augment: Augment = Augment()
    regularize: Regularize = Regularize()
    train: Train = Train()
    balance: Balance = "none"

    def with_model(self, **changes: Any) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})
