"""What a schedule does each time that it comes due: run a sweep that is named by its data and its settings."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from prefect import flow

from spotsweep.errors import SweepError, explain
from spotsweep.filesystem import home
from spotsweep.hashing import digest
from spotsweep.spec.config import Config
from spotsweep.spec.space import flatten
from spotsweep.store import FolderStore, Store
from spotsweep_flows.access.sweeps import key_name
from spotsweep_flows.backends.registry import BackendName, get_backend
from spotsweep_flows.controller.notify import notifying
from spotsweep_flows.controller.request import RunRequest
from spotsweep_flows.controller.run import run_sweep
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.ui.console import warn

PLACEMENTS = "placements.json"  # The split of every image that a schedule has seen.

# In format 1, a sweep's name depends on these keys even when they are at their defaults. Never add to them.
FORMAT_1_KEYS = {
    "data": "image_size fit val_fraction test_fraction split_seed group_by image_column label_column balance positive",
    "model": "name depth width activation pretrained freeze",
    "optimizer": "name lr momentum beta2 weight_decay full_matrix schedule warmup",
    "augment": "flip vflip shift rotate_deg shear_deg zoom brightness contrast saturation erase mixup cutmix",
    "regularize": "l1 l2 dropout input_dropout dropout_kind label_smoothing input_noise hidden_noise weight_noise "
    "label_noise",
    "train": "epochs batch_size patience precision",
    "search": "strategy pruner metric repeats compare storage",
}


@flow(name="spotsweep-schedule", persist_result=False)
def scheduled_run(spec: str, on: BackendName, out: str | None, stack: str) -> None:
    """Run the sweep. If neither its data nor its settings have changed, it is already finished, and nothing trains."""
    try:
        _run(spec, on, out, stack)
    except Exception as error:
        warn(explain(error))
        raise


def _run(spec: str, on: BackendName, out: str | None, stack: str) -> None:
    started = time.time()
    backend = get_backend(on)
    path = backend.account.fetch(spec, stack) / "sweep.yaml" if spec.startswith("s3://") else Path(spec)
    inputs = Inputs(path, [], backend.account, backend.has_gpu)
    name = key_name(inputs.config.name)
    folder = Path(out) if out else home("schedules", name)
    with ExitStack() as resources:
        with notifying(inputs):
            open_shared = resources.enter_context(backend.shared_root(inputs.config))
            schedule_store = open_shared(f"schedules/{name}") if open_shared else FolderStore(folder)
            _keep_earlier_splits(inputs, schedule_store)
        sweep_name = f"{name}-{_identity(inputs)[:10]}"
        address = open_shared(f"sweeps/{sweep_name}").url if open_shared else None
        request = RunRequest(inputs, backend, folder / sweep_name, address, promote=True, started=started)
        result = run_sweep(request)
    if result.status != "finished":
        raise SweepError(f"The sweep ended as {result.status}.")


def _keep_earlier_splits(inputs: Inputs, store: Store) -> None:
    """Leave each image in the split that an earlier run gave it, and record those of the new images."""
    earlier = json.loads(store.get(PLACEMENTS) or '{"splits": {}}')["splits"]
    inputs.keep_placements(earlier)
    record = {"format": 1, "splits": earlier | inputs.data.manifest.placements()}
    store.put(PLACEMENTS, json.dumps(record).encode())


def _identity(inputs: Inputs) -> str:
    """Hash the settings, the code and the data. If a later version hashes differently, schedules retrain needlessly."""
    return digest(naming_settings(inputs.spec.identity), len(inputs.spec.plan), inputs.code, inputs.data.summary.hash)


def naming_settings(identity: dict[str, Any]) -> dict[str, Any]:
    """Return a sweep's identity without the keys that are newer than format 1 and are left at their defaults."""
    always_included = {"seed"}
    for section, names in FORMAT_1_KEYS.items():
        always_included.update(f"{section}.{name}" for name in names.split())
    default_config = Config.model_validate({"data": {"source": "digits"}})
    defaults = flatten(default_config.model_dump(mode="json"))
    newer_defaults = {key: value for key, value in defaults.items() if key not in always_included}
    settings = {key: value for key, value in identity.items() if (key, value) not in newer_defaults.items()}
    if not {"train.choice", "train.cuda_graph.choice"} & settings.keys():
        settings["train.cuda_graph"] = False  # It changes no weights, but format 1 made it part of the name.
    return settings
