"""Augmenting whole batches, with each image's parameters drawn ahead for the whole epoch."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spotsweep.spec.recipe import Augment

TIMM_CROP = 0.08  # The smallest share of the area in its random resized crop.

AugmentParams = dict[str, np.ndarray]


def draw_params(augment: Augment, count: int, size: tuple[int, int], seed: int) -> AugmentParams:
    """Draw the augmentation parameters of `count` images.

    Each kind has its own random stream, so that trials differ only where their settings do.
    """

    def stream(kind: str) -> np.random.Generator:
        return np.random.default_rng([seed, *kind.encode()])

    def uniform(kind: str, largest: float) -> np.ndarray:
        return stream(kind).uniform(-largest, largest, count) if largest else np.zeros(count)

    params = {kind: stream(kind).random(count) < 0.5 for kind in ("flip", "vflip") if getattr(augment, kind)}
    if augment.shift or augment.rotate_deg or augment.shear_deg or augment.zoom or augment.crop:
        params["warp"] = warp_matrices(
            size,
            flip=params.pop("flip", np.zeros(count, bool)),
            vflip=params.pop("vflip", np.zeros(count, bool)),
            shift_x=np.rint(uniform("x", augment.shift * size[1])),
            shift_y=np.rint(uniform("y", augment.shift * size[0])),
            rotate_deg=uniform("rotate", augment.rotate_deg),
            shear_deg=uniform("shear", augment.shear_deg),
            scale=1 + uniform("zoom", augment.zoom),
        )
    if augment.crop:
        smallest_area = TIMM_CROP if augment.crop is True else augment.crop
        params["warp"] = _within_crops(params["warp"], smallest_area, stream("crop"))
    for kind in ("brightness", "contrast", "saturation"):
        if largest := getattr(augment, kind):
            params[kind] = 1 + uniform(kind, largest)
    if augment.erase:
        random = stream("erase")
        area = random.uniform(0.02, 0.33, count) * (random.random(count) < augment.erase)
        aspect = np.exp(random.uniform(-1.2, 1.2, count))
        params["erase"] = _draw_boxes(size, area, aspect, random)
    if augment.mixup or augment.cutmix:
        params |= _draw_mixes(augment, count, size, stream("mix"))
    return {kind: values.astype(np.float32) if values.dtype == float else values for kind, values in params.items()}


def warp_matrices(
    size: tuple[int, int],
    *,
    flip: np.ndarray,
    vflip: np.ndarray,
    shift_x: np.ndarray,
    shift_y: np.ndarray,
    rotate_deg: np.ndarray,
    shear_deg: np.ndarray,
    scale: np.ndarray,
) -> np.ndarray:
    """Return each image's matrix for `affine_grid`.

    It is the inverse of a flip, then a shear, rotation and zoom about the centre, then a shift.
    """
    cos = np.cos(np.radians(rotate_deg))
    sin = np.sin(np.radians(rotate_deg))
    tan = np.tan(np.radians(shear_deg))
    inverse = np.array([[cos - sin * tan, cos * tan + sin], [-sin, cos]]) / scale
    inverse *= np.where([flip, vflip], -1, 1)[:, None]
    half = np.array([size[1], size[0]])[:, None] / 2
    offset = -(inverse * [shift_x, shift_y]).sum(1, keepdims=True)
    matrices = np.concatenate([inverse * half, offset], 1) / half[:, None]
    return np.ascontiguousarray(matrices.transpose(2, 0, 1))


def _within_crops(warps: np.ndarray, smallest_area: float, random: np.random.Generator) -> np.ndarray:
    """Make each warp act on a random crop, whose aspect ratio is within 4:3 of the image's."""
    area = random.uniform(smallest_area, 1, len(warps))
    aspect = (4 / 3) ** random.uniform(-1, 1, len(warps))
    aspect = aspect.clip(area, 1 / area)  # So that the crop fits.
    sides = np.sqrt([area * aspect, area / aspect]).T
    cropped = warps * sides[:, :, None]
    cropped[:, :, 2] += (1 - sides) * random.uniform(-1, 1, sides.shape)
    return cropped


def _draw_boxes(size: tuple[int, int], area: np.ndarray, aspect: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return the top, left, bottom and right of random boxes that lie within the image."""
    relative_sides = np.sqrt([area * aspect, area / aspect]).T.clip(max=1)
    sides = np.rint(relative_sides * size)
    corner = np.floor(random.random(sides.shape) * (size - sides + 1))
    return np.concatenate([corner, corner + sides], 1)


def _draw_mixes(augment: Augment, count: int, size: tuple[int, int], random: np.random.Generator) -> AugmentParams:
    """Each image mixes with the one before it in its batch. `lam` is the share that comes from the image itself."""
    cutmix_probability = 0.0
    if augment.cutmix:
        cutmix_probability = 0.5 if augment.mixup else 1.0
    is_cutmix = random.random(count) < cutmix_probability
    alpha = np.where(is_cutmix, augment.cutmix, augment.mixup)
    lam = random.beta(alpha, alpha)
    params = {"lam": lam}
    if augment.mixup:
        params["mixup"] = np.where(is_cutmix, 1.0, lam)
    if augment.cutmix:
        boxes = _draw_boxes(size, (1 - lam) * is_cutmix, np.ones(count), random)
        pasted_share = (boxes[:, 2:] - boxes[:, :2]).prod(1) / np.prod(size)
        params["cutmix"] = boxes
        params["lam"] = np.where(is_cutmix, 1 - pasted_share, lam)
    return params


def apply(images: Tensor, params: dict[str, Tensor]) -> Tensor:
    """Augment (image, channel, height, width) values from 0 to 1."""

    def per_image(kind: str) -> Tensor:
        return params[kind].view(-1, 1, 1, 1)

    for kind, axis in (("flip", 3), ("vflip", 2)):
        if kind in params:
            images = torch.where(per_image(kind), images.flip(axis), images)
    if "warp" in params:
        grid = params["warp"].flatten(1) @ _grid_basis(*images.shape[2:], images.device)
        images = F.grid_sample(images, grid.view(len(images), *images.shape[2:], 2), align_corners=False)
    if "brightness" in params:
        images = (images * per_image("brightness")).clamp_(max=1)
    if "contrast" in params:
        mean_grey = _grey(images).mean((1, 2, 3), keepdim=True)
        images = mean_grey.lerp(images, per_image("contrast")).clamp_(0, 1)
    if "saturation" in params:
        images = _grey(images).lerp(images, per_image("saturation")).clamp_(0, 1)
    if "erase" in params:
        images = images.masked_fill(_inside(params["erase"], images), 0)
    if "lam" in params:
        others = images.roll(1, 0)
        if "mixup" in params:
            images = others.lerp(images, per_image("mixup"))
        if "cutmix" in params:
            images = torch.where(_inside(params["cutmix"], images), others, images)
    return images


@cache
def _grid_basis(height: int, width: int, device: torch.device) -> Tensor:
    """`affine_grid` is linear in a warp's six numbers. As one matrix product it is many times quicker."""
    return F.affine_grid(torch.eye(6).view(6, 2, 3), [6, 1, height, width], align_corners=False).flatten(1).to(device)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _inside(boxes: Tensor, images: Tensor) -> Tensor:
    """Return a mask of the pixels that lie inside each image's box."""
    top, left, bottom, right = boxes.view(-1, 4, 1, 1).split(1, 1)
    rows = torch.arange(images.shape[2], device=images.device)[:, None]
    columns = torch.arange(images.shape[3], device=images.device)
    return ((top <= rows) & (rows < bottom)) & ((left <= columns) & (columns < right))
