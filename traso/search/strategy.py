"""Attack strategies, and the records of a search for one."""

from dataclasses import dataclass

import numpy as np

from traso.budget import Budget
from traso.data.pixels import Array


@dataclass(frozen=True)
class Strategy:
    """The settings of PGD."""

    eps: float
    step_size: float
    steps: int

    @classmethod
    def standard(cls, budget: Budget) -> "Strategy":
        return cls(budget.eps, budget.eps / 4, 10)

    @classmethod
    def of(cls, genes: Array) -> "Strategy":
        return cls(float(genes[0]), float(genes[1]), round(float(genes[2])))

    def __str__(self) -> str:
        return f"ε {self.eps * 255:.1f}/255, {self.steps} steps of {self.step_size * 255:.1f}/255"


def search_space(budget: Budget) -> tuple[Array, Array]:
    """The lowest and highest genes: the paper's at 8/255, and in proportion at any other budget."""
    eps = budget.eps
    widest = min(2 * eps, 1.0) if budget.norm == "linf" else 2 * eps
    return np.array([eps / 4, eps / 8, 4]), np.array([widest, eps / 2, 20])


@dataclass(frozen=True)
class Search:
    epoch: int
    lr: float
    population: Array  # (generations + 1, population, 3): ε, step size and steps, the fittest first
    fitness: Array  # (generations + 1, population)
    evaluations: int  # distinct strategies that were scored

    @property
    def best(self) -> Strategy:
        return Strategy.of(self.population[-1, 0])

    @property
    def best_fitness(self) -> float:
        return float(self.fitness[-1, 0])
