"""The noise of a sensor, and bit errors."""

from functools import lru_cache

import torch
from torch import Tensor

from traso.corruptions.draws import Draws
from traso.quantiles import poisson_quantile

_QUANTILES = 256


def gaussian_noise(images: Tensor, draws: Draws, sigma: float) -> Tensor:
    return images + sigma * draws.normal(*images.shape[1:])


def shot_noise(images: Tensor, draws: Draws, photons: float) -> Tensor:
    """Count photons, of which a white pixel gets so many on average."""
    places = (images * 255).round_() * _QUANTILES + (draws.uniform(*images.shape[1:]) * _QUANTILES).floor_()
    return _shot_table(photons).to(images.device)[places.long()]


@lru_cache(maxsize=10)
def _shot_table(photons: float) -> Tensor:
    """Tabulate the outcomes for each of the 256 levels, since a look-up is far cheaper than a Poisson draw."""
    rates, shares = torch.arange(256.0)[:, None] * photons / 255, (torch.arange(_QUANTILES) + 0.5) / _QUANTILES
    return poisson_quantile(rates, shares).flatten() / photons


def impulse_noise(images: Tensor, draws: Draws, share: float) -> Tensor:
    """Set a share of the values, in each channel apart, to black or white."""
    luck = draws.uniform(*images.shape[1:])
    return torch.where(luck < share, luck < share / 2, images)
