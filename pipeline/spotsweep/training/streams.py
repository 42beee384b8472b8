"""A lane's share of a GPU. Every CUDA call that lanes and graphs make is here, and their order matters."""

import gc
import warnings
from collections.abc import Callable
from typing import Protocol

import torch

Step = Callable[[], None]


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    """A queue of work on a device, with a random generator and a graph. Only its lane's thread uses it, in its turn."""

    def begin_turn(self) -> None:
        """Make the device draw its random numbers from this stream's generator."""

    def record(self) -> Event:
        """Mark the end of the work that is queued so far."""

    def waits_during(self, step: Step) -> bool:
        """Run the step, and say whether the host waited for the device."""

    def discard_graph(self) -> None:
        """Let the last graph go. This must come before the next graph's warm-up steps."""

    def capture(self, step: Step) -> None:
        """Record the step as a graph, without running it."""

    def replay(self) -> None: ...

    def close(self) -> None: ...


class CudaStream:
    """A `Stream` on a CUDA device. It becomes the current stream of the thread that makes it."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
        self._generator = torch.cuda.default_generators[device.index]
        self._random_state = self._generator.clone_state()  # A graph keeps reading the state that it was captured with.
        self._graph: torch.cuda.CUDAGraph | None = None
        self._first_graph: torch.cuda.CUDAGraph | None = None  # It keeps the memory pool alive for the later ones.

    def begin_turn(self) -> None:
        self._generator.graphsafe_set_state(self._random_state)

    def record(self) -> Event:
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def waits_during(self, step: Step) -> bool:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return any("synchronizing CUDA operation" in str(warning.message) for warning in seen)

    def discard_graph(self) -> None:
        """Freeing a graph also frees its stream's cuBLAS workspace, into which a newer graph would go on writing."""
        self._graph = None

    def capture(self, step: Step) -> None:
        """This avoids `torch.cuda.graph`, which always waits for every lane and empties the allocator's cache."""
        free_bytes, _ = torch.cuda.mem_get_info()
        cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if free_bytes < cached_bytes:
            torch.cuda.empty_cache()  # During a capture the allocator cannot give cached blocks back to make room.
        graph = torch.cuda.CUDAGraph()
        pool = self._first_graph.pool() if self._first_graph else None
        gc.disable()  # Freeing what an earlier trial left could spoil the capture.
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        finally:
            gc.enable()
        self._graph = graph
        self._first_graph = self._first_graph or graph

    def replay(self) -> None:
        assert self._graph
        self._graph.replay()

    def close(self) -> None:
        torch.cuda.current_stream().synchronize()
        self._graph = self._first_graph = None
