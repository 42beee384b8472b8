"""A network as ONNX that takes uint8 pixels."""

import io
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from spotsweep.training.images import to_float
from spotsweep.training.network import Network


class FromPixels(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(to_float(pixels))


def to_onnx(network: Network) -> bytes:
    """Moves the network to the CPU. Raises unless the export agrees with it, on another batch than was traced."""
    import onnxruntime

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
