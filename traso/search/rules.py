"""Where a search looks, what it rewards, and how much it may cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from traso.data.pixels import Array
from traso.errors import InputError, check_choice
from traso.threats import Threat

ENGINES = ("pymoo", "geatpy")


@dataclass(frozen=True)
class Rules:
    """A search's space and fitness. The defaults are the paper's. Sizes are multiples of the budget."""

    eps: tuple[float, float] = (1 / 4, 2)
    step_size: tuple[float, float] = (1 / 8, 1 / 2)
    steps: tuple[int, int] = (4, 20)
    weights: tuple[float, float] = (2, 2)  # of the loss under attack, and of the clean loss
    noise_size: tuple[float, float] | None = None  # None: it is no gene
    to_noise: bool = False  # whether it ends once its gains are under the noise, and gives ties to fewer steps
    by_efficiency: bool = False  # whether the fitness is `Efficiency`, and not the paper's
    engine: str = "pymoo"

    def __post_init__(self) -> None:
        check_choice(self.engine, ENGINES, "engine")
        if len(self.weights) != 2 or min(self.weights) < 0 or not 0 < sum(self.weights) < np.inf:
            raise InputError("`fitness_weights` takes two numbers of 0 or more, such as 2,2.")
        if not 0 < self.eps[0] <= 2:
            raise InputError("`eps_floor` is a multiple of the budget, above 0 and up to 2, such as 0.5.")

    def told(self, weights: Sequence[float], eps_floor: float | None, engine: str) -> Rules:
        """Return a copy with the settings that the user gave."""
        eps = self.eps if eps_floor is None else (eps_floor, max(self.eps[1], 1.01 * eps_floor))
        return replace(self, weights=tuple(weights) or self.weights, eps=eps, engine=engine)  # type: ignore[arg-type]

    def space(self, budget: Threat) -> tuple[Array, Array]:
        """The lowest and highest genes."""
        ranges = np.array([self.eps, self.step_size, self.steps, *([self.noise_size] if self.noise_size else [])])
        genes = ranges.T * np.array([budget.eps, budget.eps, 1, budget.eps])[: len(ranges)]
        genes[:, 0] = genes[:, 0].clip(max=budget.max_eps)
        return genes[0], genes[1]


PAPER = Rules()
# The paper's question, answered to within the noise.
SINGLE = replace(PAPER, to_noise=True)
TRAINING = Rules((1, 1.1), (1 / 4, 1.5), (1, 8), weights=(1, 0), noise_size=(0, 2), by_efficiency=True)


def single_search_rules(preset: str | None) -> Rules:
    return PAPER if preset and check_choice(preset, ["paper"], "preset") else SINGLE


@dataclass(frozen=True)
class SearchSize:
    """How many strategies a search scores, and on how many images. The defaults are the paper's."""

    population: int = 30
    generations: int = 20
    probe_size: int = 200

    def __post_init__(self) -> None:
        if self.population < 2 or self.generations < 0 or self.probe_size < 2:
            raise InputError("`population` and `probe_size` must be 2 or more, and `generations` 0 or more.")

    @property
    def candidates(self) -> int:
        return self.population * (self.generations + 1)
