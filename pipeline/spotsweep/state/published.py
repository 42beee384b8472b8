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

from spotsweep.errors import BadInput
from spotsweep.state import keys
from spotsweep.state.result import ServedModel, SweepResult
from spotsweep.store import FolderStore, Store, put_many, read

NETWORK = re.compile(rf"{keys.MODEL}/\d+\.(onnx|safetensors)")
# Users may have files of their own under these keys. Ours are known by how they begin.
OPENINGS = {
    keys.NEXT_YAML: b"# Written with the sweep's report",
    keys.PREDICTIONS: b"path,split,label,predicted,",
    keys.MODEL_README: b"# A spotsweep model",
}
DOCUMENTS = (keys.BEST_YAML, keys.REPORT, keys.TABLE, *OPENINGS)

Files = dict[str, bytes]


def read_result(store: Store) -> SweepResult | None:
    stored = store.get(keys.RESULT)
    return SweepResult.model_validate_json(stored) if stored else None


def stored_files(store: Store) -> Files:
    """Return the outputs that a folder has now, other than result.json."""
    return {key: data for key in (*DOCUMENTS, *_model_keys(store)) if (data := store.get(key))}


def holds_same_model(store: Store, result: SweepResult, files: Files) -> bool:
    """Return whether the folder's outputs have the same best trial and the same model.json as these."""
    same_trial = _best_number(read_result(store)) == _best_number(result)
    return same_trial and store.get(keys.MODEL_SETTINGS) == files.get(keys.MODEL_SETTINGS)


def _best_number(result: SweepResult | None) -> int | None:
    return result.best.number if result and result.best else None


def replace_outputs(store: Store, result: SweepResult, files: Files) -> None:
    """Publish a result and its files. model.json is removed first and written last, so it never lacks its networks."""
    files = {key: contents for key, contents in files.items() if not _is_the_users(store, key)}
    settings_last = sorted(files, key=lambda key: key == keys.MODEL_SETTINGS)
    ordered = {keys.RESULT: result.as_bytes()} | {key: files[key] for key in settings_last}
    outdated = _model_keys(store) + [key for key in DOCUMENTS if key in files]
    if holds_same_model(store, result, files):
        outdated = [key for key in outdated if key not in files]
    with _staged(store, ordered) as put:
        for key in outdated:
            store.delete(key)
        for key in ordered:
            put(key)


def _is_the_users(store: Store, key: str) -> bool:
    return key in OPENINGS and not (store.get(key) or OPENINGS[key]).startswith(OPENINGS[key])


def _model_keys(store: Store) -> list[str]:
    """Return the keys in `model/` that spotsweep writes. A user's own files there are left alone."""
    return [keys.MODEL_SETTINGS, *filter(NETWORK.fullmatch, store.list(keys.MODEL))]


@contextmanager
def _staged(store: Store, files: Files) -> Iterator[Callable[[str], None]]:
    """Yield a function that puts one file. On a disk all are written beforehand, so a full disk changes nothing."""
    if not isinstance(store, FolderStore):
        yield lambda key: store.put(key, files[key])
        return

    def move(key: str) -> None:
        target = store.root / key
        target.parent.mkdir(parents=True, exist_ok=True)
        (staging.root / key).replace(target)

    staging_parent = store.root / store.STAGING
    staging_parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=staging_parent) as folder:
        staging = FolderStore(folder)
        put_many(staging, files)
        yield move


def assemble_model(store: Store, model: ServedModel) -> Files:
    """Return the files that belong under `model/`, copied from the finals."""
    files = {keys.MODEL_SETTINGS: json.dumps(model.settings, indent=1).encode()}
    for index, name in enumerate(model.finals):
        files[keys.model_file(f"{index}.onnx")] = read(store, keys.final_onnx(name))
        files[keys.model_file(f"{index}.safetensors")] = read(store, keys.final_weights(name))
    return files


def read_model(store: Store, result: SweepResult) -> Files:
    """Return the files of this result's model, even if another is being published, or has been since."""
    with suppress(FileNotFoundError):
        files = {keys.MODEL_SETTINGS: read(store, keys.MODEL_SETTINGS)}
        for name in json.loads(files[keys.MODEL_SETTINGS]).get("members", []):
            files[keys.model_file(name)] = read(store, keys.model_file(name))
        latest = read_result(store)
        if latest and latest.model == result.model:
            return files
    with suppress(FileNotFoundError):
        if result.model:
            return assemble_model(store, result.model)
    raise BadInput(f"{store.url}/model does not hold this result's model. Run `spotsweep report`, and load it again.")
