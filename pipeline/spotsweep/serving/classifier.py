"""A finished model, without torch. Served models carry a copy of this file: import nothing of ours."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def combine(members: Sequence[np.ndarray]) -> np.ndarray:
    """Logits whose softmax is the mean of the members' probabilities."""
    if len(members) == 1:
        return members[0]
    return np.logaddexp.reduce(log_softmax(np.stack(members)), axis=0) - np.log(len(members))


def calibrated(logits: np.ndarray, offset: Sequence[float] | np.ndarray, temperature: float) -> np.ndarray:
    return np.exp(log_softmax((logits + np.asarray(offset)) / temperature))


class Classifier:
    """`decode` takes an image file, a size, a fit and a number of channels, and gives pixels."""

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
        settings = self.settings
        return self._decode(image, tuple(settings["size"]), settings["fit"], settings["channels"])

    def rows(self, images: Sequence[np.ndarray]) -> list[list[Any]]:
        """The values of `columns`, for each of the decoded images."""
        settings, rows = self.settings, []
        for start in range(0, len(images), settings["batch_size"]):
            batch = {"pixels": np.stack(images[start : start + settings["batch_size"]])}
            logits = combine([member.run(None, batch)[0] for member in self._members])
            decisions = (logits + np.asarray(settings["bias"])).argmax(1)
            probabilities = calibrated(logits, settings["offset"], settings["temperature"]).tolist()
            for best, each in zip(decisions, probabilities, strict=True):
                rows.append([self.classes[best], each[best], *each])
        return rows

    def predict(self, images: Sequence[bytes | np.ndarray]) -> list[list[Any]]:
        """The values of `columns`, for each image file."""
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return self.rows(list(threads.map(self.pixels, images)))
