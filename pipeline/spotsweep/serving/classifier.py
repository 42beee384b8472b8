"""A finished model, without torch. Served models carry a copy of this file: import nothing of ours."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 2  # Of model.json. It added `pixel_range`, which earlier versions would ignore.
FORMAT_WITHOUT_PIXEL_RANGE = 1

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def combine(members: Sequence[np.ndarray]) -> np.ndarray:
    """Return logits whose softmax is the mean of the ensemble members' probabilities."""
    if len(members) == 1:
        return members[0]
    return np.logaddexp.reduce(log_softmax(np.stack(members)), axis=0) - np.log(len(members))


def calibrated(logits: np.ndarray, offset: Sequence[float] | np.ndarray, temperature: float) -> np.ndarray:
    """Return the probabilities that the logits give after the offset and the temperature are applied."""
    return np.exp(log_softmax((logits + np.asarray(offset)) / temperature))


class Classifier:
    """A classifier runs the ONNX networks of a model folder, and gives labels and calibrated probabilities.

    `decode` takes an image file, a size, a fit, a number of channels and a pixel range, and gives pixels.
    """

    def __init__(self, folder: Path, decode: Callable[..., np.ndarray]) -> None:
        import onnxruntime

        self.settings: dict[str, Any] = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        if self.settings["format"] > FORMAT:
            raise ValueError(f"{folder} was written by a later spotsweep. Upgrade to load it.")
        self.classes: list[str] = self.settings["classes"]
        self.columns = ["label", "confidence", *(f"p_{name}" for name in self.classes)]
        self._decode = decode
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Leaves the cores to decoding.
        self._members = [onnxruntime.InferenceSession(folder / name, options) for name in self.settings["members"]]

    def pixels(self, image: bytes | np.ndarray) -> np.ndarray:
        """Decode an image to the size and the channels that the networks take."""
        settings = self.settings
        size = tuple(settings["size"])
        return self._decode(image, size, settings["fit"], settings["channels"], settings.get("pixel_range"))

    def rows(self, images: Sequence[np.ndarray]) -> list[list[Any]]:
        """Return the values of `columns` for each decoded image."""
        settings = self.settings
        rows = []
        for start in range(0, len(images), settings["batch_size"]):
            batch = {"pixels": np.stack(images[start : start + settings["batch_size"]])}
            logits = combine([member.run(None, batch)[0] for member in self._members])
            decisions = (logits + np.asarray(settings["bias"])).argmax(1)
            batch_probabilities = calibrated(logits, settings["offset"], settings["temperature"]).tolist()
            for decision, probabilities in zip(decisions, batch_probabilities, strict=True):
                rows.append([self.classes[decision], probabilities[decision], *probabilities])
        return rows

    def predict(self, images: Sequence[bytes | np.ndarray]) -> list[list[Any]]:
        """Return the values of `columns` for each image file."""
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return self.rows(list(threads.map(self.pixels, images)))
