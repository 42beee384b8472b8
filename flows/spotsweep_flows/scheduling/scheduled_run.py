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

# The names of format 1 include these keys even at their defaults. Never add to them.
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
    """When neither the data nor the settings have changed, the sweep is found finished, and nothing trains."""
    try:
        _run(spec, on, out, stack)
    except Exception as error:
        warn(explain(error))
        raise


def _run(spec: str, on: BackendName, out: str | None, stack: str) -> None:
    started = time.time()
    backend = get_backend(on)
    path = backend.account.fetch(spec, stack) / "sweep.yaml" if spec.startswith("s3://") else Path(spec)
    inputs = Inputs(path, [], backend.account)
    name = key_name(inputs.config.name)
    folder = Path(out) if out else home("schedules", name)
    with ExitStack() as resources:
        with notifying(inputs):
            open_shared = resources.enter_context(backend.shared_root(inputs.config))
            _keep_earlier_splits(inputs, open_shared(f"schedules/{name}") if open_shared else FolderStore(folder))
        sweep_name = f"{name}-{_identity(inputs)[:10]}"
        address = open_shared(f"sweeps/{sweep_name}").url if open_shared else None
        result = run_sweep(RunRequest(inputs, backend, folder / sweep_name, address, promote=True, started=started))
    if result.status != "finished":
        raise SweepError(f"The sweep ended as {result.status}.")


def _keep_earlier_splits(inputs: Inputs, store: Store) -> None:
    """Leave each image in the split that an earlier run gave it, and record those of the new images."""
    placed = json.loads(store.get(PLACEMENTS) or '{"splits": {}}')["splits"]
    inputs.keep_placements(placed)
    store.put(PLACEMENTS, json.dumps({"format": 1, "splits": placed | inputs.data.manifest.placements()}).encode())


def _identity(inputs: Inputs) -> str:
    """It must be the same in every later version, or a schedule would train again for nothing."""
    return digest(naming_settings(inputs.spec.identity), len(inputs.spec.plan), inputs.code, inputs.data.summary.hash)


def naming_settings(identity: dict[str, Any]) -> dict[str, Any]:
    """A sweep's identity without the newer keys that it leaves at their defaults."""
    always = {"seed", *(f"{section}.{key}" for section, keys in FORMAT_1_KEYS.items() for key in keys.split())}
    defaults = flatten(Config.model_validate({"data": {"source": "digits"}}).model_dump(mode="json"))
    newer_defaults = {key: value for key, value in defaults.items() if key not in always}
    settings = {key: value for key, value in identity.items() if (key, value) not in newer_defaults.items()}
    if not {"train.choice", "train.cuda_graph.choice"} & settings.keys():
        settings["train.cuda_graph"] = False  # It changes no weights, but format 1 made it part of the name.
    return settings
