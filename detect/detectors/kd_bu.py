"""Kernel density and Bayesian uncertainty (Feinman et al., 2017)."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.learning import apply_logistic, squared_gaps
from traso.detect.detectors.mahalanobis import regress_on_odd_rows
from traso.detect.detectors.view import View
from traso.seeds import generator

log = logging.getLogger(__name__)
_PASSES = 50


class KernelDensity:
    """How typical the last hidden layer is of the predicted class, and how much dropout moves the softmax."""

    def __init__(self, layers: Sequence[str] = ()) -> None:
        self.layers = list(layers)

    def fit(self, fitting: Fitting) -> None:
        self.layers = fitting.layers(self.layers)[-1:]
        (features,) = fitting.features(fitting.images, self.layers)
        self.reference, self.labels = features[::2], fitting.labels[::2]
        held, labels = features[1::2], fitting.labels[1::2]
        spread = float(squared_gaps(held, self.reference).amin(1).mean() / held.shape[1]) ** 0.5 or 1.0

        def likelihood(width: float) -> float:
            return float(self._density(held, labels, width).mean()) - held.shape[1] * math.log(width)

        self.bandwidth = max((spread * 2 ** (power / 4) for power in range(-4, 13)), key=likelihood)
        if not _dropouts(fitting.runtime.module(exact=True)):
            self.variant = "KD+PU"
            log.info("The model has no dropout, so the highest softmax stands in for the uncertainty (KD+PU).")
        self.regression = regress_on_odd_rows(fitting, self._signals, self.layers)

    def score(self, view: View) -> Tensor:
        return apply_logistic(self.regression, self._signals(view))

    def _signals(self, view: View) -> Tensor:
        return torch.stack([self._density(view.features[0], view.predictions, self.bandwidth), uncertainty(view)], 1)

    def _density(self, features: Tensor, classes: Tensor, width: float) -> Tensor:
        own = classes[:, None] == self.labels
        # A class without reference images is compared with all of them.
        own |= ~own.any(1, keepdim=True)
        kernels = (-squared_gaps(features, self.reference) / (2 * width**2)).masked_fill(~own, -torch.inf)
        return kernels.logsumexp(1) - own.sum(1).log()


def uncertainty(view: View) -> Tensor:
    """The softmax's variance under dropout. Every image gets the same masks, and so the same score in any batch."""
    twin = view.runtime.module(exact=True)
    if not _dropouts(twin):
        return -view.logits.softmax(1).amax(1)

    def drop(random: torch.Generator, layer: Any, inputs: Any, output: Tensor) -> Tensor:
        shape = output.shape[1:] if isinstance(layer, nn.Dropout) else (output.shape[1], 1, 1)
        return output * (torch.rand(shape, generator=random) >= layer.p).to(output) / (1 - layer.p)

    with ExitStack() as hooks:
        for number, layer in enumerate(_dropouts(twin)):
            hooks.enter_context(layer.register_forward_hook(partial(drop, generator("dropout", number))))
        outputs = [twin(view.images).cpu().double().softmax(1) for _ in range(_PASSES)]
    return torch.stack(outputs).var(0, correction=0).mean(1)


def _dropouts(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Dropout | nn.Dropout2d) and 0 < layer.p < 1]
