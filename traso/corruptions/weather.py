"""Snow, frost, fog and daylight."""

import cmath
import math

import torch
from torch import Tensor

from traso.corruptions.draws import Draws
from traso.corruptions.filters import enlarged, streak

_LUMA = (0.299, 0.587, 0.114)
# These give frost the brightness, tint and spectrum of the six photographs that the benchmark overlays.
_FROST_LEVEL, _FROST_CONTRAST, _FROST_TINT = (0.32, 0.88), (0.55, 1.4), (-0.13, 0.03, 0.1)
_FROST_CLOUDS, _FROST_RIME, _FROST_FERNS, _CLOUD_SMOOTHNESS = 0.045, 0.075, 0.04, 2
_FERNS, _FERN_LENGTH, _BARBS, _BARB_LENGTH, _BARB_TURN = 60, (0.1, 0.4), 9, 0.35, cmath.rect(1, 0.8)


def snow(
    images: Tensor,
    draws: Draws,
    mean: float,
    spread: float,
    flake: float,
    threshold: float,
    length: float,
    sigma: float,
    kept: float,
) -> Tensor:
    """Whiten the scene, and add streaks of the values of a coarse normal field that pass a threshold."""
    size = images.shape[2:]
    field = enlarged(mean + spread * draws.normal(1, *(math.ceil(side / flake) for side in size)), flake, size)
    flakes = streak(field.clamp(max=1) * (field >= threshold), draws.uniform(low=-135, high=-45), length, sigma)
    whitened = images.maximum(1.5 * _grey(images) + 0.5)
    return kept * images + (1 - kept) * whitened + (flakes + flakes.flip(2, 3))


def frost(images: Tensor, draws: Draws, kept: float, added: float, smoothness: float) -> Tensor:
    """Overlay a frozen pane: cloudy, bluish, with rime and ferns of ice. The benchmark overlays photographs."""
    size = images.shape[2:]
    texture = _FROST_CLOUDS * _standardised(_plasma(draws, size, _CLOUD_SMOOTHNESS))
    texture += _FROST_RIME * _standardised(_plasma(draws, size, smoothness))
    texture += _FROST_FERNS * _standardised(_ferns(draws, size))
    level, contrast = (draws.uniform(1, 1, 1, low=low, high=high) for low, high in (_FROST_LEVEL, _FROST_CONTRAST))
    pane = level + contrast * texture
    if images.shape[1] == len(_FROST_TINT):
        pane = pane + draws.uniform(1, 1, 1) * images.new_tensor(_FROST_TINT).view(-1, 1, 1)
    return kept * images + added * pane.clamp(0, 1)


def fog(images: Tensor, draws: Draws, density: float, smoothness: float) -> Tensor:
    brightest = images.amax((1, 2, 3), keepdim=True)
    return (images + density * _plasma(draws, images.shape[2:], smoothness)) * (brightest / (brightest + density))


def brightness(images: Tensor, draws: Draws, added: float) -> Tensor:
    """Add to the value of HSV, which keeps the hue and the saturation."""
    value = images.amax(1, keepdim=True)
    return torch.where(value > 0, images / value, 1) * (value + added).clamp(max=1)


def _plasma(draws: Draws, size: torch.Size, smoothness: float) -> Tensor:
    """Make clouds in [0, 1] by the diamond-square method, on a torus. Each octave is weaker by `smoothness`²."""
    heights, amplitude = torch.zeros(len(draws.streams), 1, 1, device=draws.device), 1.0
    while (side := heights.shape[1]) < max(2, *size):
        noise = draws.uniform(3, side, side, low=-amplitude, high=amplitude)
        across, down = heights + heights.roll(-1, 2), heights + heights.roll(-1, 1)
        centres = (across + across.roll(-1, 1)) / 4 + noise[:, 0]
        finer = heights.new_empty(len(heights), 2 * side, 2 * side)
        finer[:, ::2, ::2], finer[:, 1::2, 1::2] = heights, centres
        finer[:, ::2, 1::2] = (across + centres + centres.roll(1, 1)) / 4 + noise[:, 1]
        finer[:, 1::2, ::2] = (down + centres + centres.roll(1, 2)) / 4 + noise[:, 2]
        heights, amplitude = finer, amplitude / smoothness**2
    heights = heights - heights.amin((1, 2), keepdim=True)
    return (heights / heights.amax((1, 2), keepdim=True))[:, None, : size[0], : size[1]]


def _ferns(draws: Draws, size: torch.Size) -> Tensor:
    """Draw ferns at random places, angles and lengths, as points of the complex plane."""
    (height, width), side = size, math.sqrt(size.numel())
    stem = torch.linspace(0, 1, math.ceil(side * _FERN_LENGTH[1]))
    roots = torch.arange(_BARBS)[:, None] / _BARBS
    barbs = (roots + _BARB_LENGTH * (1 - roots) * stem[::4] * _BARB_TURN).flatten()
    fern = torch.cat([stem, barbs, barbs.conj()]).to(draws.device)
    top, left, angle = draws.uniform(3, _FERNS, 1).unbind(1)
    length = side * draws.uniform(_FERNS, 1, low=_FERN_LENGTH[0], high=_FERN_LENGTH[1])
    points = torch.polar(length, math.tau * angle) * fern
    rows, columns = (top * height + points.imag).floor_() % height, (left * width + points.real).floor_() % width
    places = (rows.long() * width + columns.long()).flatten(1)
    counts = top.new_zeros(len(top), height * width).scatter_add_(1, places, top.new_ones(1).expand_as(places))
    return counts.sqrt().view(-1, 1, height, width)


def _standardised(layers: Tensor) -> Tensor:
    centred = layers - layers.mean((2, 3), keepdim=True)
    return centred / centred.square().mean((2, 3), keepdim=True).sqrt().clamp(min=1e-6)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != len(_LUMA):
        return images.mean(1, keepdim=True)
    return (images * images.new_tensor(_LUMA).view(-1, 1, 1)).sum(1, keepdim=True)
