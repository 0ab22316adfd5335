"""The paper's genetic algorithm, on pymoo."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import Problem
from pymoo.core.repair import Repair
from pymoo.core.selection import Selection
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.mutation.pm import PM
from pymoo.operators.sampling.lhs import LHS

from traso.data.pixels import Array

_ELITE = 5


class _WholeSteps(Repair):  # type: ignore[misc]
    """pymoo's own rounding would round ε and the step size too."""

    def _do(self, problem: Problem, genes: Array, **kwargs: Any) -> Array:
        return np.column_stack([genes[:, :2], genes[:, 2].round()])


class _EliteByRank(Selection):  # type: ignore[misc]
    """The best few are the parents, copied in proportion to their rank and paired at random."""

    def _do(self, problem: Problem, population: Any, matings: int, parents: int, **kwargs: Any) -> Array:
        elite = np.argsort(population.get("F")[:, 0], kind="stable")[:_ELITE]
        ranked = np.repeat(elite, np.arange(len(elite), 0, -1))
        copies = ranked[np.arange(matings * parents) * len(ranked) // (matings * parents)]
        return kwargs["random_state"].permutation(copies).reshape(matings, parents)


def evolve(
    score: Callable[[Array], float], space: tuple[Array, Array], population: int, seed: int
) -> Iterator[tuple[Array, Array]]:
    """Yield each generation's genes and fitness, the fittest first, for as long as they are asked for."""
    algorithm = GA(
        pop_size=population,
        sampling=LHS(),
        selection=_EliteByRank(),
        crossover=SBX(prob=0.7, eta=20),
        mutation=PM(prob=1, prob_var=1 / 3, eta=20),
        repair=_WholeSteps(),
        eliminate_duplicates=False,
    )
    algorithm.setup(Problem(n_var=3, n_obj=1, xl=space[0], xu=space[1]), termination=NoTermination(), seed=seed)
    while True:
        children = algorithm.ask()
        # pymoo minimises.
        children.set("F", np.array([[-score(genes)] for genes in children.get("X")]))
        algorithm.tell(infills=children)
        genes, costs = algorithm.pop.get("X", "F")
        order = np.argsort(costs[:, 0], kind="stable")
        yield genes[order], -costs[order, 0]
