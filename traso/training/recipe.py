"""Everything that decides how a model is trained."""

import math
from dataclasses import dataclass, field
from typing import Any

from traso.budget import Budget
from traso.errors import InputError, check_choice
from traso.search.optimize import SearchSize
from traso.search.strategy import Strategy
from traso.training.schedules import SCHEDULES

METHODS = ("traso", "pgd-at", "standard")
CHECKPOINTS = ("sum", "adv", "final", "early")
# The paper searches every 30 of 200 epochs.
_SEARCH_EVERY = 0.15
_SEARCH_SHARE = 0.1

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"epochs": 200, "schedule": "lr1", "population": 30, "generations": 20, "probe_size": 200}
}


@dataclass(frozen=True)
class Recipe:
    method: str = "traso"
    budget: Budget = field(default_factory=Budget)
    epochs: int = 30
    batch_size: int = 128
    lr: float = 0.1
    schedule: str = "cosine"
    momentum: float = 0.9
    weight_decay: float = 5e-4
    augment: bool = True
    flips: bool = True
    strategy: Strategy | None = None  # to train on, until the next search if there is one
    # Of the search. What is None is sized to the run.
    search_every: int | None = None
    population: int | None = None
    generations: int | None = None
    probe_size: int | None = None
    tolerance: float = 1e-4  # early stopping fires when the best fitness moves by less
    early_stop: bool = True  # False: record the `early` checkpoint and train on

    def __post_init__(self) -> None:
        check_choice(self.method, METHODS, "training method")
        check_choice(self.schedule, SCHEDULES, "schedule")
        if self.epochs < 1 or self.batch_size < 2 or (self.search_every is not None and self.search_every < 1):
            raise InputError("Training needs 1 or more epochs, also between searches, and batches of 2 or more.")
        if not (0 < self.lr < math.inf and 0 <= self.weight_decay < math.inf and self.tolerance >= 0):
            raise InputError("The learning rate must be above 0, and the weight decay and tolerance 0 or more.")

    @property
    def search_epochs(self) -> range:
        every = self.search_every or max(1, round(_SEARCH_EVERY * self.epochs))
        return range(every if self.strategy else 0, self.epochs if self.method == "traso" else 0, every)

    def rate(self, done: float) -> float:
        return self.lr * SCHEDULES[self.schedule](done)

    def search_size(self, images: int) -> SearchSize:
        """What was not set is as large as keeps the searches to about a tenth of the run."""
        training_passes = self.epochs * images * (Strategy.standard(self.budget).steps + 3)
        fitting = SearchSize.within(_SEARCH_SHARE * training_passes / max(1, len(self.search_epochs)))
        return SearchSize(
            fitting.population if self.population is None else self.population,
            fitting.generations if self.generations is None else self.generations,
            fitting.probe_size if self.probe_size is None else self.probe_size,
        )
