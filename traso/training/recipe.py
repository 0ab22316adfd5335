"""Everything that decides how a model is trained."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from traso.errors import InputError, check_choice
from traso.search.rules import TRAINING, Rules, SearchSize
from traso.search.strategy import Strategy
from traso.threats import STANDARD, Threat, check_supported
from traso.training.losses import Objective

ATTACK_SCHEDULES = ("fixed", "linear", "adaptive")
CHECKPOINTS = ("sum", "adv", "final", "early")
# The paper searches every 30 of 200 epochs.
_SEARCH_EVERY = 0.15
_SEARCH_SHARE = 0.1
# In gradient passes an image.
_TRAINING_STEP = 2
_SIZES = [(12, 4, 200), (8, 3, 128), (8, 1, 128), (6, 1, 64), (4, 1, 32), (4, 0, 16), (3, 0, 8), (2, 0, 4)]
# With a smaller probe than this a search tells little, so a short run makes fewer searches first.
_USEFUL_PROBE = 32


def _drops(*fractions: float) -> Callable[[float], float]:
    return lambda done: 0.1 ** sum(done >= fraction for fraction in fractions)


# Learning rates, as a share of the peak at each fraction of the run, so that a short run has them all.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "one-cycle": lambda done: float(np.interp(done, (0, 0.3, 1), (0.04, 1, 0))),
    "lr1": _drops(0.25, 0.5, 0.75),
    "lr2": _drops(0.5, 0.75),
    # Those of the methods' authors. The first three count from 1, so "at epoch 75" is after 74 epochs.
    "trades": _drops(74 / 76),
    "mart": _drops(74 / 120, 89 / 120, 99 / 120),
    "fat": lambda done: _drops(59 / 120, 89 / 120)(done) * (0.5 if done >= 109 / 120 else 1),
    "mail": _drops(75 / 120, 90 / 120, 100 / 120),
    "rift": _drops(0.5),
    "triangle": lambda done: 1 - abs(2 * done - 1),
}


@dataclass(frozen=True)
class Recipe:
    """The settings of a run. `make_recipe` fills them in for a named method."""

    method: str
    loss: Objective
    attack_schedule: str
    budget: Threat = STANDARD
    epochs: int = 30
    batch_size: int = 128  # of all processes together
    lr: float = 0.1
    schedule: str = "cosine"
    momentum: float = 0.9
    weight_decay: float = 5e-4
    label_smoothing: float = 0.0
    weight_averaging: bool = False
    awp: float = 0.0  # the size of the weight perturbation
    warm_up: float = 0.0  # the fraction of the run over which the attack grows to its full size
    balance: bool = True  # whether rare classes count as much as common ones
    rift_epochs: int = 0  # of fine-tuning one layer on clean images, after `epochs`
    augment: bool = True
    flips: bool | None = None  # None: unless mirroring changes the images' classes
    strategy: Strategy | None = None  # to train on, until the next search if there is one
    # Of the search. What is None is sized to the run.
    rules: Rules = TRAINING
    search_every: int | None = None
    population: int | None = None
    generations: int | None = None
    probe_size: int | None = None
    tolerance: float = 1e-4  # early stopping fires when the best fitness moves by less
    early_stop: bool = False  # False: record the `early` checkpoint and train on

    def __post_init__(self) -> None:
        check_choice(self.attack_schedule, ATTACK_SCHEDULES, "attack schedule")
        if self.attack_schedule == "adaptive" and not self.loss.uses_pgd:
            raise InputError(f"The {self.loss.name} loss has no strategy to search for. Add `attack_schedule` fixed.")
        check_supported(f"The {self.loss.name} loss", [self.budget], self.loss.threats)
        if not (0 <= self.label_smoothing < 1 and 0 <= self.awp < 1 and 0 <= self.warm_up <= 1):
            raise InputError("`label_smoothing`, `awp` and `warm_up` are fractions, such as 0.1, 0.005 and 0.2.")
        check_choice(self.schedule, SCHEDULES, "schedule")
        between = 1 if self.search_every is None else self.search_every
        if (
            self.epochs % 1
            or min(self.epochs, self.rift_epochs) < 0
            or min(self.all_epochs, between) < 1
            or self.batch_size < 2
        ):
            raise InputError("`epochs` and `search_every` are counts from 1, and `batch_size` 2 or more.")
        if not (0 < self.lr < math.inf and 0 <= self.weight_decay < math.inf and self.tolerance >= 0):
            raise InputError("`lr` must be above 0, and `weight_decay` and `tolerance` 0 or more.")

    @property
    def all_epochs(self) -> int:
        return self.epochs + self.rift_epochs

    @property
    def checkpoints(self) -> list[str]:
        return [*CHECKPOINTS] if self.loss.make or self.rift_epochs else [*CHECKPOINTS, "clean"]

    def describe(self) -> dict[str, Any]:
        """Its fields but the budget as plain values. A user's loss is known by its file's name and hash."""
        found = vars(self) | {"rules": asdict(self.rules), "strategy": self.strategy and asdict(self.strategy)}
        found |= {"loss": self.loss.name, "loss_source": self.loss.source}
        return found | {"loss_settings": dict(self.loss.settings)} if self.loss.settings else found

    def rate(self, done: float) -> float:
        return self.lr * SCHEDULES[self.schedule](done)

    def scaled(self, strategy: Strategy, epoch: int) -> Strategy:
        """Scale a strategy down for an epoch, where the attack grows over the run."""
        if self.attack_schedule == "linear":
            return replace(strategy, eps=strategy.eps * (epoch + 1) / self.epochs)
        share = min(1, (epoch + 1) / (int(self.warm_up * self.epochs) + 1))
        return replace(strategy, eps=strategy.eps * share, step_size=strategy.step_size * share)

    def search_plan(self, images: int) -> tuple[range, SearchSize]:
        """When to search, and how widely. What was not set keeps the searches within a tenth of the run."""
        allowance = _SEARCH_SHARE * self.epochs * images * (self.rules.steps[0] + _TRAINING_STEP)
        sizes = [SearchSize(*size) for size in _SIZES]
        useful = min(size.passes(self.rules) for size in sizes if size.probe_size >= _USEFUL_PROBE)
        rarest = math.ceil(self.epochs / max(1, allowance // useful))
        every = self.search_every or max(1, round(_SEARCH_EVERY * self.epochs), rarest)
        first = min(every, self.search_every or max(1, self.epochs // 2)) if self.strategy else 0
        epochs = range(first, self.epochs if self.attack_schedule == "adaptive" else 0, every)
        fitting = next((size for size in sizes if size.passes(self.rules) * len(epochs) <= allowance), sizes[-1])
        given = {key: getattr(self, key) for key in vars(fitting) if getattr(self, key) is not None}
        return epochs, replace(fitting, **given)
