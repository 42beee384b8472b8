"""A pretrained backbone's features for the images of an audit."""

from torch import Tensor

from spotsweep.audit.images import SourceImages
from spotsweep.data.cache import feature_folder
from spotsweep.data.decoded import ProgressCallback
from spotsweep.errors import BadInput, first_line
from spotsweep.preflight.checks import pretrained_weights
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.resolve import resolve
from spotsweep.spec.spec import Spec
from spotsweep.store import on_disk
from spotsweep.training.device import claim_device, devices, half_precision
from spotsweep.training.feature_store import FeatureStore
from spotsweep.training.network import Network
from spotsweep.training.probe import can_probe
from spotsweep.worker.resources import cores


def backbone_features(source: SourceImages, spec: Spec, progress: ProgressCallback) -> Tensor:
    """Return the features that the spec's one pretrained model gives each image, computed as a sweep computes them."""
    config = spec.config
    device = claim_device(devices(config.train.device)[0], config.search.threads or cores())
    network = _network(source, spec).to(device)
    half = half_precision(device, network.suits_cpu_bfloat16) if config.train.precision == "mixed" else None
    store = FeatureStore(network, feature_folder(config.data.source), device, half)
    return store.get(len(source.images), source.pixels, progress)


def _network(source: SourceImages, spec: Spec) -> Network:
    recipe = resolve(spec.config.recipe, train_images=len(source.images))
    name = recipe.model.name
    size = source.cache.size
    # The classifier is never used, and a pretrained model brings its own mean and deviation.
    shape = DataSpec(source.channels, size, 2, [], [])
    with on_disk(pretrained_weights(spec, print)) as files:
        try:
            network = Network(recipe, shape, files)
        except (AssertionError, RuntimeError, TypeError) as error:
            raise BadInput(
                f"model.name: {name} cannot be built for images of {size[0]}x{size[1]}: {first_line(error)}\n"
                "Check data.image_size and model.args, or choose another model."
            ) from None
    if not can_probe(network):
        raise BadInput(f"model.name: the classifier of {name} is not one linear layer. Choose another model.")
    return network
