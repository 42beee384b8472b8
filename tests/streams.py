"""A stand-in on the CPU for a lane's CUDA stream."""

import threading
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    """The operations that a block runs, each with the very tensors that it read and wrote."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        outputs = operation(*arguments, **(options or {}))
        if operation.namespace == "aten":
            self.operations.append((operation, arguments, options or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, outputs in self.operations:
            results = operation(*arguments, **options)
            for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                    output.data.copy_(result)


class PretendStream:
    """As with a CUDA graph, a replay runs no Python, and knows tensors only by their address."""

    holder = None  # The thread that last began a turn.

    def __init__(self):
        self.graph = None
        self._has_just_run = False

    def begin_turn(self):
        PretendStream.holder = threading.get_ident()

    def record(self):
        return self

    def synchronize(self):
        time.sleep(0)

    def waits_during(self, step):
        with torch.random.fork_rng(devices=[]), Recording() as recording:  # Here the CPU's generator is the device's.
            step()
        return any(each is torch.ops.aten._local_scalar_dense.default for each, *_ in recording.operations)

    def discard_graph(self):
        self.graph = None

    def capture(self, step):
        assert self.graph is None
        with Recording() as self.graph:
            step()
        self._has_just_run = True  # A real capture runs nothing, and is followed by a replay.

    def replay(self):
        assert PretendStream.holder == threading.get_ident()
        if not self._has_just_run:
            self.graph.replay()
        self._has_just_run = False

    def close(self):
        pass
