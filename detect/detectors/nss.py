"""Natural scene statistics (Kherchouche et al., 2020). They need no model."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.detectors.learning import interpolate, labelled
from traso.detect.detectors.view import View
from traso.threats import Linf

_WINDOW = 7
_LUMA = (0.299, 0.587, 0.114)
# The authors' budgets, with a tenth of the images for each entry.
_BUDGETS = (1 / 32,) * 3 + (1 / 16,) * 3 + (1 / 8, 1 / 4, 5 / 16, 1 / 2)
_C, _GAMMA = 10, 0.01
_TINY = 1e-12


class SceneStatistics:
    """A support vector machine on eighteen statistics of the image's local contrast."""

    def fit(self, fitting: Fitting) -> None:
        from sklearn.svm import SVC

        rows = torch.arange(min(len(fitting.images), 1000))
        plan = [(Linf(eps), rows[start :: len(_BUDGETS)]) for start, eps in enumerate(_BUDGETS)]
        examples = Examples.join([fitting.attack("pgd", *how) for how in plan])
        images = torch.cat([fitting.images[rows], examples.images])
        found = fitting.measure(lambda view: scene_statistics(view.images), images)
        features, targets = labelled(found[: len(rows)], found[len(rows) :])
        self.low, self.high = features.aminmax(dim=0)
        machine = SVC(C=_C, kernel="sigmoid", gamma=_GAMMA).fit(self._scaled(features).numpy(), targets.numpy())
        self.vectors, self.weights = torch.tensor(machine.support_vectors_), torch.tensor(machine.dual_coef_[0])

    def score(self, view: View) -> Tensor:
        return (_GAMMA * self._scaled(scene_statistics(view.images)) @ self.vectors.T).tanh() @ self.weights

    def _scaled(self, features: Tensor) -> Tensor:
        return 2 * (features - self.low) / (self.high - self.low).clamp_min(_TINY) - 1


def luma(images: Tensor) -> Tensor:
    weights = images.new_tensor(_LUMA if images.shape[1] == 3 else [1 / images.shape[1]] * images.shape[1])
    return (images * weights.view(-1, 1, 1)).sum(1, keepdim=True)


def scene_statistics(images: Tensor) -> Tensor:
    """Generalised Gaussians fitted to the normalised contrast, and to its products with four neighbours."""
    grey = luma(images.cpu().double())
    bell = (-0.5 * ((torch.arange(_WINDOW) - _WINDOW // 2).double() / (7 / 6)) ** 2).softmax(0)

    def blurred(values: Tensor) -> Tensor:
        for axis in (2, 3):
            padding = (0, 0) * (3 - axis) + (_WINDOW // 2,) * 2
            values = F.pad(values, padding).unfold(axis, _WINDOW, 1) @ bell
        return values

    mean = blurred(grey)
    contrast = ((grey - mean) / (((blurred(grey**2) - mean**2).abs() + _TINY).sqrt() + 1 / 255))[:, 0]
    shape, _, left, right = _asymmetric_gaussian(contrast)
    features = [shape, (left + right) / 2]
    for shift in ((0, 1), (1, 0), (1, 1), (1, -1)):
        features += _asymmetric_gaussian(contrast * contrast.roll(shift, (1, 2)))
    return torch.stack(features, 1)


def _asymmetric_gaussian(maps: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fit an asymmetric Gaussian by moments: its shape, mean, and variances to the left and right of zero."""
    values = maps.flatten(1)
    squares, negative = values.square(), values < 0
    left, right = ((squares * side).sum(1) / side.sum(1).clamp_min(1) + _TINY for side in (negative, ~negative))
    skew = (left / right).sqrt()
    ratio = values.abs().mean(1) ** 2 / (squares.mean(1) + _TINY) * (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2
    shapes, ratios = _moment_ratios()
    shape = interpolate(ratio, ratios, shapes)
    return shape, (right.sqrt() - left.sqrt()) * ratio.clamp(ratios[0], ratios[-1]).sqrt(), left, right


@cache
def _moment_ratios() -> tuple[Tensor, Tensor]:
    """Shapes, and the ratio of moments that each has. Not made on import, which runs in the caller's torch state."""
    shapes = torch.linspace(0.2, 10, 981, dtype=torch.float64)
    return shapes, (2 * (2 / shapes).lgamma() - (1 / shapes).lgamma() - (3 / shapes).lgamma()).exp()
