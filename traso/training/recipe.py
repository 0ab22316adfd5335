"""Everything that decides how a model is trained."""

import math
from dataclasses import dataclass, field

from traso.budget import Budget
from traso.errors import InputError, check_choice
from traso.search.optimize import SearchSize
from traso.search.strategy import Strategy
from traso.training.schedules import SCHEDULES

ATTACK_SCHEDULES = ("fixed", "linear", "adaptive")
CHECKPOINTS = ("sum", "adv", "final", "early")
# The paper searches every 30 of 200 epochs.
_SEARCH_EVERY = 0.15
_SEARCH_SHARE = 0.1


@dataclass(frozen=True)
class Recipe:
    """`make_recipe` fills one in for a named method."""

    method: str
    loss: str  # a key of OBJECTIVES, or FILE.py:NAME
    attack_schedule: str
    budget: Budget = field(default_factory=Budget)
    epochs: int = 30
    batch_size: int = 128
    lr: float = 0.1
    schedule: str = "cosine"
    momentum: float = 0.9
    weight_decay: float = 5e-4
    label_smoothing: float = 0.0
    weight_averaging: bool = False
    awp: float = 0.0  # the size of the weight perturbation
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
        check_choice(self.attack_schedule, ATTACK_SCHEDULES, "attack schedule")
        if self.attack_schedule == "adaptive" and self.loss in ("clean", "n-fgsm"):
            raise InputError(f"The {self.loss} loss uses no PGD, so there is no strategy to search for.")
        if not (0 <= self.label_smoothing < 1 and 0 <= self.awp < 1):
            raise InputError("--label-smoothing and --awp are fractions below 1, such as 0.1 and 0.005.")
        check_choice(self.schedule, SCHEDULES, "schedule")
        if self.epochs < 1 or self.batch_size < 2 or (self.search_every is not None and self.search_every < 1):
            raise InputError("Training needs 1 or more epochs, also between searches, and batches of 2 or more.")
        if not (0 < self.lr < math.inf and 0 <= self.weight_decay < math.inf and self.tolerance >= 0):
            raise InputError("The learning rate must be above 0, and the weight decay and tolerance 0 or more.")

    @property
    def search_epochs(self) -> range:
        every = self.search_every or max(1, round(_SEARCH_EVERY * self.epochs))
        return range(every if self.strategy else 0, self.epochs if self.attack_schedule == "adaptive" else 0, every)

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
