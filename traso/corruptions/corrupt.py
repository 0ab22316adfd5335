"""Corrupt a batch of images, each at a severity of its own."""

import torch
from torch import Tensor

from traso.corruptions.draws import Draws
from traso.corruptions.table import CORRUPTIONS, SEVERITIES
from traso.threats.threat import round_to_bytes

# Values in work at once. Past this a CPU leaves its cache.
_CPU_VALUES = 1 << 18


def corrupt(images: Tensor, keys: Tensor, kind: str, severities: Tensor, seed: int) -> Tensor:
    """Return float32 NCHW pixels that an 8-bit file could hold, on the device of `images`.

    Args:
        images: NCHW pixels in [0, 1]. Their shorter side chooses the constants.
        keys: A number for each image, which with the seed decides all its draws.
        kind: A key of `CORRUPTIONS`.
        severities: From 1 to 5, for each image.
        seed: Another gives other noise, weather and directions.
    """
    corruption, side, corrupted = CORRUPTIONS[kind], min(images.shape[2:]), torch.empty_like(images)
    at_once = max(1, _CPU_VALUES // images[0].numel()) if images.is_cpu else len(images)
    for severity in severities.unique().tolist():
        constants = {name: constant.at(side, severity) for name, constant in corruption.constants.items()}
        for rows in (severities == severity).nonzero()[:, 0].split(at_once):
            draws = Draws.of(keys[rows], images.device, seed, kind, severity)
            changed = corruption.apply(round_to_bytes(images[rows]), draws, **constants)
            corrupted[rows] = round_to_bytes(changed.clamp(0, 1))
    return corrupted


def draw_severities(keys: Tensor, seed: int) -> Tensor:
    """Give each image a random severity for each kind.

    An image gets every severity equally often, so that its luck in the draw adds little to the variance of the mean.
    """
    places = Draws.of(keys, torch.device("cpu"), seed, "severities").uniform(len(CORRUPTIONS)).argsort(stable=True)
    return torch.tensor(SEVERITIES)[places % len(SEVERITIES)]
