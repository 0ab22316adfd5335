"""The genetic algorithm on pymoo, which minimises."""

from collections.abc import Callable, Iterator
from typing import Any

from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import Problem
from pymoo.core.repair import Repair
from pymoo.core.selection import Selection
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.mutation.pm import PM

from traso.data.pixels import Array
from traso.search.genetic import CROSSOVER, INDEX, MUTATION, Space, choose_parents, whole_steps


class _WholeSteps(Repair):  # type: ignore[misc]
    """Rounds the number of steps. pymoo's own repair would round ε and the step size too."""

    def _do(self, problem: Problem, genes: Array, **kwargs: Any) -> Array:
        return whole_steps(genes)


class _EliteByRank(Selection):  # type: ignore[misc]
    def _do(self, problem: Problem, population: Any, matings: int, parents: int, **kwargs: Any) -> Array:
        chosen = choose_parents(-population.get("F")[:, 0], matings * parents, kwargs["random_state"])
        return chosen.reshape(matings, parents)


def evolve(score: Callable[[Array], Array], space: Space, first: Array, seed: int) -> Iterator[tuple[Array, Array]]:
    algorithm = GA(
        pop_size=len(first),
        sampling=first,
        selection=_EliteByRank(),
        crossover=SBX(prob=CROSSOVER, eta=INDEX),
        mutation=PM(prob=1, prob_var=MUTATION, eta=INDEX),
        repair=_WholeSteps(),
        eliminate_duplicates=False,
    )
    problem = Problem(n_var=first.shape[1], n_obj=1, xl=space[0], xu=space[1])
    algorithm.setup(problem, termination=NoTermination(), seed=seed)
    while True:
        children = algorithm.ask()
        children.set("F", -score(children.get("X"))[:, None])
        algorithm.tell(infills=children)
        genes, costs = algorithm.pop.get("X", "F")
        yield genes, -costs[:, 0]
