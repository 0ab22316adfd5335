"""Fixed images, by whose scores a model is recognised later."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from traso.models.outputs import Logits, log_of
from traso.torch_internals.settings import true_float32

_IMAGES, _MOST_SCORES = 4, 16
# As a share of a score and of a typical one. Other processors and library versions stay far below it.
_TOLERANCE = 2e-3
_USUAL_SIDES = (32, 28, 224, 64, 8, 16, 48, 96, 128, 256, 299, 384, 4, 12, 24, 100, 112, 150, 160, 192, 227, 240, 512)


def usual_shapes(channels: Sequence[int] = (3, 1)) -> list[tuple[int, int, int]]:
    """The shapes to try on a model that does not say what it takes, likeliest first."""
    return [(count, side, side) for side in _USUAL_SIDES for count in channels]


def probe_images(shape: Sequence[int]) -> Tensor:
    """Four 8-bit images, from faint to harsh, with patches of several sizes. They are the same on every machine."""
    channels, height, width = shape
    total = torch.zeros(_IMAGES, channels, height, width, dtype=torch.int32)
    for cells, weight in ((2, 3), (7, 3), (61, 2)):
        grid = _noise(cells, _IMAGES * channels * cells**2).view(_IMAGES, channels, cells, cells)
        rows, columns = (torch.arange(side) * cells // side for side in (height, width))
        total += weight * (grid[:, :, rows][:, :, :, columns].int() - 128)
    contrast = torch.tensor([1, 3, 6, 16], dtype=torch.int32).view(-1, 1, 1, 1)
    return (128 + total * contrast // 32).clamp(0, 255).float() / 255


@dataclass(frozen=True)
class Probe:
    shape: tuple[int, ...]
    scores: tuple[tuple[float, ...], ...]  # a row for each probe image, with many classes mixed into a few

    @classmethod
    def of(cls, model: Logits, shape: Sequence[int], device: torch.device | str = "cpu") -> Probe:
        with torch.no_grad(), true_float32(torch.device(device)):
            scores = model.scores(probe_images(shape).to(device)).cpu()
        scores = scores if model.reading.scale == "logits" else log_of(scores)
        # A model may rule a class out by a huge number.
        scores = scores.nan_to_num(0.0, 0.0, 0.0)
        scores = scores.clamp(-(limit := 100 * float(scores.abs().median()) + 1), limit)
        width = scores.shape[1]
        if width > _MOST_SCORES:
            scores = scores @ (_noise(0, width * _MOST_SCORES).view(width, -1) / 128 - 1) / width**0.5
        return cls(tuple(shape), tuple(map(tuple, scores.tolist())))

    def matches(self, other: Probe) -> bool:
        """Whether the scores agree on all images but one: a model that rounds can tip over on another processor."""
        own, others = torch.tensor(self.scores), torch.tensor(other.scores)
        if own.shape != others.shape:
            return False
        allowed = _TOLERANCE * (own.abs() + own.abs().median()) + 1e-6
        return int(((own - others).abs() > allowed).any(1).sum()) <= 1


def _noise(seed: int, count: int) -> Tensor:
    return torch.frombuffer(bytearray(hashlib.shake_128(bytes([seed])).digest(count)), dtype=torch.uint8)
