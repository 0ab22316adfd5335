"""A short trial of backward passes on a few survivors, so that the ensemble uses those that suit the model."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from traso.attacks.efforts import Steps
from traso.attacks.entrants import gap_left
from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.pgd_loop import AttackResult
from traso.attacks.task import Task
from traso.errors import suppress_failure
from traso.runtime.surrogate import Surrogate

_IMAGES, _STEPS = 16, 6
_TEMPERATURES = (0.3, 1.0, 3.0)
# The model's own gradients are the cheapest, so others must close this many times as much of the margin.
_CLEARLY = 1.03
_NEARLY = 0.05


@dataclass(frozen=True)
class Choice:
    own: Surrogate  # what any other attack uses
    best: Surrogate
    other: Surrogate  # the runner-up


def choose_surrogates(task: Task, opening: AttackResult) -> Choice:
    """Try each surrogate on a few of the images that `opening` left. Any example that is found goes into `opening`."""
    robust = (~opening.broken).nonzero().squeeze(1)
    rows = robust[:: -(-len(robust) // _IMAGES)]
    sample, logits = task[rows], task.runtime.logits(task.images[rows])
    rivals = likeliest_rivals(logits, sample.labels, 1)[:, 0]
    clean_margin = margin(logits, sample.labels, rivals)
    own, merits = task.runtime.gradients.surrogate, {}
    for surrogate in _candidates(sample):
        # Some models cannot run with a surrogate, such as one that takes gradients of its own.
        with nullcontext() if surrogate == own else suppress_failure():
            result = Steps(_STEPS, surrogate)(sample, sample.images, rivals)
            opening.take_examples(rows, result)
            gaps = gap_left(result.value, clean_margin).masked_fill(result.broken, 0).clamp_max(1)
            # By the logarithm, since the last hundredths of a margin decide a verdict.
            merit = -float(torch.lerp(gaps, torch.ones_like(gaps), _NEARLY).log().mean())
            merits[surrogate] = merit * (_CLEARLY if surrogate == own else 1)
    task.findings["not_softened"] += not any(surrogate.temperature for surrogate in merits)
    ranked = sorted(merits, key=merits.__getitem__, reverse=True)
    return Choice(own, ranked[0], ranked[:2][-1])


def _candidates(task: Task) -> list[Surrogate]:
    gradients = task.runtime.gradients
    own = gradients.surrogate
    surrogates = [own, *(replace(own, bpda=gradients.has_cuts, temperature=heat) for heat in _TEMPERATURES)]
    if _differs(task, skipping := replace(own, skip_preprocessing=True)):
        surrogates += [replace(skipping, temperature=heat) for heat in (0.0, *_TEMPERATURES[:2])]
    if _differs(task, heated := replace(own, temperature=1.0, softmax_only=True)):
        surrogates.append(heated)
    return list(dict.fromkeys(surrogates))


def _differs(task: Task, surrogate: Surrogate) -> bool:
    """Whether the model has anything for this surrogate to change."""
    few, gradient = task[:2], task.runtime.gradient
    with suppress_failure():
        own, other = (gradient(few.images, few.margin, surrogate=how)[1].flatten(1) for how in (None, surrogate))
        return bool(torch.cosine_similarity(own, other, eps=1e-20).mean() < 0.95)
    return False
