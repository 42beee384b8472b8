"""Loading a tested network back into torch."""

from pathlib import Path

from safetensors.torch import load

from spotsweep.spec.references import bundle_path
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep
from spotsweep.store import on_disk, read
from spotsweep.training.network import Network


def load_network(sweep: Sweep, trial_number: int, final_name: str) -> Network:
    """Return the network of one of a trial's finals, on the CPU and in evaluation mode."""
    recipe = sweep.trials()[trial_number].recipe
    own_backbone = keys.file(bundle_path(recipe.model.name))
    needed = [key for key in sweep.store.list(keys.FILES) if key == own_backbone or not key.startswith("files/timm/")]
    with on_disk({key: read(sweep.store, key) for key in needed}) as folder:
        network = Network(recipe, sweep.metadata.data.shape, Path(folder, keys.FILES))
    network.model.load_state_dict(load(read(sweep.store, keys.final_weights(final_name))))
    return network.eval()
