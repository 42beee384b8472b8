"""Replaying a whole training step as a CUDA graph, which spares the host the launch of each kernel."""

import io
import pickle
import random
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from spotsweep.errors import DeviceFault, OutOfMemory, first_line
from spotsweep.training.streams import Step, Stream


class GraphedStep:
    """Runs a step eagerly twice, and from then on replays it, unless the step needs the host.

    In the first step cuDNN picks its kernels and the optimizer makes its state. The second is watched, because a
    failed capture leaves the generator and the allocator unusable. `owners` are the objects whose Python attributes
    the step may read: a graph would never see them change.
    """

    def __init__(self, step: Step, stream: Stream, owners: list[object], log: Callable[[str], None]) -> None:
        self._step = step
        self._stream = stream
        self._owners = owners
        self._log = log
        self._attributes: AttributeSnapshot | None = None
        self._next_call = self._warm_up

    def __call__(self) -> None:
        self._next_call()

    def check_attributes(self) -> None:
        """Go back to eager steps if an attribute has changed since the watched step began."""
        if self._attributes and self._attributes != AttributeSnapshot(self._owners):
            self._run_eagerly("changes its own Python attributes")

    def _warm_up(self) -> None:
        self._stream.discard_graph()
        self._step()
        self._next_call = self._watch

    def _watch(self) -> None:
        self._next_call = self._capture
        self._attributes = AttributeSnapshot(self._owners)
        generators = _host_generators()
        if self._stream.waits_during(self._step):
            self._run_eagerly("waits for the GPU")
        elif generators != _host_generators():
            self._run_eagerly("draws random numbers on the host")
        self.check_attributes()

    def _capture(self) -> None:
        try:
            self._stream.capture(self._step)
        except torch.OutOfMemoryError:
            raise OutOfMemory from None
        except Exception as error:
            raise DeviceFault(f"a step could not be captured as a CUDA graph: {first_line(error)}") from error
        self._next_call = self._stream.replay
        self._stream.replay()

    def _run_eagerly(self, reason: str) -> None:
        self._log(f"runs without a CUDA graph, because it {reason}.")
        self._next_call = self._step
        self._attributes = None


class AttributeSnapshot(pickle.Pickler):
    """Records some objects' attributes for comparison. Tensors, layers and functions count by their identity."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._pickled = io.BytesIO()
        super().__init__(self._pickled)
        self._alive: list[object] = []  # So that no other object can take over an identity.
        for owner in owners:
            for name, value in vars(owner).items():
                if isinstance(value, dict) and not value:  # Each layer has a dozen empty dicts, for hooks.
                    continue
                with suppress(Exception):  # Some values cannot be pickled, such as a lock or an open file.
                    self.dump((name, value))

    def persistent_id(self, value: object) -> str | None:
        if not (isinstance(value, Tensor) or callable(value)):
            return None
        self._alive.append(value)
        if isinstance(value, Tensor) and value.is_cpu and torch.cuda.is_initialized():
            return f"{id(value)} {value._version}"  # A graph could not change it in place, as it can one on the GPU.
        return str(id(value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AttributeSnapshot) and self._pickled.getvalue() == other._pickled.getvalue()


def _host_generators() -> bytes:
    """Return the state of every random generator on the host, in a form that can be compared."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
