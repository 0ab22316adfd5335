"""One score from many signals: a learnt part for the attacks that it saw, and clean-only parts for the others."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.detectors import fused_signals
from traso.detect.detectors.learning import Arrays, apply_network, fit_gaussians, labelled, squared_distances
from traso.detect.detectors.view import View
from traso.errors import InputError, check_choice
from traso.seeds import derive_seed

# For each family: the share of the images that it attacks, and its variants, each with a multiple of the budget.
_PLANS: dict[str, tuple[float, list[tuple[float, dict[str, Any]]]]] = {
    "fgsm": (0.7, [(size, {}) for size in (0.25, 0.5, 0.75, 1, 1.5, 3, 8)]),
    "pgd": (0.4, [(0.25, {}), (0.5, {}), (1, {}), (1, {"steps": 20}), (2, {"random_start": False}), (4, {}), (8, {})]),
    "cw": (0.7, [(1, {"confidence": confidence}) for confidence in (0, 1, 3)]),
    "deepfool": (0.3, [(1, {"overshoot": overshoot}) for overshoot in (0.02, 0.1, 0.3)]),
}
_FOLDS, _HIDDEN, _FEW = 5, 64, 200
# The shares of clean images at which the learnt part, and each clean-only part, reach a score of 1.
_LEARNT_ALARMS, _CLEAN_ONLY_ALARMS = 0.03, 0.005


class Fused:
    """The highest of a learnt score and of two Mahalanobis distances, each scaled by its clean tail."""

    def __init__(self, max_passes: int = 10, fit_attacks: Sequence[str] = ()) -> None:
        if max_passes < 1:
            raise InputError("`max_passes` must be 1 or more: the image itself takes one.")
        self.transforms = fused_signals.TRANSFORMS[: max_passes - 1]
        fit_attacks = fit_attacks.split(",") if isinstance(fit_attacks, str) else fit_attacks
        self.families = [check_choice(family, _PLANS, "attack to fit on") for family in fit_attacks]

    def fit(self, fitting: Fitting) -> None:
        parts = [_own_examples(fitting, family) for family in self.families or fitting.relevant(_PLANS)]
        parts += [given for family, given in fitting.given.items() if family in self.families or not self.families]
        examples, count = Examples.join(parts), len(fitting.images)
        signals = fitting.measure(self._signals, torch.cat([fitting.images, examples.images]))
        self._learn(signals[:count], signals[count:], torch.cat([torch.arange(count), examples.sources]), fitting.seed)

    def score(self, view: View) -> Tensor:
        parts = self._parts(self._scaled(self._signals(view)), self.networks, self.usual)
        return ((parts - self.zero) / (self.one - self.zero).clamp_min(1e-9)).amax(1)

    def _signals(self, view: View) -> Tensor:
        groups = [fused_signals.behaviour(view, self.transforms), fused_signals.appearance(view)]
        self.widths = [group.shape[1] for group in groups]
        return torch.cat(groups, 1)

    def _learn(self, clean: Tensor, adversarial: Tensor, sources: Tensor, seed: int) -> None:
        """Fit the parts and their scales. `sources` tell which rows, of both together, are of the same image."""
        folds = (sources % _FOLDS)[torch.cat([clean, adversarial]).isfinite().all(1)]
        signals, targets = labelled(clean, adversarial)
        low, self.centre, high = signals[targets == 0].quantile(signals.new_tensor([0.1, 0.5, 0.9]), 0)
        self.spread = (high - low).clamp_min(0.1 * signals.std(0)).clamp_min(1e-9) / 2
        signals, unseen, networks = self._scaled(signals), [], []
        for fold in range(_FOLDS):
            seen = folds != fold
            networks.append(_fit_network(signals[seen], targets[seen], derive_seed(seed, fold)))
            usual = _fit_usual(signals[seen & (targets == 0)], self.widths)
            unseen.append(self._parts(signals[~seen & (targets == 0)], networks[-1], usual))
        self.networks = {key: torch.cat([network[key] for network in networks]) for key in networks[0]}
        self.usual = _fit_usual(signals[targets == 0], self.widths)
        # Only scores of images that a part has not seen say where its tail begins.
        parts = torch.cat(unseen).T
        alarms = [_LEARNT_ALARMS] + [_CLEAN_ONLY_ALARMS] * len(self.widths)
        self.zero = parts.median(1).values
        self.one = torch.stack([part.quantile(1 - share) for part, share in zip(parts, alarms, strict=True)])

    def _scaled(self, signals: Tensor) -> Tensor:
        return ((signals - self.centre) / self.spread).asinh()

    def _parts(self, scaled: Tensor, networks: Arrays, usual: dict[str, Arrays]) -> Tensor:
        groups = scaled.split(self.widths, 1)
        strangeness = [(squared_distances(usual[str(n)], group) + 1e-9).log() for n, group in enumerate(groups)]
        return torch.cat([apply_network(networks, scaled).mean(1, keepdim=True), *strangeness], 1)


def _own_examples(fitting: Fitting, family: str) -> Examples:
    """Make a family's examples. Half are rounded to 8 bits, so that it does not learn to spot unrounded pixels."""
    share, variants = _PLANS[family]
    # Where images are few, every family needs them all, and each image is attacked twice.
    stride = len(variants) * (1 if len(fitting.images) < _FEW else 2)
    rows, parts = torch.arange(len(fitting.images))[: max(round(share * len(fitting.images)), _FEW)], []
    for number, (size, settings) in enumerate(variants * 2):
        budget = replace(fitting.budget.times(size), quantize=number >= len(variants) and fitting.is_8_bit)
        parts.append(fitting.attack(family, budget, rows[number % stride :: stride], **settings))
    return Examples.join(parts)


def _fit_usual(clean: Tensor, widths: Sequence[int]) -> dict[str, Arrays]:
    return {str(number): fit_gaussians(group) for number, group in enumerate(clean.split(list(widths), 1))}


def _fit_network(signals: Tensor, targets: Tensor, seed: int) -> Arrays:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    network = MLPClassifier((_HIDDEN,), solver="lbfgs", alpha=1.0, max_iter=150, random_state=seed)
    # Stopping early is part of the regularisation.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(signals.numpy(), targets.numpy())
    inner, outer, inner_bias, outer_bias = map(torch.tensor, (*network.coefs_, *network.intercepts_))
    return {"inner": inner[None], "inner_bias": inner_bias[None], "outer": outer.T, "outer_bias": outer_bias}
