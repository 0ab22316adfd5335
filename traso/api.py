"""Attack or evaluate any `nn.Module` that takes raw pixels in [0, 1]. The module is left as it is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from traso.attacks.methods import plan_attacks
from traso.attacks.verify import generate
from traso.budget import choose_budgets
from traso.data.images import Images
from traso.evaluation import run
from traso.evaluation.reliability import warn_if_near_chance
from traso.evaluation.result import Evaluation
from traso.runtime import Runtime, RuntimeOptions


@torch.inference_mode(False)
def attack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    method: str = "pgd",
    *,
    eps: float | None = None,
    norm: str = "linf",
    target: int | str | None = None,
    quantize: bool = False,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    **settings: Any,
) -> dict[str, Tensor]:
    """The arrays of an adversarial set, on the CPU: `images`, `predictions`, `success`, `distance` and more."""
    budgets = choose_budgets([] if eps is None else [eps], norm, quantize=quantize)
    (planned,) = plan_attacks([method], budgets, settings, target)
    data = Images.of(images, labels)
    blocks = list(generate(Runtime(model, data, options), data, planned, seed=seed))
    return {key: torch.cat([block[key] for block in blocks]) for key in blocks[0]}


@torch.inference_mode(False)
def evaluate(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    attacks: str | Sequence[str] = "ensemble",
    *,
    eps: float | Sequence[float] = (),
    norm: str = "linf",
    quantize: bool = False,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    **settings: Any,
) -> Evaluation:
    """Clean and robust accuracy, with the verdict on each image."""
    budgets = choose_budgets(eps if isinstance(eps, Sequence) else [float(eps)], norm, quantize=quantize)
    planned = plan_attacks(attacks.split(",") if isinstance(attacks, str) else attacks, budgets, settings)
    data = Images.of(images, labels)
    runtime = Runtime(model, data, options)
    warn_if_near_chance(runtime, data)
    return run.evaluate(runtime, data, planned, budgets, seed=seed)
