"""One search for the best strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from traso.budget import Budget
from traso.callbacks import Progress, no_progress
from traso.data.pixels import Array
from traso.errors import InputError
from traso.search.strategy import Search, Strategy, search_space
from traso.seeds import derive_seed

# Gradient passes an image for one candidate: its attack, the standard one, the step and the losses.
PASSES_PER_CANDIDATE = 28


@dataclass(frozen=True)
class SearchSize:
    """The defaults are the paper's."""

    population: int = 30
    generations: int = 20
    probe_size: int = 200

    def __post_init__(self) -> None:
        if self.population < 2 or self.generations < 0 or self.probe_size < 2:
            raise InputError("A search needs a population and a probe of 2 or more, and 0 or more generations.")

    @property
    def candidates(self) -> int:
        return self.population * (self.generations + 1)

    @property
    def passes(self) -> int:
        return self.candidates * self.probe_size * PASSES_PER_CANDIDATE

    @classmethod
    def within(cls, passes: float) -> "SearchSize":
        """The largest search that costs no more than so many gradient passes, or else the smallest of all."""
        sizes = [cls(), cls(20, 10), cls(12, 6), cls(10, 4, 128), cls(8, 3, 100), cls(6, 2, 64), cls(5, 1, 48)]
        return next((size for size in sizes if size.passes <= passes), cls(4, 1, 32))


def optimize_strategy(
    fitness: Callable[[Strategy], float],
    budget: Budget,
    size: SearchSize,
    *,
    lr: float,
    epoch: int = 0,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Search:
    from traso.search.genetic import evolve

    if budget.eps == 0:
        raise InputError("A search needs a budget above 0, such as --eps 8/255.")
    scores: dict[Strategy, float] = {}
    asked = 0

    def score(genes: Array) -> float:
        nonlocal asked
        strategy = Strategy.of(genes)
        if strategy not in scores:
            scores[strategy] = fitness(strategy)
        progress("searching", asked := asked + 1, size.candidates)
        return scores[strategy]

    progress("searching", 0, size.candidates)
    generations = evolve(score, search_space(budget), size.population, derive_seed(seed, "search", epoch))
    populations, fitnesses = zip(*islice(generations, size.generations + 1), strict=True)
    return Search(epoch, lr, np.stack(populations), np.stack(fitnesses), len(scores))
