"""One search for the best strategy."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from traso.callbacks import Progress, no_progress
from traso.data.pixels import Array
from traso.errors import InputError
from traso.search.efficiency import Efficiency
from traso.search.fitness import Fitness
from traso.search.genetic import Space, find_engine, first_population
from traso.search.rules import SearchSize
from traso.search.strategy import Search, Strategy
from traso.seeds import derive_seed

# A search ends when so many generations together have gained less than the noise.
_PATIENCE = 3


def optimize_strategy(
    fitness: Fitness | Efficiency,
    size: SearchSize,
    known: Sequence[Strategy] = (),
    epoch: float = 0,
    progress: Progress = no_progress,
) -> Search:
    """Run the genetic search, with the `known` strategies in its first population. A team shares the candidates out."""
    if fitness.budget.eps == 0:
        raise InputError("A search needs a budget above 0, such as `eps` 8/255.")
    rules, seed = fitness.rules, derive_seed(fitness.seed, "search", epoch)
    space, scores = rules.space(fitness.budget), _Scores(fitness, size.candidates, progress)
    kept = np.array([strategy.genes[: len(space[0])] for strategy in known]) if known else None
    first = first_population(space, size.population, np.random.default_rng(seed), kept)
    if rules.to_noise:
        # However small the search, it then has a cheap strategy to fall back on.
        cheap = Strategy.standard(fitness.budget).told(steps=rules.steps[0])
        first[-1] = np.clip(cheap.genes[:3], *space)
    generations = find_engine(rules.engine)(lambda rows: scores.of([*map(Strategy.of, rows)]), space, first, seed)
    populations, fitnesses, noise = [], [], 0.0
    for genes, values in islice(generations, size.generations + 1):
        order = np.argsort(-values, kind="stable")
        populations.append(genes[order])
        fitnesses.append(values[order])
        if isinstance(fitness, Efficiency) or not rules.to_noise:
            continue
        if len(fitnesses) == 1:
            noise = next(fitness.team.share(fitness.noise, [scores.fittest]))
        if len(fitnesses) > _PATIENCE and fitnesses[-1][0] - fitnesses[-1 - _PATIENCE][0] <= noise:
            break
    best = _cheapest_tie(scores, space, noise) if rules.to_noise else scores.fittest
    progress("searching", size.candidates, size.candidates)
    scored = scores.known
    return Search(epoch, fitness.lr, np.stack(populations), np.stack(fitnesses), len(scored), best, scored[best], noise)


class _Scores:
    """Scores strategies, and none of them twice."""

    def __init__(self, fitness: Fitness | Efficiency, most: int, progress: Progress) -> None:
        self.known: dict[Strategy, float] = {}
        self._fitness, self._most, self._progress = fitness, most, progress

    @property
    def has_room(self) -> bool:
        return len(self.known) < self._most

    @property
    def fittest(self) -> Strategy:
        return max(self.known, key=self.known.__getitem__)

    def of(self, strategies: Sequence[Strategy]) -> Array:
        # In this order, an attack can go on from a shorter one of the same sizes.
        new = sorted(set(strategies) - set(self.known), key=lambda strategy: strategy.genes)
        for strategy, value in zip(new, self._fitness.team.share(self._fitness, new), strict=True):
            self.known[strategy] = value
            self._progress("searching", min(len(self.known), self._most - 1), self._most)
        return np.array([self.known[strategy] for strategy in strategies])


def _cheapest_tie(scores: _Scores, space: Space, noise: float) -> Strategy:
    """The strategy with the fewest steps, of those that tie with the fittest and can reach their ε."""

    def ties() -> list[Strategy]:
        least = max(scores.known.values()) - noise
        return [strategy for strategy, value in scores.known.items() if value >= least and strategy.reaches_eps]

    # Breeding has no reason to save steps, so the fittest is also tried with fewer and longer ones.
    fittest, steps = scores.fittest, int(space[0][2])
    while scores.has_room and steps <= min((tie.steps for tie in ties()), default=fittest.steps):
        step_size = min(fittest.told(steps=steps).step_size, float(space[1][1]))
        scores.of([Strategy(fittest.eps, step_size, steps)])
        steps += 1 + steps // 4
    return min(ties(), key=lambda tie: (tie.steps, -scores.known[tie]), default=scores.fittest)
