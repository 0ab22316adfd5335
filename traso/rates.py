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
    def of(cls, hits: Tensor) -> Rate:
        return cls(int(hits.sum()), len(hits))

    @property
    def value(self) -> float | None:
        """The share, or None where there was nothing to count."""
        return self.count / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        if not self.total:
            return 0.0, 1.0
        return _wilson(self.count, self.total, self.count * (self.total - self.count) / self.total)

    def __str__(self) -> str:
        if not self.total:
            return "none to count"
        low, high = self.interval
        return f"{self.count / self.total:.2%} ({self.count}/{self.total}; {low:.1%} to {high:.1%})"


@dataclass(frozen=True)
class ClusteredRate(Rate):
    """A rate of several verdicts on each image. Only the images are independent."""

    images: int
    scatter: float  # the sum of the squared deviations of the images' own rates

    @classmethod
    def of(cls, hits: Tensor) -> ClusteredRate:
        """Count verdicts whose first axis is the images."""
        shares = hits.flatten(1).double().mean(1)
        return cls(int(hits.sum()), hits.numel(), len(hits), float((shares - shares.mean()).square().sum()))

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the mean of the images' rates, with their scatter in place of a coin's."""
        return _wilson(self.images * self.count / self.total, self.images, self.scatter)


def _wilson(hits: float, trials: int, scatter: float) -> tuple[float, float]:
    centre, spread, scale = hits + Z**2 / 2, Z * (scatter + Z**2 / 4) ** 0.5, trials + Z**2
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


@dataclass(frozen=True)
class Agreement:
    """An accuracy beside that of chance: of the same answers in a random order."""

    rate: Rate
    chance: float

    @classmethod
    def of(cls, predictions: Tensor, labels: Tensor, classes: int) -> Agreement:
        """Compare predictions with labels. Images of one class are judged against a blind guess."""
        answers, truths = (own[own >= 0].bincount(minlength=classes).double() for own in (predictions, labels))
        chance = float(answers @ truths) / len(labels) ** 2 if truths.count_nonzero() > 1 else 1 / classes
        return cls(Rate.of(predictions == labels), chance)

    @property
    def kappa(self) -> float:
        """Cohen's kappa: 0 at chance, and 1 if every answer is right."""
        return (self.rate.count / self.rate.total - self.chance) / (1 - self.chance)

    @property
    def p_value(self) -> float:
        """How likely chance is to do as well."""
        return binomial_tail(self.rate.count, self.rate.total, self.chance)

    @property
    def is_near_chance(self) -> bool:
        """Hardly above chance; or modest, on so few images that chance could well match it."""
        return self.kappa <= 0.1 or (self.kappa < 0.4 and self.p_value > 0.05)


def binomial_tail(count: int, total: int, chance: float) -> float:
    """The probability of `count` successes or more."""
    trials = torch.distributions.Binomial(total, torch.tensor(chance, dtype=torch.float64))
    return float(trials.log_prob(torch.arange(count, total + 1, dtype=torch.float64)).exp().sum())


def rates_by_class(hits: Tensor, labels: Tensor) -> dict[int, Rate]:
    totals = torch.bincount(labels)
    counts = torch.bincount(labels[hits], minlength=len(totals))
    return {label: Rate(int(counts[label]), int(totals[label])) for label in labels.unique().tolist()}


def balanced_rate(hits: Tensor, labels: Tensor) -> float:
    """The mean over the classes that are present."""
    rates = rates_by_class(hits, labels).values()
    return sum(rate.count / rate.total for rate in rates) / len(rates)


def median_of(values: Tensor) -> float | None:
    return float(values.median()) if len(values) else None
