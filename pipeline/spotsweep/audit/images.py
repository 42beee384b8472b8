"""Every readable image of a source, including the copies that a sweep would leave out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from spotsweep.data.checks import refuse_too_many
from spotsweep.data.decode import with_channels
from spotsweep.data.decoded import DecodedCache, DecodedImage, Failures, ProgressCallback
from spotsweep.data.duplicates import find_copies
from spotsweep.data.groups import assign_groups
from spotsweep.data.listing import Listing
from spotsweep.data.pixel_range import common_range
from spotsweep.data.prepare import PRETRAINED_SIDE
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data


@dataclass(frozen=True)
class SourceImages:
    """A source's decoded images, in an order that depends on their contents and not on their labels."""

    images: list[DecodedImage]
    unreadable: Failures
    channels: int
    cache: DecodedCache

    def pixels(self, index: int) -> np.ndarray:
        return with_channels(self.cache.pixels(self.images[index]), self.channels)

    def groups(self) -> np.ndarray:
        """Number each image's group. Copies, near-copies and the images of one `data.group_by` group share a number."""
        copies = [f"copies {image.key}" for image in self.images]
        groups = [f"group {image.group or image.key}" for image in self.images]
        names, nodes = np.unique(copies + groups, return_inverse=True)
        first, second = nodes.reshape(2, -1)
        links = coo_array((np.ones(len(first)), (first, second)), shape=(len(names), len(names)))
        _, components = connected_components(links, directed=False)
        return components[first]


@contextmanager
def open_images(listing: Listing, data: Data, progress: ProgressCallback) -> Iterator[SourceImages]:
    """Decode the images as a sweep of pretrained models does, into the same cache."""
    asked = data.image_size or PRETRAINED_SIDE
    size = (asked, asked) if isinstance(asked, int) else asked
    with DecodedCache.open(data.source, size, data.fit) as cache:
        images, undecoded = cache.decode(listing.items, progress)
        find_copies(images, cache)
        assign_groups(images, cache)
        extents = [image.extent for image in images if image.extent]
        images, unscaled = cache.scale(images, common_range(extents) if extents else None, progress)
        unreadable = listing.unreadable + undecoded + unscaled
        refuse_too_many(unreadable, len(listing.items) + len(listing.unreadable))
        if not images:
            raise BadInput("data.source: has no labelled images. Name a source that has some.")
        images.sort(key=lambda image: (image.key, image.item.name))
        yield SourceImages(images, sorted(unreadable), max(image.channels for image in images), cache)
