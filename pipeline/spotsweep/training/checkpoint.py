"""Nested state as bytes: a SHA-256, then safetensors, with the structure as JSON in one of the tensors. No pickle."""

import hashlib
import json
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

FORMAT = 1
CHECKSUM_BYTES = 32


def pack(state: Any) -> bytes:
    """Serialise nested dicts, lists and tuples of tensors and JSON values."""
    tensors: dict[str, Tensor] = {}

    def encode(node: Any) -> Any:
        if isinstance(node, Tensor):
            name = str(len(tensors))
            tensors[name] = node
            return {"tensor": name}
        if isinstance(node, dict):
            return {"dict": [[key, encode(value)] for key, value in node.items()]}
        if isinstance(node, list):
            return {"list": [encode(value) for value in node]}
        if isinstance(node, tuple):
            return {"tuple": [encode(value) for value in node]}
        return node

    structure = bytearray(json.dumps({"format": FORMAT, "state": encode(state)}).encode())
    payload = as_safetensors(tensors | {"structure": torch.frombuffer(structure, dtype=torch.uint8)})
    return hashlib.sha256(payload).digest() + payload


def unpack(data: bytes) -> Any | None:
    """Return the state that was packed, or None if the bytes are damaged."""
    checksum, payload = data[:CHECKSUM_BYTES], data[CHECKSUM_BYTES:]
    if hashlib.sha256(payload).digest() != checksum:
        return None
    tensors = load(payload)

    def decode(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name].clone()  # Aligned afresh: a kernel's rounding can depend on alignment.
            case {"dict": pairs}:
                return {key: decode(value) for key, value in pairs}
            case {"list": values}:
                return [decode(value) for value in values]
            case {"tuple": values}:
                return tuple(decode(value) for value in values)
        return node

    structure = json.loads(tensors["structure"].numpy().tobytes())
    return decode(structure["state"])


def as_safetensors(tensors: dict[str, Tensor]) -> bytes:
    """Serialise copies of the tensors, because safetensors takes neither tied weights nor channels-last."""
    layout = torch.contiguous_format
    return save({name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()})


def weights_sha256(tensors: dict[str, Tensor]) -> str:
    """Hash the tensors' bytes, in the order of their names."""
    checksum = hashlib.sha256()
    for name in sorted(tensors):
        checksum.update(tensors[name].flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return checksum.hexdigest()
