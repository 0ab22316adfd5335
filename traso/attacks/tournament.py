"""The gradient part of the ensemble: rounds of targeted attacks, each only on what can still change a verdict.

An entrant is an image with a target class. Its progress is the share of the clean margin that it has
closed, so 1 breaks the image, whatever the scale of the logits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from traso.attacks.apgd import auto_step
from traso.attacks.ascent import Climb, StepRule, ascend
from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.norms import NORMS
from traso.attacks.task import Task

_OPENING_STEPS = 4
_SCREENED, _TARGETS = 24, 9
_MOMENTUM = 0.5
_TINY = 1e-30


def cosine_step(steps: int, first: float = 2.0) -> StepRule:
    """A step that falls from `first` times the budget to nothing."""

    def step(climb: Climb, value: Tensor, gradient: Tensor, number: int) -> Tensor:
        budget, point = climb.task.budget, climb.point
        if budget.norm == "linf":
            gradient = NORMS["l2"].direction(gradient).add(climb.memory.get("momentum", 0), alpha=_MOMENTUM)
            climb.memory["momentum"] = gradient
        else:
            # An L2 step wastes its length on a pixel that is already at the end of the range.
            gradient = gradient * torch.where(gradient > 0, point < 1, point > 0)
        size = first * budget.eps * (1 + math.cos(math.pi * number / steps)) / 2
        return climb.task.project(point.add(NORMS[budget.norm].direction(gradient), alpha=size))

    return step


@dataclass(frozen=True)
class Round:
    steps: int
    entry: float  # the progress needed to take part
    rule: Callable[[int], StepRule] = cosine_step
    fresh: bool = False  # from a random start, and not from the best point so far
    exact: bool = False  # in float32: bfloat16 leaves about 1% of a margin unclosed


ROUNDS = (
    Round(3, -math.inf),
    Round(12, 0.45),
    *[Round(12, 0.6, fresh=True)] * 3,
    Round(40, 0.72),
    Round(40, 0.88, fresh=True),
    Round(30, 0.93, lambda steps: cosine_step(steps, first=0.5), exact=True),
    Round(100, 0.96, auto_step, fresh=True, exact=True),
)


def tournament(task: Task, twin: nn.Module | None = None) -> tuple[Tensor, Tensor]:
    """The best example of each image, and whether it is broken. `task` stops early."""
    rule = cosine_step(_OPENING_STEPS)
    opening = ascend(task, task.images, rule, _OPENING_STEPS, keep_best=True, twin=twin)
    images, broken, standing = opening.images, opening.broken, ~opening.broken
    if standing.any():
        images[standing], broken[standing] = _rounds(task[standing], twin)
    return images, broken


def _rounds(task: Task, twin: nn.Module | None) -> tuple[Tensor, Tensor]:
    logits = task.runtime.logits(task.images)
    targets = _choose_targets(task, logits, twin)
    count, each = targets.shape
    owners, aims = torch.arange(count, device=targets.device).repeat_interleave(each), targets.flatten()
    clean_margin = margin(logits[owners], task.labels[owners], aims)
    points, progress = task.images[owners], torch.zeros_like(clean_margin)
    broken, growth = torch.zeros(count, dtype=torch.bool, device=targets.device), 1.0
    for number, this in enumerate(ROUNDS):
        # On a model whose margins are still giving way fast, entrants that are further behind have a chance too.
        entered = progress >= min(this.entry, growth**-2)
        if number == 1:
            entered[_leaders(progress, each)] = True
        entrants = (entered & ~broken[owners]).nonzero().squeeze(1)
        before = progress[entrants]
        for rows in entrants.split(4 * task.runtime.block_size) if len(entrants) else ():
            own = task[owners[rows]]
            model = task.runtime.exact if this.exact and twin is None else twin
            start = own.random_start() if this.fresh else points[rows]
            ascent = ascend(
                own, start, this.rule(this.steps), this.steps, margin,
                keep_best=True, aims=aims[rows], owners=owners[rows], twin=model,
            )  # fmt: skip
            reached = _progress(ascent.value, clean_margin[rows]).masked_fill(ascent.broken, torch.inf)
            # A float32 value replaces a bfloat16 one, which may be too high.
            better = (reached > progress[rows]) | (this.exact and not this.fresh)
            points[rows[better]], progress[rows[better]] = ascent.images[better], reached[better]
            broken[owners[rows[ascent.broken]]] = True
        if not this.fresh:
            growth = _growth(before, progress[entrants])
    return points[_leaders(clean_margin.clamp_max(-_TINY) * (1 - progress), each)], broken


def _choose_targets(task: Task, logits: Tensor, twin: nn.Module | None) -> Tensor:
    """Among many classes the likeliest is often not the easiest to reach, so one step tries a longer list."""
    rivals = likeliest_rivals(logits, task.labels, _SCREENED)
    if rivals.shape[1] <= _TARGETS:
        return rivals
    trial = replace(task, stop_early=False)
    progress = []
    for aims in rivals.T:
        stepped = ascend(trial, task.images, cosine_step(1), 1, margin, aims=aims, twin=twin).images
        reached = margin(task.runtime.logits(stepped, task.runtime.fast), task.labels, aims)
        progress.append(_progress(reached, margin(logits, task.labels, aims)))
    return rivals.gather(1, torch.stack(progress, 1).topk(_TARGETS).indices)


def _progress(reached: Tensor, clean_margin: Tensor) -> Tensor:
    return (1 - reached / clean_margin.clamp_max(-_TINY)).nan_to_num()


def _leaders(merit: Tensor, each: int) -> Tensor:
    """Each image's best entrant."""
    return merit.view(-1, each).argmax(1) + torch.arange(0, len(merit), each, device=merit.device)


def _growth(before: Tensor, after: Tensor) -> float:
    """The factor by which the fastest entrants improved in a round, leaving out those that had barely begun."""
    ratios = (after.clamp_max(1) / before)[before > 0.1]
    return max(1.0, float(ratios.quantile(0.95))) if len(ratios) else 1.0
