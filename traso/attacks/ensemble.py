"""The default attack of `evaluate`: it leaves fewer images than AutoAttack, for a fraction of the passes."""

from dataclasses import replace

import torch
from torch import Tensor

from traso.attacks.closing import close
from traso.attacks.efforts import Steps, cosine_step
from traso.attacks.entrants import Entrants, gap_left
from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.pgd_loop import pgd_loop
from traso.attacks.placing import find_patches
from traso.attacks.posing import find_poses
from traso.attacks.task import Task
from traso.attacks.trial import Choice, choose_surrogates
from traso.runtime.surrogate import Surrogate
from traso.threats import Patch, Spatial, per_image

_OPENING_STEPS, _FINISHING_STEPS = 4, 20
_SCREENED, _TARGETS, _RESTARTED_TARGETS = 24, 9, 4
# The largest gaps that go on: to twelve steps, to the first restart, and to float32.
_FIRST_REACH, _RESTART_REACH, _EXACT_REACH = 0.55, 0.4, 0.06
# For later restarts it is this, and so many times the largest gain of a restart so far.
_LEAST_REACH, _HOPE = 0.1, 3.0
# An attack from outside the budget does best when cooler than one from within: by this share, or at this temperature.
_OUTSIDE_SHARE, _MILD = 0.6, 0.3


def ensemble(task: Task) -> Tensor:
    """Follow the gradients that suit the model best, then spend restarts and queries on those nearest to breaking."""
    if isinstance(task.budget, Spatial):
        return find_poses(task)
    until_broken = replace(task, stop_early=True)
    images = find_patches(until_broken) if isinstance(task.budget, Patch) else find_examples(until_broken)[0]
    # An example that is kept or shown to a detector is not left at the first point that fooled the model.
    return images if task.stop_early else finish_examples(task, images)


def finish_examples(task: Task, images: Tensor) -> Tensor:
    """Make examples as wrong as the budget allows."""
    finished = pgd_loop(task, images, cosine_step(_FINISHING_STEPS, 1.0), _FINISHING_STEPS, keep_best=True).images
    return torch.where(per_image(task.is_fooled_by(finished)), finished, images)


def find_examples(task: Task) -> tuple[Tensor, Choice | None]:
    """Return the first example found of each image, and the backward passes that suit the model, if it came to that."""
    opening = Steps(_OPENING_STEPS, task.runtime.gradients.surrogate)(task, task.images)
    if opening.broken.all():
        return opening.images, None
    choice = choose_surrogates(task, opening)
    if choice.best != choice.own and len(rows := (~opening.broken).nonzero().squeeze(1)):
        opening.take_examples(rows, Steps(2 * _OPENING_STEPS, choice.best)(task[rows], task.images[rows]))
    if not opening.broken.all():
        opening.images[~opening.broken] = _attack_by_target(task[~opening.broken], choice)
    return opening.images, choice


def _attack_by_target(task: Task, choice: Choice) -> Tensor:
    logits, has_gradients = task.runtime.logits(task.images), task.runtime.gradients.usable
    entrants = Entrants(task, logits, _choose_targets(task, logits, choice))
    roughness = _follow_gradients(entrants, choice)
    restarts = [*_restarts(choice, 24), Steps(24, choice.best, "random"), Steps(24, choice.own, "outside", 1.0)]
    broken_at_last = close(entrants, list(dict.fromkeys(restarts)), roughness, has_gradients=has_gradients)
    masked = 0 if has_gradients else len(entrants.leaders)
    task.findings.update(still_breaking=broken_at_last, unmoved=len(entrants.stuck), masked=masked)
    return entrants.best_points


def _choose_targets(task: Task, logits: Tensor, choice: Choice) -> Tensor:
    """Rank a long list of target classes by one step, since the likeliest is often not the easiest to reach."""
    rivals = likeliest_rivals(logits, task.labels, _SCREENED)
    if rivals.shape[1] <= _TARGETS:
        return rivals
    return easiest_first(task, logits, rivals, choice.best)[:, :_TARGETS]


def easiest_first(task: Task, logits: Tensor, rivals: Tensor, surrogate: Surrogate) -> Tensor:
    """Order each image's target classes by how much of the margin one step closes."""
    trial, gaps = replace(task, stop_early=False), []
    for targets in rivals.T:
        stepped = pgd_loop(trial, task.images, cosine_step(1), 1, margin, targets=targets, surrogates=[surrogate])
        reached = margin(task.runtime.logits(stepped.images, exact=False), task.labels, targets)
        gaps.append(gap_left(reached, margin(logits, task.labels, targets)))
    return rivals.gather(1, torch.stack(gaps, 1).argsort(stable=True))


def _follow_gradients(entrants: Entrants, choice: Choice) -> float:
    """Run the rounds of PGD. Returns the largest gain of a restart, which shows how rough the model is."""
    entrants.spend(Steps(3, choice.best), entrants.within(1.0))
    entrants.widen(Steps(12, choice.best), torch.cat([entrants.within(_FIRST_REACH), entrants.leaders]).unique())
    heat, reach, roughness, each = choice.best.temperature, _RESTART_REACH, 0.0, _RESTARTED_TARGETS
    polish = Steps(24, replace(choice.best, temperature=heat / 10), first_size=0.5 if heat else 2.0)
    for effort in (*_restarts(choice, 12), polish):
        roughness = max(roughness, entrants.widen(effort, entrants.within(reach, each), each))
        reach = min(_LEAST_REACH + _HOPE * roughness, _RESTART_REACH)
    entrants.widen(Steps(30, choice.own, first_size=0.3, exact=True), entrants.within(_EXACT_REACH, each), each)
    return roughness


def _restarts(choice: Choice, steps: int) -> list[Steps]:
    """The restarts to try: from outside the budget, and from within by the second-best surrogate."""
    heat = choice.best.temperature
    heats = dict.fromkeys((min(heat, max(_MILD, _OUTSIDE_SHARE * heat)), min(heat, _MILD)))
    outside = [Steps(steps, replace(choice.best, temperature=own), "outside", 1.0) for own in heats]
    return [*outside, Steps(steps, choice.other, "random")]
