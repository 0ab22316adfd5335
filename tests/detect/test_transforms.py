import numpy as np
import pytest
import torch
from scipy import fft, ndimage, stats

from traso import InputError
from traso.detect.transforms.noise import uniform_from
from traso.detect.transforms.table import KINDS, Transform, candidates, logits_under, parse_transforms

IMAGES = torch.randint(256, (4, 3, 9, 13), generator=torch.Generator().manual_seed(0)) / 255
EVERY = [f"{name}:{variant}".rstrip(":") for name, kind in KINDS.items() for variant in kind.variants]


def planes(function):
    return np.array([[function(plane) for plane in image] for image in IMAGES.double().numpy()])


def warp(matrix):
    centre = (np.array(IMAGES.shape[2:]) - 1) / 2
    return planes(
        lambda p: ndimage.affine_transform(p, matrix, centre - matrix @ centre, order=1, mode="grid-constant")
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("smooth", planes(lambda p: ndimage.maximum_filter(p, 3, mode="nearest"))),
        ("smooth:minimum:2", planes(lambda p: ndimage.minimum_filter(p, 2, mode="nearest"))),
        ("smooth:median:2", planes(lambda p: ndimage.median_filter(p, 2, mode="nearest"))),
        ("smooth:median", planes(lambda p: ndimage.median_filter(p, 3, mode="nearest"))),
        ("smooth:mean:5", planes(lambda p: ndimage.uniform_filter(p, 5, mode="nearest"))),
        ("smooth:gaussian", planes(lambda p: ndimage.gaussian_filter(p, 0.75, mode="nearest", radius=1))),
        ("bit-depth:1", IMAGES > 0.5),
        ("bit-depth:2", np.round(IMAGES.numpy() * 3) / 3),
        ("translate:4", planes(lambda p: ndimage.shift(p, (4, 0), order=0))),
        ("translate:left", planes(lambda p: ndimage.shift(p, (0, -1), order=0))),
        ("flip", planes(np.fliplr)),
        ("flip:vertical", planes(np.flipud)),
        ("rotate", planes(lambda p: ndimage.rotate(p, -15, reshape=False, order=1, mode="grid-constant"))),
        ("shear", warp(np.array([[1, 0], [0.3, 1]]))),
        ("shear:vertical:-0.2", warp(np.array([[1, -0.2], [0, 1]]))),
        ("scale:1.7", warp(np.eye(2) / 1.7)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_agreement_with_scipy(spec, expected):
    assert np.allclose(Transform.parse(spec)(IMAGES), expected, atol=1e-5)


def test_compression_keeps_the_lowest_frequencies_of_each_block():
    block = 0.4 + 0.2 * IMAGES[:, :, :8, :8]
    before, after = (
        fft.dctn(x.numpy(), axes=(2, 3), norm="ortho") for x in (block, Transform.parse("compress:10/64")(block))
    )
    assert np.allclose(after, before * (np.add.outer(range(8), range(8)) <= 3), atol=1e-5)


@pytest.mark.parametrize(
    ("variant", "spread"),
    [("gaussian", 0.1), ("speckle", 0.05), ("poisson", 0.1 * 0.5**0.5), ("salt-pepper", 0.5 * 0.1**0.5)],
)
def test_noise_has_its_stated_size(variant, spread):
    noisy = Transform.parse(f"noise:{variant}:0.1")(torch.full((1, 1, 200, 200), 0.5))
    assert (float(noisy.mean()), float(noisy.std())) == pytest.approx((0.5, spread), rel=0.03)


@pytest.mark.parametrize("transform", [*map(Transform.parse, EVERY), *candidates()], ids=str)
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_changes_in_the_same_way_in_any_batch(transform, channels):
    images = IMAGES[:, :channels]
    changed = transform(images)
    assert changed.shape == images.shape
    assert 0 <= changed.min() <= changed.max() <= 1
    assert not torch.equal(changed, images)
    assert torch.allclose(transform(images[2:3]), changed[2:3], atol=1e-6)
    assert Transform.parse(str(transform)) == transform


@pytest.mark.parametrize(
    "spec", ["blur", "bit-depth:8", "translate:1.5", "flip:3", "noise:pink", "scale:1", "rotate:x", ""]
)
def test_bad_names_are_refused(spec):
    with pytest.raises(InputError):
        Transform.parse(spec)


@pytest.mark.parametrize("rate", [0.3, 4, 50])
def test_poisson_noise_has_poissons_distribution(rate):
    counts = (Transform.parse("noise:poisson:0.1")(torch.full((1, 1, 300, 300), rate / 100)) * 100).round()
    shares = counts.long().flatten().bincount(minlength=101) / counts.numel()
    assert abs(shares.cumsum(0).numpy() - stats.poisson.cdf(range(101), rate)).max() < 0.006


def test_dither_sees_a_kink_and_no_slope():
    def model(images):
        return torch.stack([(images - 0.5).abs().sum((1, 2, 3)), (images * IMAGES[:1]).sum((1, 2, 3))], 1)

    images = torch.stack([torch.full_like(IMAGES[0], level) for level in (0.5, 0.3, 0.001, 1)])
    shifts = logits_under(Transform.parse("dither:0.01"), model, images) - model(images)
    assert shifts.flatten().tolist() == pytest.approx([0.01 * IMAGES[0].numel()] + [0] * 7, abs=1e-4)


def test_degrain_takes_the_same_step_against_faint_and_strong_grain_in_colour():
    board = (torch.arange(9)[:, None] + torch.arange(13)) % 2 * 2 - 1
    tints = torch.tensor([[0.005, 0, 0], [0.2, 0, 0], [0.2, 0.2, 0.2]]).view(3, 3, 1, 1)
    images = 0.5 + tints * board
    steps = (Transform.parse("degrain:0.02")(images) - images)[:, :, 2:-2, 2:-2] * board[2:-2, 2:-2]
    expected = torch.tensor([[-0.02, 0.02, 0.02]] * 2 + [[0, 0, 0]]).view(3, 3, 1, 1)
    assert torch.allclose(steps, expected, atol=1e-4)


def test_a_few_are_joined_by_a_plus():
    assert [str(own) for own in parse_transforms("rotate:+5+flip")] == ["rotate:5", "flip:horizontal"]
    with pytest.raises(InputError):
        parse_transforms("flip+")


def test_noise_is_uniform_and_unrelated_between_neighbours_and_images():
    images = torch.zeros(2, 1, 200, 200).index_fill(0, torch.tensor([1]), 1 / 255)
    first, second = uniform_from(images).flatten(1)
    assert stats.kstest(first, "uniform").statistic < 0.01
    assert torch.stack([first, second, first.roll(1), first.roll(200)]).corrcoef().triu(1).abs().max() < 0.02
