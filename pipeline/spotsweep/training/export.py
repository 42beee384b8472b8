"""A network as ONNX that takes uint8 pixels."""

import io
import math
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spotsweep.spec.data_spec import DataSpec
from spotsweep.training.images import Images, to_float
from spotsweep.training.network import Network
from spotsweep.watchdog import heartbeat

MAX_BYTES = 2**31
MAX_TIMED_RUNS = 15
MAX_TIMED_SECONDS = 0.3

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class FromPixels(nn.Module):
    """Wraps a network so that it takes uint8 (image, height, width, channel) pixels."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        with PoolingBySlices() if torch.jit.is_tracing() else nullcontext():
            return self.network(to_float(pixels))


class PoolingBySlices(TorchFunctionMode):
    """Computes adaptive pooling from slices, which always export.

    The exporter takes adaptive pooling itself only where the output's size divides the input's.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        pooling = re.fullmatch(r"_?adaptive_(avg|max)_pool(\d)d", getattr(func, "__name__", ""))
        if pooling is None:
            return func(*args, **kwargs)
        kind, dimensions = pooling.groups()
        values = args[0]
        size = args[1] if len(args) > 1 else kwargs["output_size"]
        sizes = size if isinstance(size, Sequence) else [size] * int(dimensions)
        if all(cells == 1 for cells in sizes):
            return func(*args, **kwargs)
        for axis, cells in enumerate(sizes, -len(sizes)):
            if cells is not None:
                values = _pool(values, axis, int(cells), torch.mean if kind == "avg" else torch.amax)
        return values


def _pool(values: Tensor, axis: int, cells: int, reduce: Callable[..., Tensor]) -> Tensor:
    length = int(values.shape[axis])
    if length == cells:
        return values
    bounds = [(cell * length // cells, math.ceil((cell + 1) * length / cells)) for cell in range(cells)]
    return torch.cat([reduce(values.narrow(axis, start, stop - start), axis, True) for start, stop in bounds], axis)


def to_onnx(network: Network) -> bytes:
    """Move the network to the CPU and export it.

    This raises unless the export agrees with the network on another batch than the one that was traced.
    """
    size = sum(tensor.nbytes for tensor in network.parameters())
    if size >= MAX_BYTES:
        raise ValueError(f"its weights take {size / 2**30:.1f} GiB, and an ONNX file holds {MAX_BYTES / 2**30:g}")
    module = FromPixels(network).cpu().eval()
    shape = network.shape
    pixels = np.random.default_rng(0).integers(256, size=(5, *shape.size, shape.channels), dtype=np.uint8)
    traced_batch, checked_batch = pixels[:2], pixels[2:]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        onnx = _trace(module, traced_batch)
        expected = module(torch.from_numpy(checked_batch)).numpy()
    (logits,) = _session(onnx).run(None, {"pixels": checked_batch})
    if logits.shape != expected.shape or not np.allclose(logits, expected, atol=1e-3 * (1 + np.abs(expected).max())):
        raise RuntimeError("the export gives other logits than the model")
    return onnx


def onnx_predictor(onnx: bytes) -> Callable[[Images, np.ndarray], Tensor]:
    """Return a function that gives the export's logits for some rows of images that are on the CPU."""
    session = _session(onnx, torch.get_num_threads())

    def predict(images: Images, rows: np.ndarray) -> Tensor:
        logits = []
        for pixels in images.batches(rows, images.chunks(len(rows))):
            logits += session.run(None, {"pixels": pixels.numpy()})
            heartbeat()
        return torch.from_numpy(np.concatenate(logits))

    return predict


def latency_ms(onnx: bytes, shape: DataSpec) -> float:
    """Return the median time for one image on one thread. It is CPU time, so that other work does not add to it."""
    session = _session(onnx)
    image = {"pixels": np.zeros((1, *shape.size, shape.channels), np.uint8)}
    session.run(None, image)
    seconds: list[float] = []
    while len(seconds) < MAX_TIMED_RUNS and sum(seconds) < MAX_TIMED_SECONDS:
        began = time.thread_time()
        session.run(None, image)
        seconds.append(time.thread_time() - began)
    return float(f"{1000 * statistics.median(seconds):.3g}")


def _session(onnx: bytes, threads: int = 1) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Fatal errors only.
    return onnxruntime.InferenceSession(onnx, options)


def _trace(module: FromPixels, pixels: np.ndarray) -> bytes:
    """Export with the TorchScript exporter, because the torch.export one takes seconds to import and trace."""
    file = io.BytesIO()
    torch.onnx.export(
        module,
        (torch.from_numpy(pixels),),
        file,  # type: ignore[arg-type]
        dynamo=False,
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
    )
    return file.getvalue()
