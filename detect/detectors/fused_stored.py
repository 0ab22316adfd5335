"""The score of a fused detector that 0.3.0 or earlier stored. Its thresholds hold for this score alone."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors import fused_signals
from traso.detect.detectors.learning import Arrays, apply_network, squared_distances
from traso.detect.detectors.nss import luma, scene_statistics
from traso.detect.detectors.view import View

_LEVEL = 1 / 255


class StoredFused:
    """It is only ever restored from an artifact."""

    transforms: Sequence[str]
    widths: list[int]
    centre: Tensor
    spread: Tensor
    networks: Arrays
    usual: dict[str, Arrays]
    zero: Tensor
    one: Tensor

    def fit(self, fitting: Fitting) -> None:
        raise NotImplementedError

    def score(self, view: View) -> Tensor:
        moved = fused_signals.moved_logits(view, view.images, self.transforms)
        signals = torch.cat([fused_signals.behaviour(view.logits, moved), _appearance(view)], 1)
        scaled = ((signals - self.centre) / self.spread).asinh()
        groups = scaled.split(self.widths, 1)
        strangeness = [(squared_distances(self.usual[str(n)], group) + 1e-9).log() for n, group in enumerate(groups)]
        parts = torch.cat([apply_network(self.networks, scaled).mean(1, keepdim=True), *strangeness], 1)
        return ((parts - self.zero) / (self.one - self.zero).clamp_min(1e-9)).amax(1)


def _appearance(view: View) -> Tensor:
    """Measure scene statistics, and the fine grain in brightness and in colour. Photographs have little."""
    images = view.images.cpu().double()
    if min(images.shape[2:]) <= 2:
        return scene_statistics(images)
    planes = [luma(images), images - luma(images)] if images.shape[1] > 1 else [images]
    signals = []
    for plane in planes:
        for grain in (plane.diff(dim=2).diff(dim=3), plane.diff(2, dim=2).diff(2, dim=3)):
            local = F.avg_pool2d(grain.square().mean(1, keepdim=True), min(3, *grain.shape[2:]), 1)
            # Rounding to 8 bits leaves this much grain in any file.
            levels = (local + _LEVEL**2).log().flatten(1)
            signals += [levels.mean(1), -(-levels).logsumexp(1), levels.logsumexp(1)]
    return torch.cat([scene_statistics(images), *(signal[:, None] for signal in signals)], 1)
