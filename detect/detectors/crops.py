"""Endless small crops, clean and perturbed, from a few large images and their examples. They cost no pass."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.transforms.variations import VARIATIONS, vary
from traso.seeds import generator
from traso.threats import round_to_bytes

SIDE = 32
_GRID = 8  # of the crops' corners, which keeps a perturbation in step with the model's strides
_KEPT, _EACH_CLASS = 2048, 32
# Shares of a batch's crops: made busier; clean ones that get noise; perturbed ones on another picture than their own.
_BUSY, _NOISY, _MOVED = 0.35, 0.3, 0.6


def crop_batches(fitting: Fitting, examples: Examples, *, variation: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield as many clean crops as perturbed ones, on the CPU."""
    random, images, is_8_bit = generator(fitting.seed, "crops"), fitting.images, fitting.is_8_bit
    pictures = _crops(images, *_places(images, _KEPT, random))
    if variation:
        kinds = [kind for kind in VARIATIONS if kind != "noise"]
        for kind, some in zip(kinds, pictures[: _KEPT // 2].tensor_split(len(kinds)), strict=True):
            some.copy_(vary(some, kind, fitting.seed))
    halved = F.interpolate(images.cpu(), scale_factor=0.5, mode="bicubic", antialias=True)
    finer = _crops(halved, *_places(halved, _KEPT // 2, random))
    scenery = torch.cat([finer, pictures[::2]])
    sources, perturbations = _perturbed_crops(images, examples, random)
    moved, noisy = round(_MOVED * _EACH_CLASS), round(_NOISY * _EACH_CLASS) if variation else 0
    least, most = (level / 255 for level in VARIATIONS["noise"].strengths)
    while True:
        clean = _backgrounds(pictures, scenery, _EACH_CLASS, random)
        noise = torch.randn(noisy, *clean.shape[1:], generator=random) * _uniform(noisy, least, most, random)
        clean[torch.randperm(_EACH_CLASS, generator=random)[:noisy]] += noise
        rows = torch.randint(len(sources), (_EACH_CLASS,), generator=random)
        weaker = perturbations[rows[:moved]] * 2 ** _uniform(moved, -1, 0, random)
        on_others = _backgrounds(pictures, scenery, moved, random) + weaker
        perturbed = torch.cat([on_others, sources[rows[moved:]] + perturbations[rows[moved:]]])
        clean, perturbed = clean.clamp(0, 1), perturbed.clamp(0, 1)
        yield (round_to_bytes(clean), round_to_bytes(perturbed)) if is_8_bit else (clean, perturbed)


def _perturbed_crops(images: Tensor, examples: Examples, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Crops of the examples' sources, and what the attacks added there. A sparse attack leaves most crops alone."""
    rows, tops, lefts = _places(examples.images, 2 * _KEPT, random)
    sources = _crops(images, examples.sources[rows], tops, lefts)
    perturbations = _crops(examples.images, rows, tops, lefts) - sources
    touched = perturbations.flatten(1).any(1)
    return (sources[touched], perturbations[touched]) if touched.any() else (sources, perturbations)


def _backgrounds(pictures: Tensor, scenery: Tensor, count: int, random: torch.Generator) -> Tensor:
    """Draw clean crops. Some get other colours and more contrast.

    A few images hold few fine, colourful patterns. A new image that has one would look perturbed, and among the
    calibration images it would set the threshold.
    """
    busy, channels = round(_BUSY * count), pictures.shape[1]
    chosen = scenery[torch.randint(len(scenery), (busy,), generator=random)]
    means = chosen.mean((2, 3), keepdim=True)
    mixing = torch.eye(channels) + torch.randn(busy, channels, channels, generator=random) / 2
    detail = (mixing @ (chosen - means).flatten(2)).view_as(chosen) * 2 ** _uniform(busy, -0.5, 1.5, random)
    recoloured = (detail + means[:, torch.randperm(channels, generator=random)]).clamp(0, 1)
    crops = torch.cat([recoloured, pictures[torch.randint(len(pictures), (count - busy,), generator=random)]])
    flipped, transposed = torch.randint(2, (2,), generator=random).tolist()
    crops = crops.flip(3) if flipped else crops
    return crops.mT.contiguous() if transposed else crops


def _places(images: Tensor, count: int, random: torch.Generator) -> list[Tensor]:
    """Draw the crops' images, and their corners on the grid."""
    choices = (len(images), *((side - SIDE) // _GRID + 1 for side in images.shape[2:]))
    return [torch.randint(limit, (count,), generator=random) for limit in choices]


def _crops(images: Tensor, rows: Tensor, tops: Tensor, lefts: Tensor) -> Tensor:
    return images.unfold(2, SIDE, _GRID).unfold(3, SIDE, _GRID)[rows, :, tops, lefts].cpu().contiguous()


def _uniform(count: int, low: float, high: float, random: torch.Generator) -> Tensor:
    return torch.empty(count, 1, 1, 1).uniform_(low, high, generator=random)
