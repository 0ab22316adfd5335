"""The L2 attack of Carlini and Wagner (2017)."""

import torch
from torch import Tensor

from traso.attacks.task import Task
from traso.threats import L2, per_image

_BETAS = (0.9, 0.999)
_REVIEWS = 10
# Less than this is only the cost swinging about the boundary.
_RISE = 1.05


def cw(
    task: Task,
    steps: int = 50,
    c: float = 1.0,
    confidence: float = 0.0,
    lr: float = 0.01,
    search: int = 1,
    abort_early: bool = True,
) -> Tensor:
    """Minimise ‖δ‖² + c · hinge with Adam. `search` rounds bisect c for each image.

    With `abort_early`, a broken image stops once its cost has risen over a tenth of the steps, and so has that of
    all together, which is the authors' test. By its own cost alone it would often stop a swing too soon.
    Returns the nearest example whose margin is `confidence`, or the clean image where none was found.
    """
    best, nearest = task.images.clone(), task.images.new_full((len(task),), torch.inf)
    weight = torch.full_like(nearest, c)
    low, high = torch.zeros_like(weight), nearest.clone()
    for _ in range(search):
        fooled = _minimise(task, weight, best, nearest, steps, confidence, lr, abort_early)
        low, high = torch.where(fooled, low, weight), torch.where(fooled, weight, high)
        weight = torch.where(high.isinf(), 10 * weight, (low + high) / 2)
    return best


def _minimise(
    task: Task, c: Tensor, best: Tensor, nearest: Tensor, steps: int, confidence: float, lr: float, abort: bool
) -> Tensor:
    """Run one round, which improves `best` and `nearest` in place. Returns the images that it broke."""
    rows = torch.arange(len(task), device=c.device)
    fooled, last_cost = torch.zeros_like(c, dtype=torch.bool), torch.full_like(c, torch.inf)
    free = torch.atanh((2 * task.images - 1) * (1 - 1e-6))
    # Adam by hand: torch's cannot drop the rows that have finished.
    mean, variance = torch.zeros_like(free), torch.zeros_like(free)
    for step in range(steps):
        squashed = free.tanh()
        point = (squashed + 1) / 2
        shown = task.project_and_round(point) if task.budget.quantize else point
        logits, gradient = task.runtime.gradient(shown, task.margin)
        shortfall = (confidence - task.margin(logits)).clamp_min(0)
        distance = L2.size(shown - task.images)
        worth_asking = (shortfall == 0) & ((distance < nearest[rows]) | ~fooled[rows])
        asked = worth_asking.nonzero().squeeze(1)
        is_exact = task.model is task.runtime.module(exact=True) and not task.runtime.model.original
        exact = logits[asked] if is_exact else task.runtime.logits(shown[asked])
        sure = asked[task[asked].is_adversarial(exact) & (task[asked].margin(exact) >= confidence)]
        fooled[rows[sure]] = True
        closer = sure[distance[sure] < nearest[rows[sure]]]
        best[rows[closer]], nearest[rows[closer]] = shown[closer], distance[closer]

        # Where float32 does not confirm an example, the hinge goes on pulling.
        short = (shortfall > 0) | worth_asking
        short[sure] = False
        pull = per_image(c[rows] * short)
        gradient = (2 * (point - task.images) - pull * gradient) * (1 - squashed.square()) / 2
        mean.lerp_(gradient, 1 - _BETAS[0])
        variance.lerp_(gradient.square(), 1 - _BETAS[1])
        spread = (variance / (1 - _BETAS[1] ** (step + 1))).sqrt_().add_(1e-8)
        free.addcdiv_(mean, spread, value=-lr / (1 - _BETAS[0] ** (step + 1)))

        if step % max(steps // _REVIEWS, 1) == 0 and abort:
            cost = distance.square() + c[rows] * shortfall
            going = ~fooled[rows] | (cost < _RISE * last_cost[rows]) | (cost.nansum() < last_cost[rows].nansum())
            last_cost[rows] = cost
            task, rows, free, mean, variance = (task[going], rows[going], free[going], mean[going], variance[going])
            if not len(rows):
                break
    return fooled
