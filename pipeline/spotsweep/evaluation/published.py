"""Replacing and reading a sweep's outputs, so that nobody ever finds two models mixed.

A store writes one key at a time. So the old model's files are removed, then result.json is replaced, and then the new
model's files appear. Whatever exists describes the model in result.json, which also says where in `finals/` that
model's networks are kept.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Any

from spotsweep.errors import BadInput
from spotsweep.store import FolderStore, Store, put_many, read

RESULT = "result.json"
SETTINGS = "model/model.json"  # It goes first and comes last, so the networks are there whenever it is.
NETWORK = re.compile(r"model/\d+\.(onnx|safetensors)")
DOCUMENTS = ("best.yaml", "report.html", "table.csv")

Files = dict[str, bytes]


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode()


def stored_result(store: Store) -> dict[str, Any]:
    return json.loads(store.get(RESULT) or "{}")


def stored_files(store: Store) -> Files:
    return {key: data for key in (*DOCUMENTS, *_model_keys(store)) if (data := store.get(key))}


def holds_same_model(store: Store, result: dict[str, Any], files: Files) -> bool:
    was, now = ((each.get("best") or {}).get("number") for each in (stored_result(store), result))
    return was == now and store.get(SETTINGS) == files.get(SETTINGS)


def replace_outputs(store: Store, result: dict[str, Any], files: Files) -> None:
    ordered = {RESULT: as_json(result)} | {key: files[key] for key in sorted(files, key=lambda key: key == SETTINGS)}
    outdated = [*_model_keys(store), *(key for key in DOCUMENTS if key in files)]
    if holds_same_model(store, result, files):
        outdated = [key for key in outdated if key not in files]
    with _staged(store, ordered) as put:
        for key in outdated:
            store.delete(key)
        for key in ordered:
            put(key)


def _model_keys(store: Store) -> list[str]:
    """Those that spotsweep writes. A user's own files in `model/` are left alone."""
    return [SETTINGS, *filter(NETWORK.fullmatch, store.list("model"))]


@contextmanager
def _staged(store: Store, files: Files) -> Iterator[Callable[[str], None]]:
    """Gives a function that puts one file. On a disk all are written beforehand, so a full disk changes nothing."""
    if not isinstance(store, FolderStore):
        yield lambda key: store.put(key, files[key])
        return

    def move(key: str) -> None:
        (store.root / key).parent.mkdir(parents=True, exist_ok=True)
        (staging.root / key).replace(store.root / key)

    (store.root / store.STAGING).mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=store.root / store.STAGING) as folder:
        put_many(staging := FolderStore(folder), files)
        yield move


def assemble_model(store: Store, model: dict[str, Any]) -> Files:
    """The files under `model/`, from the `model` of a result."""
    files = {SETTINGS: as_json(model["settings"])}
    for index, name in enumerate(model["finals"]):
        files[f"model/{index}.onnx"] = read(store, f"finals/{name}/network.onnx")
        files[f"model/{index}.safetensors"] = read(store, f"finals/{name}/weights.safetensors")
    return files


def read_model(store: Store, result: dict[str, Any]) -> Files:
    """The files of this result's model, even if another is being published, or has been since."""
    with suppress(FileNotFoundError):
        files = {SETTINGS: read(store, SETTINGS)}
        files |= {
            f"model/{name}": read(store, f"model/{name}") for name in json.loads(files[SETTINGS]).get("members", [])
        }
        if stored_result(store).get("model") == result.get("model"):
            return files
    with suppress(FileNotFoundError):
        if result.get("model"):
            return assemble_model(store, result["model"])
    raise BadInput(f"{store.url}/model does not hold this result's model. Run `spotsweep report`, and load it again.")
