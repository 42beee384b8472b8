"""A network as ONNX that takes uint8 pixels."""

import io
import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spotsweep.training.images import to_float
from spotsweep.training.network import Network

MAX_BYTES = 2**31

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class FromPixels(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        with PoolingBySlices() if torch.jit.is_tracing() else nullcontext():
            return self.network(to_float(pixels))


class PoolingBySlices(TorchFunctionMode):
    """The exporter takes adaptive pooling only where the output's size divides the input's. Slices always export."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = re.fullmatch(r"_?adaptive_(avg|max)_pool(\d)d", getattr(func, "__name__", ""))
        if kind is None:
            return func(*args, **kwargs)
        values, size = args[0], args[1] if len(args) > 1 else kwargs["output_size"]
        sizes = size if isinstance(size, Sequence) else [size] * int(kind[2])
        if all(each == 1 for each in sizes):
            return func(*args, **kwargs)
        for axis, cells in enumerate(sizes, -len(sizes)):
            if cells is not None:
                values = _pool(values, axis, int(cells), torch.mean if kind[1] == "avg" else torch.amax)
        return values


def _pool(values: Tensor, axis: int, cells: int, reduce: Callable[..., Tensor]) -> Tensor:
    length = int(values.shape[axis])
    if length == cells:
        return values
    bounds = [(cell * length // cells, math.ceil((cell + 1) * length / cells)) for cell in range(cells)]
    return torch.cat([reduce(values.narrow(axis, start, stop - start), axis, True) for start, stop in bounds], axis)


def to_onnx(network: Network) -> bytes:
    """Moves the network to the CPU. Raises unless the export agrees with it, on another batch than was traced."""
    import onnxruntime

    if (size := sum(tensor.nbytes for tensor in network.parameters())) >= MAX_BYTES:
        raise ValueError(f"its weights take {size / 2**30:.1f} GiB, and an ONNX file holds {MAX_BYTES / 2**30:g}")
    module, file, shape = FromPixels(network).cpu().eval(), io.BytesIO(), network.shape
    pixels = np.random.default_rng(0).integers(256, size=(5, *shape.size, shape.channels), dtype=np.uint8)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # The TorchScript exporter, because the torch.export one takes seconds to import and trace.
        torch.onnx.export(
            module,
            (torch.from_numpy(pixels[:2]),),
            file,  # type: ignore[arg-type]
            dynamo=False,
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
        )
        expected = module(torch.from_numpy(pixels[2:])).numpy()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    (logits,) = onnxruntime.InferenceSession(file.getvalue(), options).run(None, {"pixels": pixels[2:]})
    if logits.shape != expected.shape or not np.allclose(logits, expected, atol=1e-3 * (1 + np.abs(expected).max())):
        raise RuntimeError("the export gives other logits than the model")
    return file.getvalue()
