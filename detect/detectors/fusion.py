"""Joining groups of signals into one score: the highest of the learnt parts and of each group's strangeness."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from traso.detect.detectors.learning import (
    Arrays,
    apply_network,
    check_enough,
    fit_gaussians,
    fit_networks,
    squared_distances,
)

Signals = Mapping[str, Tensor]  # by group, with a row for each image
Fusion = dict[str, Any]  # of tensors, names and dicts of them, so that it can be stored
_FOLDS = 5
_LEAST_SPREAD = 1e-3  # of a signal. Less could be float32's rounding, which differs between batches
# The share of clean images at which each clean-only part reaches a score of 1.
_CLEAN_ONLY_ALARMS = 0.002


def fit_fusion(
    signals: Signals, panels: Mapping[str, float], targets: Tensor, sources: Tensor, seed: int
) -> tuple[Fusion, Tensor]:
    """Fit the parts and their scales. Also return each row's score by parts that did not see its image.

    Args:
        signals: Groups that no expert names are left out.
        panels: The learnt parts, each with the share of clean images at which it reaches 1. A panel is the mean of
            its experts, and an expert sees some groups: "early+matched late" has two.
        targets: Which rows are adversarial.
        sources: Which rows are of the same image.
        seed: Of the networks.
    """
    experts = [expert for panel in panels for expert in panel.split()]
    signals = {name: signals[name] for expert in experts for name in expert.split("+")}
    every = torch.cat(list(signals.values()), 1)
    finite, folds = every.isfinite().all(1), sources % _FOLDS
    clean, seen = finite & ~targets, folds[finite, None] != torch.arange(_FOLDS)
    check_enough(int(clean.sum()), int(targets[finite].sum()))
    fusion: Fusion = {"scales": {name: _fit_scale(group[clean], group[finite]) for name, group in signals.items()}}
    fusion["panels"], scaled = list(panels), _scaled(fusion, signals)
    fusion["experts"] = {name: fit_networks(_of(name, scaled)[finite], targets[finite], seen, seed) for name in experts}
    fusion["usual"] = _fit_usual(scaled, clean)
    unseen = every.new_empty(len(every), len(panels) + len(scaled))
    for fold in range(_FOLDS):
        rows, own = folds == fold, slice(fold, fold + 1)
        networks = {name: {key: array[own] for key, array in each.items()} for name, each in fusion["experts"].items()}
        held = {name: group[rows] for name, group in scaled.items()}
        unseen[rows] = _parts(held, list(panels), networks, _fit_usual(scaled, clean & ~rows))
    # Only scores of images that a part has not seen say where its tail begins.
    tails = zip(unseen[clean].T, [*panels.values()] + [_CLEAN_ONLY_ALARMS] * len(scaled), strict=True)
    fusion["zero"] = unseen[clean].median(0).values
    fusion["one"] = torch.stack([part.quantile(1 - share) for part, share in tails])
    return fusion, _highest(fusion, unseen)


def apply_fusion(fusion: Fusion, signals: Signals) -> Tensor:
    return _highest(fusion, _parts(_scaled(fusion, signals), fusion["panels"], fusion["experts"], fusion["usual"]))


def _fit_scale(clean: Tensor, every: Tensor) -> Arrays:
    low, centre, high = clean.quantile(clean.new_tensor([0.1, 0.5, 0.9]), 0)
    return {"centre": centre, "spread": (high - low).clamp_min(0.1 * every.std(0)).clamp_min(_LEAST_SPREAD) / 2}


def _scaled(fusion: Fusion, signals: Signals) -> Signals:
    """In the order of their names, which no way of storing changes."""
    scales = sorted(fusion["scales"].items())
    return {name: ((signals[name] - scale["centre"]) / scale["spread"]).asinh() for name, scale in scales}


def _of(expert: str, scaled: Signals) -> Tensor:
    return torch.cat([scaled[name] for name in expert.split("+")], 1)


def _fit_usual(scaled: Signals, clean: Tensor) -> dict[str, Arrays]:
    return {name: fit_gaussians(group[clean]) for name, group in scaled.items()}


def _parts(
    scaled: Signals, panels: Sequence[str], experts: Mapping[str, Arrays], usual: Mapping[str, Arrays]
) -> Tensor:
    votes = {name: apply_network(networks, _of(name, scaled)).mean(1) for name, networks in experts.items()}
    learnt = [torch.stack([votes[name] for name in panel.split()], 1).mean(1, keepdim=True) for panel in panels]
    strangeness = [(squared_distances(usual[name], group) + 1e-9).log() for name, group in scaled.items()]
    return torch.cat([*learnt, *strangeness], 1)


def _highest(fusion: Fusion, parts: Tensor) -> Tensor:
    return ((parts - fusion["zero"]) / (fusion["one"] - fusion["zero"]).clamp_min(1e-9)).amax(1)
