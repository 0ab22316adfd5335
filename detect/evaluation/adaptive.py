"""The attack that knows the detector: it seeks an image that is both wrong and unflagged."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from traso.attacks.efforts import Steps, cooling
from traso.attacks.ensemble import easiest_first, find_examples, finish_examples
from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.method import AttackMethod
from traso.attacks.methods import strongest_attack
from traso.attacks.pgd_loop import AttackState, StepRule, pgd_loop
from traso.attacks.task import Task
from traso.attacks.trial import Choice
from traso.detect.detector import Detector
from traso.detect.detectors.view import View, measure
from traso.detect.evaluation.performance import undetected
from traso.errors import InputError
from traso.runtime.agreement import input_gradient
from traso.threats import L2, per_image
from traso.torch_internals.settings import true_float32

_MOMENTUM = 0.6
_RESTART_STEPS, _RIVALS = 12, 8
# The least and the largest share of an example's values that a variant draws anew, as powers of ten.
_REDRAWN = (-3.0, -0.5)
_unit = L2.direction


@dataclass(frozen=True)
class Stage:
    # The clean image; the ensemble's "first" example, or its "finished" one; or one of the ensemble's restarts.
    start: Literal["clean", "first", "finished", "random", "outside"]
    size: float  # of the first step, as a share of the budget
    margin: float  # how confidently wrong to be, as a share of a typical clean image's margin
    smooth: bool = False  # step along the gradient and not its sign, which leaves less grain in the image
    rival: int | None = None  # aim at this one of the easiest other classes, and not at the one first reached
    imitate: bool = False  # follow a benign image's logits and features, which needs no gradient of the detector
    softened: bool = False  # take the classifier's gradient by the backward pass that the ensemble chose


STAGES = (
    Stage("clean", 0.1, 0.5, smooth=True),
    Stage("first", 0.25, 0.0),
    Stage("finished", 0.06, 0.0, smooth=True),
    Stage("clean", 0.25, 0.0, smooth=True, imitate=True, softened=True),
    Stage("random", 0.25, 0.8, rival=0, softened=True),
    Stage("clean", 0.03, 0.1, smooth=True),
    Stage("outside", 0.1, 0.0, softened=True),
    Stage("clean", 0.06, 0.3, smooth=True, rival=1),
    Stage("first", 0.1, 0.3),
)


def adaptive_method(detector: Detector) -> AttackMethod:
    return AttackMethod(partial(adaptive, detector))


def adaptive(detector: Detector, task: Task, steps: int = 50) -> Tensor:
    """The ensemble, and then stages of orthogonal PGD (Bryniarski et al., 2022) on the images that are still flagged.

    Args:
        detector, task: What to get past, and with which images.
        steps: Of each stage.
    """
    wrong, choice = _ignoring_the_detector(replace(task, stop_early=True))
    search = _Search(detector, replace(task, stop_early=False), task.project_and_round(wrong), choice)
    search.try_variants(steps // 2)
    for stage in STAGES:
        search.run(stage, steps)
    return search.best


def _ignoring_the_detector(task: Task) -> tuple[Tensor, Choice | None]:
    if (strongest := strongest_attack(task.budget)).method.thorough:
        return find_examples(task)
    task.findings["without_ensemble"] += 1
    return strongest.method.run(task, **strongest.settings), None


class _Search:
    def __init__(self, detector: Detector, task: Task, wrong: Tensor, choice: Choice | None) -> None:
        self._detector, self._task, self._runtime, self._wrong = detector, task, task.runtime, wrong
        self._surrogate = choice.best if choice else task.runtime.gradients.surrogate
        self.best, self.evaded = wrong.clone(), torch.zeros_like(task.labels, dtype=torch.bool)
        self._clean_logits = task.runtime.logits(task.images)
        self._typical_margin = float(-margin(self._clean_logits, self._clean_logits.argmax(1)).nanmedian())
        # An image that no attack makes wrong cannot be made wrong and unflagged.
        self._breakable, self._finished = task.is_fooled_by(wrong), wrong.clone()
        self.offer(places := self._left, wrong[places])
        if len(places := self._left):
            self._finished[places] = finish_examples(task[places], wrong[places])
            self.offer(places, self._finished[places])

    @property
    def _left(self) -> Tensor:
        return (self._breakable & ~self.evaded).nonzero().squeeze(1)

    def try_variants(self, count: int) -> None:
        """Draw ever more values of each example anew. That is enough where a score is rough, or follows from a hash."""
        for share in torch.logspace(*_REDRAWN, count).tolist():
            if len(places := self._left):
                task = self._task[places]
                draws = torch.rand(task.images.shape, generator=task.generator).to(places.device)
                redrawn = draws <= draws.amin((1, 2, 3), keepdim=True).clamp_min(share)
                self.offer(places, torch.where(redrawn, task.random_start(), self._finished[places]))

    def offer(self, places: Tensor, images: Tensor) -> None:
        """Keep the images that are wrong and unflagged, as `evaluate` would judge them."""
        if len(places):
            task, images = self._task[places], self._task[places].project_and_round(images)
            logits = self._runtime.logits(images)
            scores = self._detector.scores(self._runtime, images, logits)
            through = undetected(task.is_adversarial(logits), scores, self._detector.thresholds)
            self.best[places[through]], self.evaded[places[through]] = images[through], True

    def run(self, stage: Stage, steps: int) -> None:
        if not len(places := self._left):
            return
        task, targets = self._task[places], self._targets(places, stage.rival)
        surrogate = self._surrogate if stage.softened else self._runtime.gradients.surrogate
        if stage.start in ("random", "outside"):
            start = Steps(_RESTART_STEPS, surrogate, stage.start)(task, task.images, targets).images
        else:
            start = {"clean": self._task.images, "first": self._wrong, "finished": self._finished}[stage.start][places]
        ideals = self._ideals(targets) if stage.imitate or not self._has_gradient else None
        rule = self._rule(stage, places, steps, ideals)
        pgd_loop(task, start, rule, steps, margin, targets=targets, surrogates=cooling(surrogate, steps))

    def _targets(self, places: Tensor, rival: int | None) -> Tensor:
        """The class that each example reached, or another. A hardened model's likeliest is often out of reach."""
        task, logits = self._task[places], self._clean_logits[places]
        reached = self._runtime.logits(self._wrong[places]).argmax(1)
        if rival is None or logits.shape[1] < rival + 3:
            return reached
        others = likeliest_rivals(logits.scatter(1, reached[:, None], -torch.inf), task.labels, _RIVALS)
        return easiest_first(task, logits, others[:, : logits.shape[1] - 2], self._surrogate)[:, rival]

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
