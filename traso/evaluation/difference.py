"""The difference between two models' accuracies on the same images, and its uncertainty."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from traso.rates import Z, binomial_tail

_HALVINGS = 50


@dataclass(frozen=True)
class Difference:
    """New less old. Only the images on which the two disagree tell them apart."""

    lost: int
    gained: int
    total: int

    @classmethod
    def of(cls, old: Tensor, new: Tensor) -> Difference:
        return cls(int((old & ~new).sum()), int((new & ~old).sum()), len(old))

    @property
    def value(self) -> float:
        return (self.gained - self.lost) / self.total

    @cached_property
    def interval(self) -> tuple[float, float]:
        """Tango's (1998) 95% score interval, which holds with few images and with no disagreement at all."""
        return self._bound(-1.0), self._bound(1.0)

    @property
    def half_width(self) -> float:
        return (self.interval[1] - self.interval[0]) / 2

    @property
    def p_value(self) -> float:
        """How likely equal models are to lose so many: McNemar's exact test, one-sided."""
        return binomial_tail(self.lost, self.lost + self.gained, 0.5)

    def images_for(self, half_width: float) -> int:
        """Estimate how many images narrow the interval to this, if the models go on disagreeing as often."""
        total = self.total
        while True:
            lost, gained = (round(count * total / self.total) for count in (self.lost, self.gained))
            if Difference(lost, gained, total).half_width <= half_width:
                return total
            total = math.ceil(1.05 * total)

    def _bound(self, outside: float) -> float:
        inside = self.value
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if self._allows(middle) else (inside, middle)
        return inside

    def _allows(self, true: float) -> bool:
        """Whether the score test accepts this true difference."""
        lost, gained, total = self.lost, self.gained, self.total
        # The likeliest chance of losing an image, given that difference, is the root of a quadratic.
        linear, constant = (2 * total - gained + lost) * true - gained - lost, -lost * true * (1 - true)
        losing = (math.sqrt(max(0.0, linear**2 - 8 * total * constant)) - linear) / (4 * total)
        return (gained - lost - total * true) ** 2 <= Z**2 * total * (2 * losing + true * (1 - true))

    def __str__(self) -> str:
        low, high = self.interval
        return f"{100 * self.value:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
