"""Where benign scores end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from traso.detect.calibration.guarantee import fpr_bound


@dataclass(frozen=True)
class Thresholds:
    """An image is benign only if lower ≤ score ≤ upper."""

    reference: Tensor  # the clean calibration scores, sorted
    lower_count: int  # the rank of the lower threshold; 0 for none
    upper_count: int  # the rank of the upper one, from the top
    cuts: tuple[float, float] | None = None  # thresholds that were chosen elsewhere, in place of those ranks
    # The scores of calibration images after each harmless change that the bound also holds under.
    varied: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, scores: Tensor, lower_count: int, upper_count: int) -> Thresholds:
        return cls(ordered(scores).sort().values, lower_count, upper_count)

    @classmethod
    def place(cls, scores: Tensor, tail_count: int, lower_share: float) -> Thresholds:
        """Give the lower tail its share of the count. Unless that share is zero, each tail gets one at least."""
        lower = min(max(round(lower_share * tail_count), 1), tail_count - 1) if lower_share else 0
        return cls.of(scores, lower, tail_count - lower)

    @classmethod
    def at(cls, scores: Tensor, lower: float | None, upper: float) -> Thresholds:
        """Put thresholds at given scores, with the counts of the nearest order statistics inside, for the bound."""
        return replace(cls.of(scores, *_counts(scores, lower, upper)), cuts=(0.0 if lower is None else lower, upper))

    def widened(self, varied: Mapping[str, Thresholds]) -> Thresholds:
        """Move the thresholds out to those of each harmless change, so that every one keeps its own bound."""
        if not varied:
            return self
        every = [self, *varied.values()]
        lower = min(each.lower for each in every) if self.lower_count else None
        widest = self.at(self.reference, lower, max(each.upper for each in every))
        return replace(widest, varied={kind: each.reference for kind, each in varied.items()})

    @property
    def lower(self) -> float:
        if not self.lower_count:
            return -math.inf
        return self.cuts[0] if self.cuts else float(self.reference[self.lower_count - 1])

    @property
    def upper(self) -> float:
        return self.cuts[1] if self.cuts else float(self.reference[-self.upper_count])

    @property
    def fpr_bound(self) -> float:
        """The highest of the bounds for unchanged images and for each harmless change."""
        tails = [(self.lower_count + self.upper_count, len(self.reference))]
        lower = self.lower if self.lower_count else None
        tails += [(sum(_counts(scores, lower, self.upper)), len(scores)) for scores in self.varied.values()]
        return max(fpr_bound(count, n) if count <= n else 1.0 for count, n in tails)

    def side(self, scores: Tensor) -> Tensor:
        """−1 below the lower threshold, 0 for benign, and 1 above the upper one or not a number."""
        return (~(scores <= self.upper)).to(torch.int8) - (scores < self.lower).to(torch.int8)

    def flags(self, scores: Tensor) -> Tensor:
        return self.side(scores) != 0

    def is_close_call(self, scores: Tensor) -> Tensor:
        """Which scores are near a threshold: within a tenth of the span of the 2% of clean scores around it."""
        close, reach = torch.zeros_like(scores, dtype=torch.bool), max(1, len(self.reference) // 100)
        for threshold in (self.lower, self.upper) if self.lower_count else (self.upper,):
            rank = min(int(torch.searchsorted(self.reference, threshold)), len(self.reference) - 1)
            around = self.reference[max(0, rank - reach) : rank + reach + 1]
            close |= (scores - threshold).abs() <= (around[-1] - around[0]) / 20
        return close

    def suspicion(self, scores: Tensor) -> Tensor:
        """One score for a ROC curve. With two tails, it is minus the rank in the nearer one."""
        if not self.lower_count:
            return ordered(scores).clamp(-1e300, 1e300)
        return -torch.minimum(*self._ranks(scores))

    def p_values(self, scores: Tensor) -> Tensor:
        """The chance of a clean image at least so far out. Each tail weighs by its share of the false alarms."""
        total = self.lower_count + self.upper_count
        low, high = ((1 + rank).double() * total / (len(self.reference) + 1) for rank in self._ranks(scores))
        return torch.minimum(low / self.lower_count, high / self.upper_count).clamp_max(1)

    def _ranks(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """How many clean scores are as low, and how many as high."""
        scores = ordered(scores)
        from_top = len(self.reference) - torch.searchsorted(self.reference, scores)
        return torch.searchsorted(self.reference, scores, right=True), from_top


def _counts(scores: Tensor, lower: float | None, upper: float) -> tuple[int, int]:
    """The ranks, from each end, of the nearest scores within the thresholds."""
    return 0 if lower is None else int((scores < lower).sum()) + 1, int((ordered(scores) > upper).sum()) + 1


def ordered(scores: Tensor) -> Tensor:
    return scores.nan_to_num(nan=torch.inf, posinf=torch.inf, neginf=-torch.inf).contiguous()


def best_share(clean: Tensor, families: Sequence[Tensor], shares: Sequence[float], rate: float) -> tuple[float, float]:
    """The lower tail's share that catches most, as a mean over attack families, and what it catches."""
    count = min(max(round(rate * len(clean)), 2), len(clean))

    def caught(share: float) -> float:
        thresholds = Thresholds.place(clean, count, share)
        # Bit depth leaves black-and-white images as they are, which would look like a perfect detector.
        if not max(thresholds.lower, float(clean.min())) < thresholds.upper:
            return 0.0
        return float(torch.stack([thresholds.flags(family).double().mean() for family in families]).mean())

    return max(((share, caught(share)) for share in shares), key=lambda pair: pair[1])


def cuts_by_score(clean: Tensor, families: Mapping[str, Tensor], *, two_sided: bool) -> tuple[float | None, float]:
    """The paper's rule: maximise S = TN · TP / (TP + FN), first below with the strong attacks, then above with all.

    A family is strong if its median score is below that of the clean images.
    """
    clean, lower = ordered(clean), None
    everything = ordered(torch.cat(list(families.values())))
    strong = [ordered(scores) for scores in families.values() if ordered(scores).median() < clean.median()]
    if two_sided:
        lower = -_best_cut(-clean, -torch.cat(strong), 0) if strong else float(clean.min())
    floor = -math.inf if lower is None else lower
    return lower, _best_cut(clean[clean >= floor], everything[everything >= floor], int((everything < floor).sum()))


def _best_cut(clean: Tensor, adversarial: Tensor, caught_already: int) -> float:
    """The best value to flag above. Only one at a clean score can be, since moving down to it loses nothing."""
    cuts = clean.sort().values
    passed = torch.searchsorted(cuts, cuts, right=True)
    caught = caught_already + len(adversarial) - torch.searchsorted(adversarial.sort().values, cuts, right=True)
    return float(cuts[(passed * caught * cuts.isfinite()).argmax()])
