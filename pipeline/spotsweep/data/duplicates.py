"""Finding the images that have the same pixels at full size, however each was saved."""

from collections.abc import Callable

from spotsweep.data.decoded import DecodedCache, DecodedImage


def find_copies(images: list[DecodedImage], cache: DecodedCache) -> None:
    """Set each image's `key`: the hash of its pixels, or for a JPEG that no other file matches, that of its file.

    A JPEG is decoded at a fraction of its size, which is several times quicker. So it is decoded in full only if it
    may be a copy: if it matches another JPEG once resized, or is as large as an image in another format.
    """
    jpegs = [image for image in images if image.is_jpeg]
    areas = {image.area for image in images if not image.is_jpeg}
    alike_resized = _shared_by_files(jpegs, lambda image: image.resized_hash)
    cache.hash_pixels([image for image in jpegs if image.area in areas or image.resized_hash in alike_resized])
    copied = _shared_by_files(images, lambda image: image.pixel_hash)
    for image in images:
        by_pixels = not image.is_jpeg or image.pixel_hash in copied
        image.key = image.pixel_hash if image.pixel_hash and by_pixels else image.identity


def _shared_by_files(images: list[DecodedImage], value: Callable[[DecodedImage], str | None]) -> set[str | None]:
    """Return the values that files with different bytes have in common."""
    last = {value(image): image.identity for image in images}
    return {value(image) for image in images if last[value(image)] != image.identity}
