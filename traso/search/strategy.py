"""Attack strategies, and the records of a search for one."""

import math
from dataclasses import dataclass, field, replace

from traso.data.pixels import Array
from traso.errors import InputError
from traso.search.rules import PAPER
from traso.threats import SLACK, Threat

# From a random start, steps must add up to more than ε in order to reach the far side of the budget.
_TRAVEL = 1.5


@dataclass(frozen=True)
class Strategy:
    """The settings of PGD."""

    eps: float
    step_size: float
    steps: int
    # Of noise that moves the image, and the budget with it, before the attack, as in N-FGSM.
    noise_size: float = field(default=0.0, kw_only=True)

    @classmethod
    def standard(cls, budget: Threat) -> Strategy:
        return cls(budget.eps, budget.eps / 4, 10)

    @classmethod
    def of(cls, genes: Array) -> Strategy:
        return cls(float(genes[0]), float(genes[1]), round(float(genes[2])), noise_size=float(genes[3:].sum()))

    @property
    def genes(self) -> tuple[float, ...]:
        return self.eps, self.step_size, self.steps, self.noise_size

    def times(self, share: float) -> Strategy:
        """Return it with all its sizes scaled."""
        return Strategy(share * self.eps, share * self.step_size, self.steps, noise_size=share * self.noise_size)

    def told(self, eps: float | None = None, step_size: float | None = None, steps: int | None = None) -> Strategy:
        """Return a copy with some settings changed. Steps that fall short get longer, unless their size is given."""
        if any(value is not None and value <= 0 for value in (eps, step_size, steps)):
            raise InputError("`attack_eps`, `step_size` and `steps` must be above 0.")
        eps, steps = eps or self.eps, steps or self.steps
        step_size = step_size or max(self.step_size, _TRAVEL * eps / steps)
        return Strategy(eps, step_size, steps, noise_size=self.noise_size)

    @property
    def reaches_eps(self) -> bool:
        return self.steps * self.step_size >= self.eps - SLACK


@dataclass(frozen=True)
class FoundStrategy(Strategy):
    """A strategy with the budget that it was found for."""

    budget: Threat

    def scaled_to(self, budget: Threat) -> Strategy:
        """Scale it in proportion to another budget in the same norm."""
        own = self.budget
        if own.norm != budget.norm or not 0 < own.eps < math.inf:
            raise InputError(f"The strategy was found for {own}, and this run is for {budget}. Leave one of them out.")
        scaled = self.times(budget.eps / own.eps)
        return replace(scaled, eps=min(scaled.eps, float(PAPER.space(budget)[1][0])))

    def __str__(self) -> str:
        eps, step, noise = (
            self.budget.format(own, roughly=True) for own in (self.eps, self.step_size, self.noise_size)
        )
        steps = f"{self.steps} steps" if self.steps > 1 else "1 step"
        return f"ε {eps}, {steps} of {step}" + (f", after noise of {noise}" if self.noise_size else "")


@dataclass(frozen=True)
class Search:
    epoch: float  # epochs trained before it
    lr: float
    population: Array  # (generations run + 1, population, genes): ε, step size, steps and any noise; the fittest first
    fitness: Array  # (generations run + 1, population)
    evaluations: int  # distinct strategies that were scored
    best: Strategy  # the fittest, or one of fewer steps that ties with it
    best_fitness: float
    noise: float  # fitnesses that are closer than this tie

    def found_for(self, budget: Threat) -> Search:
        own = self.best
        return replace(self, best=FoundStrategy(own.eps, own.step_size, own.steps, budget, noise_size=own.noise_size))
