"""Decoding a labelled source as a finished model needs it, and finding the images that its sweep has seen."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from spotsweep.data.checks import refuse_too_many
from spotsweep.data.dataset import DataSummary, Manifest
from spotsweep.data.decode import with_channels
from spotsweep.data.decoded import DecodedCache, DecodedImage, Failures, ProgressCallback
from spotsweep.data.duplicates import find_copies
from spotsweep.data.earlier import EarlierSplits, least_held_out
from spotsweep.data.groups import assign_groups
from spotsweep.data.listing import Listing
from spotsweep.tasks.registry import TASKS


@dataclass(frozen=True)
class ListedSource:
    address: str
    listing: Listing


class DecodedSource:
    """These are the readable images of a source, at a model's size."""

    def __init__(
        self, source: ListedSource, cache: DecodedCache, data: DataSummary, progress: ProgressCallback
    ) -> None:
        self.cache = cache
        self.notes = source.listing.notes
        self._channels = data.channels
        images, undecoded = cache.decode(source.listing.items, progress)
        find_copies(images, cache)
        self.images, unscaled = cache.scale(images, data.pixel_range, progress)
        self.unreadable: Failures = sorted(source.listing.unreadable + undecoded + unscaled)

    def pixels(self, image: DecodedImage) -> np.ndarray:
        return with_channels(self.cache.pixels(image), self._channels)


@contextmanager
def decoded_against(
    source: ListedSource,
    data: DataSummary,
    seen: EarlierSplits,
    list_own: Callable[[], ListedSource | None],
    progress: ProgressCallback,
) -> Iterator[tuple[DecodedSource, Manifest]]:
    """Yield a source's images, and a manifest that puts each in the split where the sweep has `seen` it, or in test.

    An image counts as seen if its group or a near-copy was. Near-copies are found only if `list_own` can list the
    sweep's own source, because a sweep folder holds no pixels.
    """
    with ExitStack() as stack:

        def decode(listed: ListedSource) -> DecodedSource:
            cache = stack.enter_context(DecodedCache.open(listed.address, data.size, data.fit))
            return DecodedSource(listed, cache, data, progress)

        decoded = decode(source)
        refuse_too_many(decoded.unreadable, len(decoded.images) + len(decoded.unreadable))
        has_unknown = any(image.identity not in seen.images for image in decoded.images)
        own = list_own() if has_unknown else None
        sources = [decoded, decode(own)] if own else [decoded]
        images = [image for each_source in sources for image in each_source.images]
        assign_groups(images, _Thumbnails(sources), TASKS[data.task].strata)
        yield decoded, _manifest(decoded.images, _seen_splits(images, seen))


class _Thumbnails:
    """Reads each image's thumbnail from the cache of its own source."""

    def __init__(self, sources: list[DecodedSource]) -> None:
        self._caches = {id(image): source.cache for source in sources for image in source.images}

    def thumbnails(self, images: list[DecodedImage]) -> list[np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for cache in {self._caches[id(image)] for image in images}:
            own = [image for image in images if self._caches[id(image)] is cache]
            found.update(zip(map(id, own), cache.thumbnails(own), strict=True))
        return [found[id(image)] for image in images]


def _unit(image: DecodedImage) -> str:
    return image.group or image.key


def _seen_splits(images: list[DecodedImage], seen: EarlierSplits) -> dict[str, str]:
    """Return the least held-out split in which the sweep had anything of each group."""
    splits: dict[str, list[str | None]] = defaultdict(list)
    for image in images:
        splits[_unit(image)] += [seen.images.get(image.identity), seen.groups.get(image.item.group or "")]
    return {unit: least_held_out(found) or "test" for unit, found in splits.items()}


def _manifest(images: list[DecodedImage], splits: dict[str, str]) -> Manifest:
    return Manifest(
        identities=[image.identity for image in images],
        names=[image.item.name for image in images],
        labels=[image.item.label for image in images],
        splits=[splits[_unit(image)] for image in images],
        groups=list(map(_unit, images)),
    )
