"""The ensemble's successive halving: who is nearest to breaking, and so gets the next effort.

An entrant is an image with a target class. Its gap is the share of the clean margin that it has yet to close,
so 0 breaks the image, whatever the scale of the logits.
"""

import torch
from torch import Tensor

from traso.attacks.efforts import Effort
from traso.attacks.losses import margin
from traso.attacks.task import Task

_TINY = 1e-30
# Outside these gaps, the error of bfloat16 could decide who goes on, or hide that nothing has moved.
_ROUGH_GAPS = (0.1, 0.97)
# A wave takes in those whose gap is at most this many times the largest gain of the wave before.
_WIDENING = 1.5


def gap_left(reached: Tensor, clean_margin: Tensor) -> Tensor:
    return (reached / clean_margin.clamp_max(-_TINY)).nan_to_num(1.0).clamp_min(0)


class Entrants:
    """Each entrant's best point and gap. `targets` has a row of classes for each image of the task."""

    def __init__(self, task: Task, logits: Tensor, targets: Tensor) -> None:
        self._task, self._each = task, targets.shape[1]
        self._owners = torch.arange(len(task), device=targets.device).repeat_interleave(self._each)
        self._targets = targets.flatten()
        self._clean_margin = margin(logits[self._owners], task.labels[self._owners], self._targets)
        self._points, self.gaps = task.images[self._owners], torch.ones_like(self._clean_margin)
        self.promising = torch.zeros_like(self.gaps, dtype=torch.bool)  # by the outlook of its last effort
        self.broken = torch.zeros_like(task.labels, dtype=torch.bool)

    @property
    def best_points(self) -> Tensor:
        """For each image, an example that breaks it, or else the point at which it is nearest to that."""
        shortfall = (-self._clean_margin).clamp_min(_TINY) * self.gaps
        return self._points[self._least(shortfall.nan_to_num(torch.inf).masked_fill(self.gaps < 0, -torch.inf))]

    @property
    def leaders(self) -> Tensor:
        """The nearest entrant of each image that is not broken."""
        return self._least(self.gaps)[~self.broken]

    @property
    def stuck(self) -> Tensor:
        """The leaders that nothing has moved."""
        return (leaders := self.leaders)[self.gaps[leaders] >= 1]

    def within(self, reach: float, each: int | None = None) -> Tensor:
        """The entrants of unbroken images whose gap is no larger, nearest first; `each` of an image at most."""
        ranks = self.gaps.view(-1, self._each).argsort(stable=True).argsort().flatten()
        rows = ((self.gaps <= reach) & (ranks < (each or self._each)) & ~self.broken[self._owners]).nonzero().squeeze(1)
        return rows[self.gaps[rows].argsort(stable=True)]

    def next_wave(self, served: Tensor, reach: float, each: int | None) -> Tensor:
        """The nearest within reach that have not been served, and no more than have."""
        waiting = self.within(reach, each)
        return waiting[~torch.isin(waiting, served)][: len(served)]

    def widen(self, effort: Effort, wave: Tensor, each: int | None = None) -> float:
        """Spend the effort on a wave, and then on the next nearest for as long as its gains could break those.

        Returns the largest gain.
        """
        gains, served = [0.0], wave[:0]
        while len(wave):
            gains.append(float(self.spend(effort, wave).max()))
            served = torch.cat([served, wave])
            wave = self.next_wave(served, _WIDENING * gains[-1], each)
        return max(gains)

    def spend(self, effort: Effort, entrants: Tensor) -> Tensor:
        """Spend the effort on these entrants, and return by how much each gap has shrunk."""
        before = self.gaps[entrants]
        for rows in entrants.sort().values.split(4 * self._task.runtime.block_size):
            owners = self._owners[rows]
            result = effort(self._task[owners], self._points[rows], self._targets[rows], owners)
            gaps, fooled = gap_left(result.value, self._clean_margin[rows]), result.broken.clone()
            decisive = ((gaps < _ROUGH_GAPS[0]) | (gaps > _ROUGH_GAPS[1])) & ~torch.isin(owners, owners[fooled])
            gaps[decisive], fooled[decisive] = self._measure(rows[decisive], result.images[decisive])
            gaps = gaps.masked_fill(fooled, -1)
            better = gaps <= self.gaps[rows]
            self._points[rows[better]], self.gaps[rows[better]] = result.images[better], gaps[better]
            self.broken[owners[fooled]] = True
            if result.outlook is not None:
                self.promising[rows] = result.outlook >= 0
        return before - self.gaps[entrants].clamp_min(0)

    def _measure(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The gaps as the verifier would find them, and which of the points it would call examples."""
        task = self._task[self._owners[rows]]
        logits = task.runtime.logits(task.project_and_round(points))
        reached = margin(logits, task.labels, self._targets[rows])
        return gap_left(reached, self._clean_margin[rows]), task.is_adversarial(logits)

    def _least(self, values: Tensor) -> Tensor:
        first = torch.arange(0, len(values), self._each, device=values.device)
        return first + values.view(-1, self._each).argmin(1)
