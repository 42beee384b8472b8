import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as reference

from spotsweep.spec.recipe import Augment
from spotsweep.training.augment import apply, draw_params, warp_matrices
from spotsweep.training.images import to_float

SIZES = st.sampled_from([(12, 12), (9, 16), (20, 7)])


def batch(size=(9, 16), channels=3, count=2):
    return to_float(torch.randint(256, (count, *size, channels), generator=torch.manual_seed(0), dtype=torch.uint8))


def applied(images, **params):
    return apply(images.clone(), {kind: torch.as_tensor(values) for kind, values in params.items()})


@given(
    SIZES,
    st.sampled_from([1, 3]),
    st.booleans(),
    st.booleans(),
    st.integers(-3, 3),
    st.integers(-3, 3),
    st.floats(-180, 180),
    st.floats(-30, 30),
    st.floats(0.6, 1.4),
)
def test_a_warp_agrees_with_torchvision(size, channels, flip, vflip, x, y, angle, shear, scale):
    images = expected = batch(size, channels)
    values = {
        "flip": flip,
        "vflip": vflip,
        "shift_x": x,
        "shift_y": y,
        "rotate_deg": angle,
        "shear_deg": shear,
        "scale": scale,
    }
    warp = warp_matrices(size, **{key: np.full(2, value) for key, value in values.items()}).astype(np.float32)
    expected = reference.horizontal_flip(expected) if flip else expected
    expected = reference.vertical_flip(expected) if vflip else expected
    expected = reference.affine(expected, angle, [x, y], scale, [shear, 0], InterpolationMode.BILINEAR)
    torch.testing.assert_close(applied(images, warp=warp), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "flipped"), [("flip", reference.horizontal_flip), ("vflip", reference.vertical_flip)])
def test_each_image_is_flipped_by_itself(kind, flipped):
    images = batch()
    assert torch.equal(applied(images, **{kind: [True, False]}), torch.stack([flipped(images[0]), images[1]]))


@pytest.mark.parametrize(("kind", "channels"), [("brightness", 3), ("contrast", 3), ("contrast", 1), ("saturation", 3)])
def test_colour_changes_agree_with_torchvision(kind, channels):
    images, factors = batch(channels=channels), [0.6, 1.5]
    expected = [
        getattr(reference, f"adjust_{kind}")(image, factor) for image, factor in zip(images, factors, strict=True)
    ]
    torch.testing.assert_close(applied(images, **{kind: factors}), torch.stack(expected))


def test_erasing_agrees_with_torchvision():
    images = batch()
    expected = torch.stack([reference.erase(images[0], 1, 2, 3, 9, torch.tensor(0.0)), images[1]])
    assert torch.equal(applied(images, erase=[[1.0, 2, 4, 11], [0, 0, 0, 0]]), expected)


@pytest.mark.parametrize("settings", [{"mixup": 0.5}, {"cutmix": 1}, {"mixup": 0.5, "cutmix": 1}])
def test_a_mixed_image_has_as_much_of_itself_as_its_label(settings):
    images = (torch.arange(40) % 2).view(-1, 1, 1, 1).expand(-1, 1, 9, 16).float()
    params = draw_params(Augment(**settings), 40, (9, 16), seed=0)
    own = 1 - (applied(images, **params) - images).abs().mean((1, 2, 3))
    assert own.numpy() == pytest.approx(params["lam"], abs=1e-5)
    assert own.min() < 0.5


def test_each_image_draws_its_own_values_within_the_limits():
    params = draw_params(Augment(flip=True, brightness=0.2, erase=0.25), 4000, (20, 20), seed=0)
    areas = (params["erase"][:, 2:] - params["erase"][:, :2]).prod(1) / 400
    assert (params["flip"].mean(), (areas > 0).mean()) == pytest.approx((0.5, 0.25), abs=0.03)
    assert (params["brightness"].min(), params["brightness"].max()) == pytest.approx((0.8, 1.2), abs=0.01)
    assert areas.max() < 0.37 and params["erase"].min() >= 0 and params["erase"].max() <= 20


def test_a_crop_lies_within_the_image_and_has_the_area_and_shape_that_were_asked_for():
    warps = draw_params(Augment(crop=0.3, flip=True), 2000, (9, 16), seed=0)["warp"]
    sides = np.abs(warps[:, [0, 1], [0, 1]])
    assert (sides + np.abs(warps[:, :, 2])).max() <= 1 + 1e-6
    assert np.quantile(sides.prod(1), [0, 0.5, 1]) == pytest.approx([0.3, 0.65, 1], abs=0.02)
    assert np.quantile(sides[:, 0] / sides[:, 1], [0, 1]) == pytest.approx([3 / 4, 4 / 3], abs=0.01)
