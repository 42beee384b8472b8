"""The settings that can be swept: everything that decides how one network is trained."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from spotsweep.errors import suggest
from spotsweep.spec.references import is_file_reference
from spotsweep.spec.section import Count, Fraction, NonNegative, Positive, Section, refuse, setting

Balance = Literal["none", "oversample", "weights"]

# Each built-in model's default depth and width.
SHAPES = {"mlp": (2, 256), "cnn": (2, 32), "resnet9": (1, 64)}
LEARNING_RATES = {
    "sgd": 0.2,
    "momentum": 0.03,
    "nesterov": 0.03,
    "adagrad": 0.02,
    "rmsprop": 1e-3,
    "adam": 2e-3,
    "adamw": 2e-3,
    "muon": 0.02,
}


class Model(Section):
    name: str = setting("cnn", "`mlp`, `cnn`, `resnet9`, `timm/<name>`, or your own as `my_net.py:build`.")
    depth: Annotated[int, Field(ge=1, le=32)] | None = setting(
        None, "Hidden layers of `mlp` (2), stages of `cnn` (2), or residual blocks in each stage of `resnet9` (1)."
    )
    width: Annotated[int, Field(ge=1, le=8192)] | None = setting(
        None, "Units or channels of the first layer: 256 for `mlp`, 32 for `cnn`, 64 for `resnet9`."
    )
    activation: Literal["relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid"] | None = setting(
        None, "Of a built-in model; `relu` unless set."
    )
    pretrained: bool | None = setting(None, "`false` starts a timm model from random weights.")
    freeze: Literal["none", "backbone"] = setting("none", "`backbone` trains only a pretrained model's classifier.")
    args: dict[str, Any] = setting({}, "Keyword arguments for your own `build`, or for `timm.create_model`.")

    @property
    def timm_name(self) -> str | None:
        return self.name.removeprefix("timm/") if self.name.startswith("timm/") else None

    @property
    def is_pretrained(self) -> bool:
        return self.timm_name is not None and self.pretrained is not False

    @model_validator(mode="after")
    def _can_honour_its_settings(self) -> Self:
        built_in = self.name in SHAPES
        if not (built_in or self.timm_name or is_file_reference(self.name)):
            refuse("name", f"no model {self.name!r}. {suggest(self.name, [*SHAPES, 'timm/<name>', 'my_net.py:build'])}")
        for key in ("depth", "width", "activation"):
            if getattr(self, key) is not None and not built_in:
                refuse(key, f"{self.name} has no such setting. Remove it, or pass one through model.args.")
        if self.args and built_in:
            refuse("args", f"{self.name} takes none. Use model.depth, model.width and model.activation.")
        if self.pretrained is not None and not self.timm_name:
            refuse("pretrained", f"{self.name} has no pretrained weights. Remove it, or use a timm/ model.")
        if self.freeze != "none" and not self.is_pretrained:
            refuse("freeze", "only a pretrained timm/ model has a backbone to freeze. Remove it.")
        return self


class Optimizer(Section):
    name: str = setting("adamw", f"`{'`, `'.join(LEARNING_RATES)}`, or your own as `my_opt.py:build`.")
    lr: Positive | None = setting(
        None, "The peak rate; each optimizer has its own default. A pretrained model's classifier gets 10 times it."
    )
    momentum: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None, "Of `momentum` and `nesterov` (0.9) and `muon` (0.95); the first beta of `adam` and `adamw` (0.9)."
    )
    beta2: Fraction | None = setting(None, "Decay of squared gradients: `adam`, `adamw` (0.999), `rmsprop` (0.99).")
    weight_decay: NonNegative | None = setting(
        None, "Decoupled in `adamw` (0.01) and `muon` (0); added to the gradient in the others (0). Weights only."
    )
    full_matrix: bool = setting(False, "Full-matrix `adagrad` or `rmsprop`, for at most 2,000 trained parameters.")
    schedule: Literal["constant", "linear", "cosine", "step"] = setting(
        "linear", "How the rate falls to zero. `step` divides it by 10 at half and at three quarters of the epochs."
    )
    warmup: Fraction = setting(0.05, "The share of all steps over which the rate rises to its peak.")
    args: dict[str, Any] = setting({}, "Keyword arguments for your own `build`.")

    @model_validator(mode="after")
    def _can_honour_its_settings(self) -> Self:
        own = is_file_reference(self.name)
        if not own and self.name not in LEARNING_RATES:
            refuse("name", f"no optimizer {self.name!r}. {suggest(self.name, [*LEARNING_RATES, 'my_opt.py:build'])}")
        applies = {
            "momentum": self.name in {"momentum", "nesterov", "adam", "adamw", "muon"},
            "beta2": self.name in {"rmsprop", "adam", "adamw"},
            "full_matrix": self.name in {"adagrad", "rmsprop"},
            "weight_decay": not own,
            "args": own,
        }
        for key, applicable in applies.items():
            if not applicable and getattr(self, key) != Optimizer.model_fields[key].default:
                refuse(key, f"{self.name} has no such setting. Remove it, or give each optimizer its own block.")
        return self


class Augment(Section):
    flip: bool = setting(False, "Mirror left to right, half of the time.")
    vflip: bool = setting(False, "Mirror top to bottom, half of the time.")
    shift: Fraction = setting(0.0, "The largest shift, as a fraction of the side. Rounded to whole pixels.")
    rotate_deg: NonNegative = setting(0.0, "The largest rotation, either way.", le=180)
    shear_deg: NonNegative = setting(0.0, "The largest horizontal shear, either way.", lt=90)
    zoom: Fraction = setting(0.0, "The largest change of scale: 0.2 gives 0.8 to 1.2.")
    brightness: NonNegative = setting(0.0, "The largest change of brightness: 0.2 gives 0.8 to 1.2.", le=1)
    contrast: NonNegative = setting(0.0, "The largest change of contrast.", le=1)
    saturation: NonNegative = setting(0.0, "The largest change of saturation. Colour images only.", le=1)
    erase: NonNegative = setting(0.0, "The probability of blacking out a box of 2% to 33% of the image.", le=1)
    mixup: NonNegative = setting(0.0, "The alpha of mixup.")
    cutmix: NonNegative = setting(0.0, "The alpha of CutMix. With mixup on too, each image gets one of the two.")


class Regularize(Section):
    l1: NonNegative | dict[str, NonNegative] = setting(
        0.0, "Times the sum of the weights' absolute values. A factor, or one for each named layer: `{head: 1e-4}`."
    )
    l2: NonNegative | dict[str, NonNegative] = setting(0.0, "Times the sum of the weights' squares; as `l1`.")
    dropout: Fraction = setting(0.0, "The probability of dropping an input of a dense layer, other than a pixel.")
    input_dropout: Fraction = setting(0.0, "The probability of dropping a pixel.")
    dropout_kind: Literal["bernoulli", "gaussian"] = setting(
        "bernoulli", "`gaussian` multiplies by noise of mean 1 and the matching variance."
    )
    label_smoothing: Fraction = setting(0.0, "The share of the target that is spread over all classes.")
    input_noise: NonNegative = setting(0.0, "The standard deviation of noise added to normalised pixels.")
    hidden_noise: NonNegative = setting(0.0, "The standard deviation of noise added where `dropout` acts.")
    weight_noise: NonNegative = setting(0.0, "The standard deviation of noise on the weights during a step.")
    label_noise: Fraction = setting(0.0, "The probability of training on a random label.")


class Train(Section):
    epochs: Count = setting(20, "The most passes over the training split.")
    batch_size: Count | Literal["full"] | None = setting(
        None, "Unless set, 128; 32 for a pretrained model or under 5,000 images. `full` accumulates the whole split."
    )
    patience: Annotated[int, Field(ge=0)] | None = setting(
        5,
        "Stop when neither the validation score nor its loss has improved for more epochs than this, after the "
        "warm-up. `null` turns early stopping off.",
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = setting("auto", "`auto` takes CUDA, then MPS, then the CPU.")
    cuda_graph: bool = setting(
        True, "On a GPU, replay each training step as a CUDA graph. `false` launches each kernel from Python."
    )
    compile: bool = setting(
        False, "Compile the model with `torch.compile`. It takes 10 to 30 s for each architecture, and a C++ compiler."
    )
    precision: Literal["mixed", "float32"] = setting(
        "mixed", "`mixed` trains in 16 bits on CUDA, and on a CPU that has bfloat16 instructions."
    )


class Recipe(Section):
    """One point of the search space."""

    model: Model = Model()
    optimizer: Optimizer = Optimizer()
    augment: Augment = Augment()
    regularize: Regularize = Regularize()
    train: Train = Train()
    balance: Balance = "none"

    @property
    def lr(self) -> float:
        default = LEARNING_RATES.get(self.optimizer.name, 1e-3)
        return self.optimizer.lr or (default / 4 if self.model.is_pretrained else default)
