"""The paper's genetic algorithm: what its engines share."""

from collections.abc import Callable, Iterator
from importlib import import_module

import numpy as np

from traso.data.pixels import Array
from traso.errors import blame_input

CROSSOVER, MUTATION, INDEX = 0.7, 1 / 3, 20
_ELITE = 5
Space = tuple[Array, Array]
# From the fitness of rows of genes, the space, the first population and a seed, an engine yields the genes and the
# fitness of each generation, for as long as they are asked for.
Engine = Callable[[Callable[[Array], Array], Space, Array, int], Iterator[tuple[Array, Array]]]


def find_engine(name: str) -> Engine:
    with blame_input(f"Cannot load the {name} engine", f"Run: pip install {'geatpy-rs' if name == 'geatpy' else name}"):
        return import_module(f"traso.search.on_{name}").evolve


def first_population(space: Space, size: int, random: np.random.Generator, kept: Array | None = None) -> Array:
    """Draw a Latin hypercube, for the places that the `kept` members leave."""
    low, high = space
    kept = np.empty((0, len(low))) if kept is None else kept[:size].clip(low, high)
    count = size - len(kept)
    ranks = random.permuted(np.tile(np.arange(count), (len(low), 1)), axis=1).T
    return whole_steps(np.concatenate([kept, low + (ranks + random.random(ranks.shape)) / count * (high - low)]))


def whole_steps(genes: Array) -> Array:
    return np.column_stack([genes[:, :2], genes[:, 2].round(), genes[:, 3:]])


def choose_parents(fitness: Array, count: int, random: np.random.Generator) -> Array:
    """The best few, copied in proportion to their rank, in random order."""
    elite = np.argsort(-fitness, kind="stable")[:_ELITE]
    ranked = np.repeat(elite, np.arange(len(elite), 0, -1))
    return random.permutation(ranked[np.arange(count) * len(ranked) // count])
