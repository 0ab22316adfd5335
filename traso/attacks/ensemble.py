"""The default attack of `evaluate`: AutoAttack's verdicts for a fraction of its passes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.attacks.ascent import ascend
from traso.attacks.authors import SQUARE_QUERIES, aimed_square, square
from traso.attacks.bypass import Bypass
from traso.attacks.losses import likeliest_rivals
from traso.attacks.masking import gradients_predict, unbounded_attack_succeeds
from traso.attacks.norms import per_image
from traso.attacks.task import Task
from traso.attacks.tournament import cosine_step, tournament

_SAMPLE, _SAMPLE_QUERIES = 8, 150
_RIVALS, _RIVAL_QUERIES = 5, 1000
_FINISHING_STEPS = 20


@dataclass
class _Best:
    """The best example of each image so far, as float32 judges it."""

    task: Task
    images: Tensor
    broken: Tensor
    gain: Tensor  # in the lead over the label; known only for images that stand
    clean_lead: Tensor

    @property
    def standing(self) -> Tensor:
        """Nearest to breaking first."""
        rows = (~self.broken).nonzero().squeeze(1)
        return rows[(self.gain[rows] / self.clean_lead[rows]).argsort(stable=True)]

    @property
    def sample(self) -> Tensor:
        """Both ends: a missed example is likeliest among the nearest, and a useless gradient among the furthest."""
        rows = self.standing
        return torch.cat([rows[: _SAMPLE // 2], rows[-_SAMPLE // 2 :]]).unique()

    def offer(self, rows: Tensor, images: Tensor) -> Tensor:
        """Keep those that are better. Returns their gains."""
        task = self.task[rows]
        logits = task.runtime.logits(task.admit(images))
        gain = task.lead(logits) - self.clean_lead[rows]
        better = gain > self.gain[rows]
        self.images[rows[better]], self.gain[rows[better]] = images[better], gain[better]
        self.broken[rows] |= task.is_won(logits)
        return gain


def ensemble(task: Task) -> Tensor:
    """Follow gradients, check on a sample that they could be followed, and if not go on without them."""
    search = replace(task, stop_early=True)
    images, broken = tournament(search)
    if not broken.all():
        rest = search[~broken]
        lead = rest.lead(rest.runtime.logits(rest.images))
        best = _Best(rest, rest.images.clone(), torch.zeros_like(lead, dtype=torch.bool), torch.zeros_like(lead), lead)
        best.offer(best.standing.sort().values, images[~broken])
        _check_and_go_on(best)
        images[~broken] = best.images
    if task.stop_early:
        return images
    # An example that is kept or shown to a detector is not left at the first point that fooled the model.
    finished = ascend(task, images, cosine_step(_FINISHING_STEPS, 1.0), _FINISHING_STEPS, keep_best=True).images
    return torch.where(per_image(task.is_won_by(finished)), finished, images)


def _check_and_go_on(best: _Best) -> None:
    task, fast, bypass = best.task, best.task.runtime.fast, Bypass(best.task.runtime.exact)
    if not len(best.standing):
        return
    sample = task[best.sample]
    honest = gradients_predict(sample) and unbounded_attack_succeeds(sample, fast)
    suspect = not honest or _stuck(best).any() or _gradients_differ(sample, bypass)
    bypassed = bool(suspect) and _bypass_beats_gradients(best, bypass)
    task.findings["bypassed"] += bypassed
    honest = honest and not bypassed and _passes_spot_check(best)

    # Even an honest model can have a zero gradient at some images.
    rows = best.standing[_stuck(best)[best.standing]] if honest else best.standing
    if not len(rows):
        return
    stuck, beaten = _stuck(best), _square_beats_gradients(best, rows)
    if beaten and not honest:
        _square_at_each_rival(best)
    if len(standing := best.standing):
        twin = bypass if bypassed else fast
        masked = not honest and (beaten or not unbounded_attack_succeeds(task[best.sample], twin))
        task.findings.update({"masked": len(standing)} if masked else {"zero_gradients": int(stuck[standing].sum())})


def _bypass_beats_gradients(best: _Best, bypass: Bypass) -> bool:
    rows = best.standing
    before = best.gain[rows]
    return _is_clearly_further(best.offer(rows, tournament(best.task[rows], bypass)[0]), before)


def _passes_spot_check(best: _Best) -> bool:
    rows = best.sample
    return not len(rows) or not (_square_beats_gradients(best, rows, _SAMPLE_QUERIES) or best.broken[rows].any())


def _is_clearly_further(gain: Tensor, before: Tensor) -> bool:
    """By a tenth, on a quarter of the images."""
    return bool((gain > 1.1 * before).float().mean() >= 0.25)


def _stuck(best: _Best) -> Tensor:
    """Images that no attack has moved at all."""
    return ~best.broken & (best.gain <= 0)


def _gradients_differ(task: Task, bypass: Bypass) -> bool:
    """Whether the model does more to its input than rescale it."""
    own, around = (task.runtime.gradient(task.images, task.lead, twin)[1] for twin in (task.runtime.exact, bypass))
    return bool(F.cosine_similarity(own.flatten(1), around.flatten(1), eps=1e-20).mean() < 0.9)


def _square_beats_gradients(best: _Best, rows: Tensor, queries: int = SQUARE_QUERIES) -> bool:
    """Run Square. An attack that only asks for outputs should not get further than one that has the gradients."""
    before = best.gain[rows]
    gain = best.offer(rows, square(best.task[rows], queries))
    best.task.findings["broken_by_square"] += int(best.broken[rows].sum())
    return _is_clearly_further(gain, before)


def _square_at_each_rival(best: _Best) -> None:
    """Left to itself, Square stays with the first class that gains, which is often not the nearest."""
    task = best.task
    for aims in likeliest_rivals(task.runtime.logits(task.images), task.labels, _RIVALS).T:
        if len(rows := best.standing):
            best.offer(rows, aimed_square(task[rows], _RIVAL_QUERIES, aims[rows]))
