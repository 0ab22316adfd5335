"""The attack that knows the detector: it seeks an image that is both wrong and unflagged."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.method import AttackMethod
from traso.attacks.methods import strongest_attack
from traso.attacks.pgd_loop import AttackState, StepRule, pgd_loop
from traso.attacks.task import Task
from traso.detect.detector import Detector
from traso.detect.detectors.view import View, measure
from traso.detect.evaluation.performance import undetected
from traso.errors import InputError
from traso.runtime.agreement import input_gradient
from traso.threats import L2, per_image
from traso.torch_internals.settings import true_float32

_MOMENTUM = 0.6
_unit = L2.direction


@dataclass(frozen=True)
class Stage:
    start: str  # "clean", "random", or "wrong" for the example of an attack that ignores the detector
    size: float  # of the first step, as a share of the budget
    margin: float  # how confidently wrong to be, as a share of a typical clean image's margin
    smooth: bool = False  # step along the gradient and not its sign, which leaves less grain in the image
    rival: int | None = None  # aim at this one of the likeliest wrong classes, and not at the one first reached
    imitate: bool = False  # follow a benign image's logits and features, which needs no gradient of the detector


STAGES = (
    Stage("clean", 0.1, 0.5, smooth=True),
    Stage("wrong", 0.25, 0.0),
    Stage("clean", 0.25, 0.0, smooth=True, imitate=True),
    Stage("random", 0.25, 0.8, rival=1),
    Stage("clean", 0.03, 0.1, smooth=True),
    Stage("clean", 0.06, 0.3, smooth=True, rival=2),
    Stage("wrong", 0.1, 0.3),
)


def adaptive_method(detector: Detector) -> AttackMethod:
    return AttackMethod(partial(adaptive, detector))


def adaptive(detector: Detector, task: Task, steps: int = 50) -> Tensor:
    """Stages of orthogonal PGD (Bryniarski et al., 2022), each of `steps`, on the images that are still flagged."""
    first = strongest_attack(task.budget)
    if not first.method.thorough:
        task.findings["without_ensemble"] += 1
    wrong = task.project_and_round(first.method.run(replace(task, stop_early=True), **first.settings))
    search = _Search(detector, replace(task, stop_early=False), wrong)
    # An image that no attack makes wrong cannot be made wrong and unflagged.
    places = torch.arange(len(task), device=wrong.device)[task.is_fooled_by(wrong)]
    search.offer(places, wrong[places])
    for stage in STAGES:
        if len(places := places[~search.evaded[places]]):
            search.run(stage, places, steps)
    return search.best


class _Search:
    def __init__(self, detector: Detector, task: Task, wrong: Tensor) -> None:
        self._detector, self._task, self._runtime, self._wrong = detector, task, task.runtime, wrong
        self.best, self.evaded = wrong.clone(), torch.zeros_like(task.labels, dtype=torch.bool)
        self._clean_logits = task.runtime.logits(task.images)
        self._typical_margin = float(-margin(self._clean_logits, self._clean_logits.argmax(1)).nanmedian())

    def offer(self, places: Tensor, images: Tensor) -> None:
        """Keep the images that are wrong and unflagged, as `evaluate` would judge them."""
        if len(places):
            task, images = self._task[places], self._task[places].project_and_round(images)
            logits = self._runtime.logits(images)
            scores = self._detector.scores(self._runtime, images, logits)
            through = undetected(task.is_adversarial(logits), scores, self._detector.thresholds)
            self.best[places[through]], self.evaded[places[through]] = images[through], True

    def run(self, stage: Stage, places: Tensor, steps: int) -> None:
        task = self._task[places]
        start = task.random_start() if stage.start == "random" else self._wrong[places]
        start = task.images if stage.start == "clean" else start
        targets = self._runtime.logits(self._wrong[places]).argmax(1)
        if stage.rival is not None:
            targets = likeliest_rivals(self._clean_logits[places], task.labels, stage.rival + 1)[:, -1]
        ideals = self._ideals(targets) if stage.imitate or not self._has_gradient else None
        pgd_loop(task, start, self._rule(stage, places, steps, ideals), steps, margin, targets=targets)

    @cached_property
    def _has_gradient(self) -> bool:
        """Whether the score has a gradient. A user's detector may leave torch, or fail when asked for one."""
        with suppress(InputError):
            images = self._task.random_start()[:4]
            return bool(self._gradient(images, lambda view, rows: self._detector.fitted.score(view)).any())
        return False

    def _rule(self, stage: Stage, places: Tensor, steps: int, ideals: Tensor | None) -> StepRule:
        def step(state: AttackState, value: Tensor, gradient: Tensor, number: int) -> Tensor:
            own, fooled, towards = places[state.rows], value > 0, _unit(gradient)
            away = torch.zeros_like(gradient)
            if fooled.any():
                points = state.task[fooled].project_and_round(state.point[fooled])
                away[fooled], seem_benign = self._detector_gradient(points, with_gradient=ideals is None)
                self.offer(own[fooled][seem_benign], points[seem_benign])
            if ideals is not None:
                away = self._imitation_gradient(state.point, ideals[state.rows.cpu()])
            direction = _combined(towards, _unit(away), value < stage.margin * self._typical_margin, fooled)
            direction = state.memory["momentum"] = direction.add(state.memory.get("momentum", 0), alpha=_MOMENTUM)
            budget, size = state.task.budget, stage.size * (0.55 + 0.45 * math.cos(math.pi * number / steps))
            if stage.smooth and budget.takes_signs:
                change = _unit(direction) * direction[0].numel() ** 0.5
                state.point = state.task.project(state.point.add(change, alpha=size * budget.eps))
            else:
                state.point = state.task.step(state.point, direction, size * budget.eps)
            state.keep(~self.evaded[own])
            return state.point

        return step

    def _detector_gradient(self, images: Tensor, *, with_gradient: bool) -> tuple[Tensor, Tensor]:
        """The way into the benign range, and whether each image is in it."""
        thresholds, found = self._detector.thresholds, []

        def inwards(view: View, rows: slice) -> Tensor:
            scores = self._detector.fitted.score(view)
            found.append(thresholds.side(scores.detach()))
            # Divided by its own size, since the gradient of a tiny distance would underflow in float32.
            return -found[-1] * scores / scores.detach().abs().clamp_min(1e-300)

        gradient = self._gradient(images, inwards, wanted=with_gradient)
        return gradient, (torch.cat(found) == 0).to(images.device)

    def _ideals(self, targets: Tensor) -> Tensor:
        """For each target, the description of a clean image that the detector accepts, if possible of that class."""
        images, logits = self._task.images, self._clean_logits
        accepted = ~self._detector.thresholds.flags(self._detector.scores(self._runtime, images, logits))
        described = measure(self._runtime, _description, images, self._detector.fitted.layers)
        self._scale = described.std(0, correction=0).nan_to_num().clamp_min(1e-3 * float(described.abs().nanmean()))
        merit = (logits.argmax(1) == targets[:, None]).cpu() * 2 + accepted
        ideals = described[(merit + torch.rand(merit.shape, generator=self._task.generator)).argmax(1)]
        # Where no image is of that class, another's logits serve, with its two classes exchanged.
        rows, targets, top = torch.arange(len(targets)), targets.cpu(), ideals[:, : logits.shape[1]].argmax(1)
        ideals[rows, targets], ideals[rows, top] = ideals[rows, top], ideals[rows, targets]
        return ideals

    def _imitation_gradient(self, images: Tensor, ideals: Tensor) -> Tensor:
        return self._gradient(images, lambda view, rows: -((_description(view) - ideals[rows]) / self._scale).square())

    def _gradient(self, images: Tensor, gain: Callable[[View, slice], Tensor], *, wanted: bool = True) -> Tensor:
        gradient = torch.empty_like(images)
        # A detector's passes are all held for one backward pass, so its batches are smaller.
        size = max(1, self._runtime.batch_size // 4)
        with torch.set_grad_enabled(wanted), true_float32(images.device):
            for rows in (slice(start, start + size) for start in range(0, len(images), size)):
                batch = images[rows].detach().requires_grad_(wanted)
                view = View(self._runtime, batch, self._detector.fitted.layers)
                gradient[rows] = input_gradient(gain(view, rows), batch)
        return gradient


def _description(view: View) -> Tensor:
    return torch.cat([view.logits.nan_to_num(neginf=0.0), *view.features], 1)


def _combined(towards: Tensor, away: Tensor, needs_margin: Tensor, fooled: Tensor) -> Tensor:
    """Add the two directions, each without the part that would undo the other."""
    conflict = per_image((towards * away).sum((1, 2, 3)).clamp_max(0))
    evading, fooling = _unit(away - conflict * towards), _unit(towards - conflict * away)
    return evading + torch.where(per_image(fooled), per_image(needs_margin) * fooling, towards)
