"""A finished model that also gives the features before its last layer."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from spotsweep.data.decode import decode_as
from spotsweep.errors import BadInput
from spotsweep.scoring.rules import load_rule
from spotsweep.serving.classifier import Classifier

WEIGHTED_OPERATORS = ("Gemm", "MatMul", "Conv")


class EmbeddingClassifier(Classifier):
    """Its rows end with the image's embedding. An ensemble's is that of its members, one after the other.

    It rewrites the networks in `folder`, which must be a scratch copy.
    """

    def __init__(self, folder: Path) -> None:
        for name in json.loads((folder / "model.json").read_bytes())["members"]:
            _put_out_features(folder / name)
        super().__init__(folder, decode_as, load_rule)

    @cached_property
    def columns(self) -> list[str]:
        blank = np.zeros((*self.settings["size"], self.settings["channels"]), np.uint8)
        width = len(self.rows([blank])[0]) - len(self.rule.columns)
        return [*self.rule.columns, *(f"embedding_{index}" for index in range(width))]

    def rows(self, images: Sequence[np.ndarray]) -> list[list[Any]]:
        rows = []
        for batch in self._run(images):
            predictions = self.rule.rows(self.rule.combine([outputs for outputs, _ in batch]))
            embeddings = np.hstack([features.reshape(len(predictions), -1) for _, features in batch])
            rows += [row + embedding for row, embedding in zip(predictions, embeddings.tolist(), strict=True)]
        return rows


def _put_out_features(network: Path) -> None:
    """Make the input of the network's last layer a second output."""
    model = onnx.load(network)
    layers = [node for node in model.graph.node if node.op_type in WEIGHTED_OPERATORS]
    if not layers:
        raise BadInput("This model has no dense or convolutional layer, so it has no embeddings.")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(layers[-1].input[0]))
    onnx.save(model, network)
