"""Noise of a given distribution, from uniform draws in (0, 1)."""

import torch
from torch import Tensor


def normal_quantile(draws: Tensor) -> Tensor:
    return 2**0.5 * (2 * draws - 1).erfinv()


def poisson_quantile(rates: Tensor, draws: Tensor) -> Tensor:
    """Make a Cornish-Fisher guess, which the exact distribution then corrects."""
    normal = normal_quantile(draws)
    counts = (rates + rates.sqrt() * normal + (normal**2 - 1) / 6).round().clamp_min(0)
    for _ in range(2):
        counts = counts - ((counts > 0) & (torch.special.gammaincc(counts.clamp_min(1), rates) >= draws)).float()
    return (counts + (torch.special.gammaincc(counts + 1, rates) < draws)) * (rates > 0)
