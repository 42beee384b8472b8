"""Finding the images that are the same picture, recompressed, resized or slightly brightened.

As in a perceptual hash, a thumbnail is described by its lowest cosine frequencies. Locality-sensitive hashing
(Charikar, 2002) proposes pairs with similar descriptors in about linear time, and their thumbnails then decide.
"""

from collections import defaultdict
from functools import cache
from typing import Protocol

import numpy as np
from PIL import Image

from spotsweep.data.decoded import DecodedImage
from spotsweep.data.thumbnails import SIDE

FREQUENCIES = 12  # Along each side.
LEAST_SIMILARITY = 0.96  # The cosine between two descriptors.
# A smooth image has little but noise in its higher frequencies. It needs less, if the lowest ones agree closely.
SMOOTH_SIMILARITY = 0.88
SMOOTH_COARSE_SIMILARITY = 0.99
CHUNK = 4096  # Images or pairs that are handled at once.

COARSE = 32  # The search uses only this many of the lowest frequencies, which altering an image changes least.
ORDERINGS = 8
HASH_BITS = 32
BLOCK = 64  # An image is compared with the others in its block of each ordering.

# What may be left of the difference between two thumbnails, as a root mean square in grey levels, is the largest of:
ROUNDING = 1.0
SHARE_OF_CONTRAST = 0.06
ARTEFACTS = 14.0  # At 32 pixels or fewer. Those of compression average out in the thumbnail of a larger image.
SPOT = 7  # One pixel may differ by this many times as much. More is a real difference, such as a defect.
MOST_BRIGHTENING = 64  # Grey levels, on average.
CLIPPED = 250  # Brightening may have clipped a pixel that is above this.


class HasThumbnails(Protocol):
    def thumbnails(self, images: list[DecodedImage]) -> list[np.ndarray]: ...


def find_near_copies(images: list[DecodedImage], decoded: HasThumbnails) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of indices, and the cosine distance of each.

    There are enough pairs to connect each image with its near-copies, and at most a few for each image.
    """
    descriptors = np.empty((len(images), FREQUENCIES**2 - 1), np.float32)
    for chunk in _chunks(np.argsort([image.row for image in images])):  # The cache is quickest to read in order.
        descriptors[chunk] = _describe(decoded.thumbnails([images[index] for index in chunk.tolist()]))
    coarse = _unit_length(descriptors[:, :COARSE])
    pairs = _candidate_pairs(coarse)
    similarities = _similarities(descriptors, pairs)
    is_smooth_copy = (_similarities(coarse, pairs) >= SMOOTH_COARSE_SIMILARITY) & (similarities >= SMOOTH_SIMILARITY)
    similar = np.flatnonzero((similarities >= LEAST_SIMILARITY) | is_smooth_copy)
    confirmed = [row for row in similar if _match(images[pairs[row, 0]], images[pairs[row, 1]], decoded)]
    return pairs[confirmed], (1 - similarities[confirmed]).clip(min=0)


def _chunks(array: np.ndarray) -> list[np.ndarray]:
    return np.split(array, range(CHUNK, len(array), CHUNK))


def _describe(thumbnails: list[np.ndarray]) -> np.ndarray:
    """Return unit vectors that brightness and contrast do not change, with the lowest frequencies first.

    Weighting by frequency and taking roots gives fine detail as much say as the outline, which similar images share.
    """
    by_shape = defaultdict(list)
    for index, thumbnail in enumerate(thumbnails):
        by_shape[thumbnail.shape].append(index)
    spectra = np.empty((len(thumbnails), FREQUENCIES, FREQUENCIES), np.float32)
    for (height, width), indices in by_shape.items():
        pixels = np.array([thumbnails[index] for index in indices]).astype(np.float32)
        pixels -= pixels[:, :1, :1].copy()  # So that a flat image has a descriptor of zeros, and matches nothing.
        spectra[indices] = _cosines(height) @ pixels @ _cosines(width).T
    frequencies = np.hypot(*np.indices((FREQUENCIES, FREQUENCIES), np.float32)).ravel()
    order = np.argsort(frequencies, kind="stable")[1:]
    weighted = spectra.reshape(len(spectra), -1).take(order, axis=1) * frequencies[order]
    return _unit_length(np.copysign(np.sqrt(np.abs(weighted)), weighted))


@cache
def _cosines(length: int) -> np.ndarray:
    """Return the lowest rows of the discrete cosine transform. Those that so few pixels cannot hold are zero."""
    frequencies = np.arange(FREQUENCIES)[:, None]
    rows = np.cos(np.pi * frequencies * (np.arange(length) + 0.5) / length)
    return np.where(frequencies < length, rows, 0).astype(np.float32)


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(lengths, 1e-9)[:, None]


def _similarities(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return np.concatenate([np.einsum("ij,ij->i", *vectors[chunk.T]) for chunk in _chunks(pairs)])


def _candidate_pairs(coarse: np.ndarray) -> np.ndarray:
    """Order the vectors by several random-hyperplane hashes, and pair those that are near each other in one."""
    centred = coarse - coarse.mean(0)
    random = np.random.default_rng(0)
    found = []
    for _ in range(ORDERINGS):
        bits = centred @ random.standard_normal((COARSE, HASH_BITS), np.float32) > 0
        hashes = np.packbits(bits, axis=1).view(">u4").ravel()
        found.append(_nearest_in_blocks(coarse, np.argsort(hashes, kind="stable")))
    codes = np.unique(np.sort(np.concatenate(found), axis=1) @ [len(coarse), 1])  # Quicker than unique rows.
    return np.column_stack(np.divmod(codes, len(coarse)))


def _nearest_in_blocks(vectors: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Pair each vector with the most similar one after it in its block, if they are similar enough."""
    later = np.triu(np.ones((BLOCK, BLOCK), np.float32), 1)
    pairs = []
    for indices in _chunks(order):
        blocks = np.pad(vectors[indices], [(0, -len(indices) % BLOCK), (0, 0)]).reshape(-1, BLOCK, COARSE)
        similarities = (blocks @ blocks.transpose(0, 2, 1).copy() * later).reshape(-1, BLOCK)
        nearest = similarities.argmax(1)
        rows = np.flatnonzero(similarities[np.arange(len(nearest)), nearest] >= LEAST_SIMILARITY)
        pairs.append(indices[np.column_stack([rows, rows - rows % BLOCK + nearest[rows]])])
    return np.concatenate(pairs)


def _match(first: DecodedImage, second: DecodedImage, decoded: HasThumbnails) -> bool:
    """Whether the two thumbnails differ by no more than brightness, contrast and what compression leaves."""
    thumbnails = decoded.thumbnails([first, second])
    short_side = min(first.short_side, second.short_side)
    height, width = map(min, thumbnails[0].shape, thumbnails[1].shape)
    if first.short_side != second.short_side and short_side < 2 * SIDE:  # Resizing has blurred the finest detail.
        height, width = (height + 1) // 2, (width + 1) // 2
    darker, brighter = sorted((_as_vector(thumbnail, height, width) for thumbnail in thumbnails), key=np.sum)
    if brighter.mean() - darker.mean() > MOST_BRIGHTENING:
        return False
    artefacts = ARTEFACTS * min(1, SIDE / short_side) ** 1.25
    tolerance = max(ROUNDING, SHARE_OF_CONTRAST * darker.std(), artefacts)
    residuals = brighter - _brightened_to_fit(darker, brighter)
    return residuals @ residuals <= len(residuals) * tolerance**2 and np.abs(residuals).max() <= SPOT * tolerance


def _as_vector(thumbnail: np.ndarray, height: int, width: int) -> np.ndarray:
    if thumbnail.shape != (height, width):
        thumbnail = np.asarray(Image.fromarray(thumbnail).resize((width, height), Image.Resampling.BICUBIC))
    return thumbnail.ravel().astype(float)


def _brightened_to_fit(darker: np.ndarray, brighter: np.ndarray) -> np.ndarray:
    """Apply the gain and the offset that fit the unclipped pixels best, by least squares."""
    unclipped = (brighter <= CLIPPED) & (darker > 255 - CLIPPED)
    if np.count_nonzero(unclipped) < len(unclipped) / 4:  # Such as a drawing in black and white.
        unclipped[:] = True
    x = darker[unclipped]
    y = brighter[unclipped]
    centred = x - x.mean()
    gain = centred @ y / max(centred @ centred, 1e-9)
    return (y.mean() + gain * (darker - x.mean())).clip(0, 255)
