"""Mahalanobis distances of hidden features (Lee et al., 2018)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.detectors.learning import Arrays, apply_logistic, fit_gaussians, fit_logistic, squared_distances
from traso.detect.detectors.view import View
from traso.seeds import generator


class Mahalanobis:
    """Each layer's distance to the nearest class, joined by logistic regression."""

    def __init__(self, layers: Sequence[str] = ()) -> None:
        self.layers = list(layers)

    def fit(self, fitting: Fitting) -> None:
        self.layers = fitting.layers(self.layers)
        features = fitting.features(fitting.images[::2], self.layers)
        self.gaussians = {str(n): fit_gaussians(layer, fitting.labels[::2]) for n, layer in enumerate(features)}
        self.regression = regress_on_odd_rows(fitting, self._distances, self.layers)

    def score(self, view: View) -> Tensor:
        return apply_logistic(self.regression, self._distances(view))

    def _distances(self, view: View) -> Tensor:
        each = [squared_distances(self.gaussians[str(n)], layer).amin(1) for n, layer in enumerate(view.features)]
        return torch.stack(each, 1)


def regress_on_odd_rows(fitting: Fitting, signals: Callable[[View], Tensor], layers: Sequence[str]) -> Arrays:
    """Regress examples against clean images and noise of their size. The even rows are left as the reference."""
    examples = Examples.join(list(fitting.examples.values()))
    examples = examples[examples.sources % 2 == 1]
    clean = fitting.images[examples.sources]
    noise = torch.randn(clean.shape, generator=generator(fitting.seed, "noise")).to(clean.device)
    size = (examples.images - clean).square().mean((1, 2, 3), keepdim=True).sqrt()
    benign = torch.cat([fitting.images[1::2], (clean + size * noise).clamp(0, 1)])
    found = fitting.measure(signals, torch.cat([benign, examples.images]), layers)
    return fit_logistic(found[: len(benign)], found[len(benign) :])
