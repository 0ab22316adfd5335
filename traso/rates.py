"""Counted figures and their uncertainty."""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Rate:
    count: int
    total: int

    @classmethod
    def of(cls, hits: Tensor) -> "Rate":
        return cls(int(hits.sum()), len(hits))

    @property
    def value(self) -> float | None:
        """None where there was nothing to count."""
        return self.count / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        if not self.total:
            return 0.0, 1.0
        centre = self.count + Z**2 / 2
        spread = Z * (self.count * (self.total - self.count) / self.total + Z**2 / 4) ** 0.5
        scale = self.total + Z**2
        return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)

    def __str__(self) -> str:
        if not self.total:
            return "none to count"
        low, high = self.interval
        return f"{self.count / self.total:.2%} ({self.count}/{self.total}; {low:.1%} to {high:.1%})"


def rates_by_class(hits: Tensor, labels: Tensor) -> dict[int, Rate]:
    totals = torch.bincount(labels)
    counts = torch.bincount(labels[hits], minlength=len(totals))
    return {label: Rate(int(counts[label]), int(totals[label])) for label in labels.unique().tolist()}


def balanced_rate(hits: Tensor, labels: Tensor) -> float:
    """The mean over the classes that are present."""
    rates = rates_by_class(hits, labels).values()
    return sum(rate.count / rate.total for rate in rates) / len(rates)
