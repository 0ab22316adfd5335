"""A small network that finds a perturbation's grain in a large image.

It judges each place by the power in learnt bands, and also learns which places to trust: a busy one says little.
An image has hundreds of places, so a few images teach it more than a summary of each could.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.detect.detectors.learning import Arrays
from traso.detect.detectors.spectra import ROUNDING_POWER, block_covariance
from traso.seeds import generator

_BANDS, _HIDDEN, _STRIDE = 24, 32, 4
# Each layer's inputs and outputs. The last gives a place's verdict and its weight.
_LAYERS = {"first": (_BANDS, _HIDDEN), "second": (_HIDDEN, _HIDDEN), "last": (_HIDDEN, 2)}
_STEPS, _WARM_UP, _RATE = 400, 20, 0.01


def grain_signal(images: Tensor, network: Mapping[str, Tensor]) -> Tensor:
    """One column, with the log-odds that each image is perturbed."""
    return _log_odds(images, {name: array.to(images) for name, array in network.items()})[:, None].cpu().double()


@torch.enable_grad()
def fit_grain(batches: Iterator[tuple[Tensor, Tensor]], clean: Tensor, matched: Tensor, seed: int) -> Arrays:
    """Fit the network on batches of clean and of perturbed crops.

    Its filters are mixtures of the `matched` ones, which are first made equally strong on the `clean` images. In
    terms of pixels, every step would be spent on the picture's own strong bands.
    """
    random, basis = generator(seed, "grain"), matched.flatten(1)
    strengths = ((basis @ block_covariance(clean, matched.shape[-1], 1).float()) * basis).sum(1).clamp_min(1e-6).sqrt()
    basis = basis * (strengths.min() / strengths)[:, None]
    # The start favours the first filters, which pass most of a perturbation.
    starts = (torch.linspace(0, 1, 2 * _BANDS) ** 1.5 * 0.8 * len(basis)).long().maximum(torch.arange(2 * _BANDS))
    mixtures = F.one_hot(starts, len(basis)) + 0.02 * torch.randn(len(starts), len(basis), generator=random)
    layers = {}
    for name, (inputs, outputs) in _LAYERS.items():
        layers[name] = torch.randn(outputs, inputs, generator=random) / (3 * inputs) ** 0.5
        layers[f"{name}_bias"] = torch.zeros(outputs)

    def network() -> Arrays:
        return layers | {"filters": F.normalize(mixtures @ basis).view(-1, *matched.shape[1:])}

    optimizer = torch.optim.AdamW([array.requires_grad_() for array in (mixtures, *layers.values())])
    for step, (benign, perturbed) in enumerate(islice(batches, _STEPS)):
        optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / _WARM_UP, 1) * (1 - step / _STEPS)
        optimizer.zero_grad()
        odds = _log_odds(torch.cat([benign, perturbed]), network())
        F.binary_cross_entropy_with_logits(odds, (torch.arange(len(odds)) >= len(benign)).float()).backward()
        optimizer.step()
    return {name: array.detach() for name, array in network().items()}


def _log_odds(images: Tensor, network: Mapping[str, Tensor]) -> Tensor:
    def layer(name: str, values: Tensor) -> Tensor:
        return F.linear(values, network[name], network[f"{name}_bias"])

    pixels = (255 * images - 128).contiguous(memory_format=torch.channels_last)
    powers = F.conv2d(pixels, network["filters"], stride=_STRIDE).square().permute(0, 2, 3, 1)
    # A band has two filters, and a place has two by two blocks.
    powers = powers[..., :_BANDS] + powers[..., _BANDS:]
    powers = powers[:, 1:] + powers[:, :-1]
    levels = ((powers[:, :, 1:] + powers[:, :, :-1]).flatten(1, 2) / 8 + ROUNDING_POWER).log()
    # The spectrum's shape matters more than its height.
    levels = levels - 0.7 * levels.mean(2, keepdim=True) - 0.3
    verdicts, trust = layer("last", layer("second", layer("first", levels).relu()).relu()).unbind(2)
    return (verdicts * F.logsigmoid(trust).softmax(1)).sum(1)
