"""Any model, with the normalisation and the noise that surround it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spotsweep.errors import BadInput
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Model
from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.training.initial_weights import load_with_initial_weights
from spotsweep.training.kernels import keep_stem_in_float32
from spotsweep.training.model_loading import TIMM_CHANNELS, load_model

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.MultiheadAttention, nn.RNNBase)


class Network(nn.Module):
    """Takes (image, channel, height, width) values from 0 to 1, and gives one logit for each class."""

    scale: Tensor
    offset: Tensor

    def __init__(self, recipe: ResolvedRecipe, shape: DataSpec, files: Path, seed: int = 0) -> None:
        super().__init__()
        self.recipe = recipe
        self.shape = shape
        self.frozen = recipe.model.freeze == "backbone"
        load = load_with_initial_weights if recipe.model.weights else load_model
        loaded = load(_with_drop_path(recipe), shape, files, seed)
        self.model = loaded.module
        self.layout = loaded.layout
        self.suits_cpu_bfloat16 = loaded.suits_cpu_bfloat16
        mean, std = self._mean_and_std()
        self.register_buffer("scale", 1 / torch.tensor(std).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("offset", -torch.tensor(mean).view(1, -1, 1, 1) * self.scale, persistent=False)
        if recipe.model.is_pretrained:
            keep_stem_in_float32(self.model)
        if self.frozen:
            self.model.requires_grad_(False)
            self.classifier().requires_grad_(True)
        if recipe.regularize.dropout or recipe.regularize.hidden_noise:
            for layer in self._dense_layers():
                layer.register_forward_pre_hook(self._disturb_hidden)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        regularize = self.recipe.regularize
        inputs = self._disturb(self._normalised(images), regularize.input_dropout, regularize.input_noise)
        return self.model(inputs)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.train(mode and not self.frozen)  # A frozen backbone's batch norm keeps its statistics.
        return self

    def classifier(self) -> nn.Module:
        """Return the last layer of a timm model."""
        body: Any = self.model
        found = body.get_classifier()
        return nn.ModuleList(found) if isinstance(found, tuple) else found

    def weights(self) -> dict[str, nn.Parameter]:
        """Return the trained matrices and kernels, without biases, norm layers and position embeddings."""
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and parameter.ndim > 1 and not self._is_exempt(name)
        }

    def trainable_part(self) -> nn.Module:
        """Return the part of the model that training changes."""
        return self.classifier() if self.frozen else self.model

    def _mean_and_std(self) -> tuple[Sequence[float], Sequence[float]]:
        """Return the statistics that normalise each input channel."""
        if not self.recipe.model.timm_name:
            return self.shape.mean, self.shape.std
        if self.recipe.model.is_pretrained:
            pretrained: Any = self.model.pretrained_cfg
            return pretrained["mean"], pretrained["std"]
        copies = TIMM_CHANNELS // self.shape.channels  # Grey images are broadcast to a timm model's three channels.
        return list(self.shape.mean) * copies, list(self.shape.std) * copies

    def trained_weights(self) -> dict[str, Tensor]:
        """Return a copy, on the CPU, of all that training changes."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.trainable_part().state_dict().items()}

    def _is_exempt(self, name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        is_norm = "Norm" in type(self.model.get_submodule(owner)).__name__
        return is_norm or any(word in leaf for word in ("bias", "pos_embed", "token"))

    def _normalised(self, images: Tensor) -> Tensor:
        return torch.addcmul(self.offset, images, self.scale).contiguous(memory_format=self.layout)

    def _dense_layers(self) -> list[nn.Module]:
        """Return the layers whose inputs get dropout and hidden noise."""
        if self.recipe.model.timm_name:
            return [layer for layer in self.classifier().modules() if isinstance(layer, WEIGHT_LAYERS)]
        weighted = [layer for layer in self.model.modules() if isinstance(layer, WEIGHT_LAYERS)]
        if dense := [layer for layer in weighted[1:] if isinstance(layer, nn.Linear)]:
            return list(dense)
        key = "dropout" if self.recipe.regularize.dropout else "hidden_noise"
        raise BadInput(f"regularize.{key}: acts before each nn.Linear but the first layer, and this model has none.")

    def _disturb_hidden(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return self._disturb(inputs[0], self.recipe.regularize.dropout, self.recipe.regularize.hidden_noise)

    def _disturb(self, values: Tensor, dropout: float, noise: float) -> Tensor:
        """In training, apply Gaussian noise and then dropout."""
        if self.training and noise:
            values = values + noise * torch.randn_like(values)
        if self.training and dropout:
            if self.recipe.regularize.dropout_kind == "gaussian":
                std = (dropout / (1 - dropout)) ** 0.5
                return values * (1 + std * torch.randn_like(values))
            return F.dropout(values, dropout)
        return values


def _with_drop_path(recipe: ResolvedRecipe) -> Model:
    if not recipe.regularize.drop_path:
        return recipe.model
    return recipe.with_model(args=recipe.model.args | {"drop_path_rate": recipe.regularize.drop_path}).model
