"""The genetic algorithm on Geatpy, which the paper used."""

from collections.abc import Callable, Iterator
from itertools import count

import geatpy
import numpy as np

from traso.data.pixels import Array
from traso.search.genetic import CROSSOVER, INDEX, MUTATION, Space, choose_parents, whole_steps
from traso.seeds import seeded

_REAL_AND_INTEGER = "RI"


def evolve(score: Callable[[Array], Array], space: Space, first: Array, seed: int) -> Iterator[tuple[Array, Array]]:
    is_whole = np.array([0, 0, 1, 0])[: first.shape[1]]
    field = geatpy.crtfld(_REAL_AND_INTEGER, is_whole, np.stack(space), np.ones((2, len(is_whole))))
    crossover, mutation = geatpy.Recsbx(XOVR=CROSSOVER, n=INDEX), geatpy.Mutpolyn(Pm=MUTATION, DisI=INDEX)
    genes, fitness, random = first, score(first), np.random.default_rng(seed)
    for generation in count():
        yield genes, fitness
        # Geatpy draws from NumPy's global generator.
        with seeded(seed, generation):
            children = crossover.do(genes[choose_parents(fitness, len(first), random)])
            children = whole_steps(mutation.do(_REAL_AND_INTEGER, children, field).clip(*space))
        genes, fitness = np.concatenate([genes, children]), np.concatenate([fitness, score(children)])
        survivors = np.argsort(-fitness, kind="stable")[: len(first)]
        genes, fitness = genes[survivors], fitness[survivors]
