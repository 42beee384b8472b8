"""Augmenting whole batches, with each image's values drawn ahead for the whole epoch."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spotsweep.spec.recipe import Augment

AugmentParams = dict[str, np.ndarray]


def draw_params(augment: Augment, count: int, size: tuple[int, int], seed: int) -> AugmentParams:
    """Values for `count` images. Each kind has its own stream, so that trials differ only where their settings do."""

    def stream(kind: str) -> np.random.Generator:
        return np.random.default_rng([seed, *kind.encode()])

    def within(kind: str, largest: float) -> np.ndarray:
        return stream(kind).uniform(-largest, largest, count) if largest else np.zeros(count)

    params = {kind: stream(kind).random(count) < 0.5 for kind in ("flip", "vflip") if getattr(augment, kind)}
    if augment.shift or augment.rotate_deg or augment.shear_deg or augment.zoom:
        params["warp"] = warps(
            size,
            flip=params.pop("flip", np.zeros(count, bool)),
            vflip=params.pop("vflip", np.zeros(count, bool)),
            shift_x=np.rint(within("x", augment.shift * size[1])),
            shift_y=np.rint(within("y", augment.shift * size[0])),
            rotate_deg=within("rotate", augment.rotate_deg),
            shear_deg=within("shear", augment.shear_deg),
            scale=1 + within("zoom", augment.zoom),
        )
    for kind in ("brightness", "contrast", "saturation"):
        if largest := getattr(augment, kind):
            params[kind] = 1 + within(kind, largest)
    if augment.erase:
        random = stream("erase")
        area = random.uniform(0.02, 0.33, count) * (random.random(count) < augment.erase)
        params["erase"] = _boxes(size, area, np.exp(random.uniform(-1.2, 1.2, count)), random)
    if augment.mixup or augment.cutmix:
        params |= _mixes(augment, count, size, stream("mix"))
    return {kind: values.astype(np.float32) if values.dtype == float else values for kind, values in params.items()}


def warps(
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
    """For `affine_grid`: the inverse of a flip, then a shear, rotation and zoom about the centre, then a shift."""
    cos, sin, tan = np.cos(np.radians(rotate_deg)), np.sin(np.radians(rotate_deg)), np.tan(np.radians(shear_deg))
    inverse = np.array([[cos - sin * tan, cos * tan + sin], [-sin, cos]]) / scale
    inverse *= np.where([flip, vflip], -1, 1)[:, None]
    half = np.array([size[1], size[0]])[:, None] / 2
    offset = -(inverse * [shift_x, shift_y]).sum(1, keepdims=True)
    return np.ascontiguousarray((np.concatenate([inverse * half, offset], 1) / half[:, None]).transpose(2, 0, 1))


def _boxes(size: tuple[int, int], area: np.ndarray, aspect: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Top, left, bottom and right of boxes that lie within the image."""
    sides = np.rint(np.sqrt([area * aspect, area / aspect]).T.clip(max=1) * size)
    corner = np.floor(random.random(sides.shape) * (size - sides + 1))
    return np.concatenate([corner, corner + sides], 1)


def _mixes(augment: Augment, count: int, size: tuple[int, int], random: np.random.Generator) -> AugmentParams:
    """Each image mixes with the one before it in its batch. `lam` is the share that is still itself."""
    pastes = random.random(count) < (0.5 if augment.mixup and augment.cutmix else bool(augment.cutmix))
    alpha = np.where(pastes, augment.cutmix, augment.mixup)
    share = random.beta(alpha, alpha)
    params = {"lam": share}
    if augment.mixup:
        params["mixup"] = np.where(pastes, 1.0, share)
    if augment.cutmix:
        boxes = params["cutmix"] = _boxes(size, (1 - share) * pastes, np.ones(count), random)
        params["lam"] = np.where(pastes, 1 - (boxes[:, 2:] - boxes[:, :2]).prod(1) / np.prod(size), share)
    return params


def apply(images: Tensor, params: dict[str, Tensor]) -> Tensor:
    """Augment (image, channel, height, width) values from 0 to 1."""

    def each(kind: str) -> Tensor:
        return params[kind].view(-1, 1, 1, 1)

    for kind, axis in (("flip", 3), ("vflip", 2)):
        if kind in params:
            images = torch.where(each(kind), images.flip(axis), images)
    if "warp" in params:
        grid = params["warp"].flatten(1) @ _grid_basis(*images.shape[2:], images.device)
        images = F.grid_sample(images, grid.view(len(images), *images.shape[2:], 2), align_corners=False)
    if "brightness" in params:
        images = (images * each("brightness")).clamp_(max=1)
    if "contrast" in params:
        images = _grey(images).mean((1, 2, 3), keepdim=True).lerp(images, each("contrast")).clamp_(0, 1)
    if "saturation" in params:
        images = _grey(images).lerp(images, each("saturation")).clamp_(0, 1)
    if "erase" in params:
        images = images.masked_fill(_inside(params["erase"], images), 0)
    if "lam" in params:
        others = images.roll(1, 0)
        if "mixup" in params:
            images = others.lerp(images, each("mixup"))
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
    top, left, bottom, right = boxes.view(-1, 4, 1, 1).split(1, 1)
    rows = torch.arange(images.shape[2], device=images.device)[:, None]
    columns = torch.arange(images.shape[3], device=images.device)
    return ((top <= rows) & (rows < bottom)) & ((left <= columns) & (columns < right))
