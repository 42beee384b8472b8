"""Replaying a whole step as a CUDA graph, which spares a small model the launch of each kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor, dict[str, Tensor]], Tensor]
WARM_UP_STEPS = 3  # In which cuDNN picks its kernels and the optimizer makes its state.


class Graphed:
    """Runs a step eagerly at first, for a batch of another size, and for good if it cannot be captured."""

    def __init__(self, step: Step) -> None:
        self._step, self._stream, self._calls = step, torch.cuda.Stream(), 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs = torch.empty(0)

    def __call__(self, inputs: Tensor, draws: dict[str, Tensor]) -> Tensor:
        self._calls += 1
        if self._calls <= WARM_UP_STEPS:
            return self._warm_up(inputs, draws)
        if self._calls == WARM_UP_STEPS + 1:
            self._capture()
        if self._graph is None or inputs.shape != self._inputs.shape:
            return self._step(inputs, draws)
        self._inputs.copy_(inputs)
        for kind, values in draws.items():
            self._draws[kind].copy_(values)
        self._graph.replay()
        return self._loss

    def _warm_up(self, inputs: Tensor, draws: dict[str, Tensor]) -> Tensor:
        if len(inputs) > len(self._inputs):
            self._inputs, self._draws = inputs.clone(), {kind: values.clone() for kind, values in draws.items()}
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._step(inputs, draws)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            # Capturing runs nothing. Other threads may be pinning the next batches.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._step(self._inputs, self._draws)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            print(f"The step cannot be captured as a graph, and runs eagerly: {error}", flush=True)
        else:
            self._graph = graph
