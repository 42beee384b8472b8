"""A finished model, without torch. Served models carry a copy of this file: import nothing of ours."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 3  # The latest of model.json: 2 added `pixel_range`, and 3 `task`. A model has the lowest that describes it.

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class Classifier:
    """A classifier runs the ONNX networks of a model folder, and gives labels and calibrated probabilities.

    `decode` takes an image file, a size, a fit, a number of channels and a pixel range, and gives pixels. `load_rule`
    takes the contents of model.json, and gives the rule that turns outputs into predictions.
    """

    def __init__(self, folder: Path, decode: Callable[..., np.ndarray], load_rule: Callable[..., Any]) -> None:
        import onnxruntime

        self.settings: dict[str, Any] = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        if self.settings["format"] > FORMAT:
            raise ValueError(f"{folder} was written by a later spotsweep. Upgrade to load it.")
        self.rule = load_rule(self.settings)
        self.classes: list[str] = self.settings["classes"]
        self._decode = decode
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Leaves the cores to decoding.
        self._members = [onnxruntime.InferenceSession(folder / name, options) for name in self.settings["members"]]

    @property
    def columns(self) -> list[str]:
        return list(self.rule.columns)

    def pixels(self, image: bytes | np.ndarray) -> np.ndarray:
        """Decode an image to the size and the channels that the networks take."""
        settings = self.settings
        size = tuple(settings["size"])
        return self._decode(image, size, settings["fit"], settings["channels"], settings.get("pixel_range"))

    def decoded(self, images: Sequence[bytes | np.ndarray]) -> list[np.ndarray]:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return list(threads.map(self.pixels, images))

    def outputs(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return the model's outputs, which for classes and tags are logits, for one or more decoded images."""
        return np.concatenate([self.rule.combine([member[0] for member in batch]) for batch in self._run(images)])

    def rows(self, images: Sequence[np.ndarray]) -> list[list[Any]]:
        """Return the values of `columns` for each decoded image."""
        return self.rule.rows(self.outputs(images)) if len(images) else []

    def predict(self, images: Sequence[bytes | np.ndarray]) -> list[list[Any]]:
        """Return the values of `columns` for each image file."""
        return self.rows(self.decoded(images))

    def _run(self, images: Sequence[np.ndarray]) -> Iterator[list[list[np.ndarray]]]:
        """Yield all that each member puts out, batch by batch."""
        size = self.settings["batch_size"]
        for start in range(0, len(images), size):
            batch = {"pixels": np.stack(images[start : start + size])}
            yield [member.run(None, batch) for member in self._members]
