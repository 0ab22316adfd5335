"""Everything that decides how a model is trained."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from traso.errors import InputError, check_choice
from traso.search.rules import TRAINING, Rules
from traso.search.strategy import Strategy
from traso.threats import STANDARD, Threat, Union, check_supported
from traso.training.augmentation import AUGMENTATIONS
from traso.training.losses import Objective

ATTACK_SCHEDULES = ("fixed", "linear", "adaptive")
CHECKPOINTS = ("sum", "adv", "final", "early")
# The fields that also hold for RiFT's own stage.
SHARED_WITH_RIFT = (
    "budget",
    "other_threats",
    "batch_size",
    "augment",
    "augmentation",
    "flips",
    "balance",
    "extra_share",
)
OPTIMIZERS = ("sgd", "adamw", "muon")
# A growing attack takes so many sizes, each of which needs a CUDA graph.
_STAGES = 16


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
    "linear": lambda done: float(np.interp(done, (0, 0.1, 1), (0.04, 1, 0))),
    "triangle": lambda done: 1 - abs(2 * done - 1),
}


@dataclass(frozen=True)
class Recipe:
    """The settings of a run. `make_recipe` fills them in for a named method."""

    method: str
    loss: Objective
    attack_schedule: str
    budget: Threat = STANDARD
    other_threats: tuple[Threat, ...] = ()  # of a union. The search and the guard against a collapse see the first
    epochs: int = 30
    time: float | None = None  # seconds to train for, in place of `epochs`
    most_epochs: int | None = None  # of a timed run
    batch_size: int = 128  # of all processes together
    optimizer: str = "sgd"
    lr: float = 0.1
    adamw_share: float = 0.3  # under Muon, of the rate: for the first layer, the biases and the norms
    schedule: str = "cosine"
    momentum: float = 0.9
    weight_decay: float = 5e-4
    label_smoothing: float = 0.0
    weight_averaging: bool = False
    awp: float = 0.0  # the size of the weight perturbation
    warm_up: float = 0.0  # the fraction of the run over which the attack grows to its full size
    clean_phase: float = 0.0  # the first part of that, which has no attack
    any_checkpoint: bool = False  # whether an epoch from before the attack's full size may be kept, as in the paper
    undo_collapse: bool = True
    min_clean_accuracy: float | None = None
    extra_share: float = 0.5  # of each batch, if there is extra data
    balance: bool = True  # whether rare classes count for more
    rift_epochs: int = 0  # of fine-tuning one layer on clean images, after `epochs`
    augment: bool = True
    augmentation: str | None = None  # None: by the images' size
    augmentation_strength: float | None = 1.0  # None: by the run's length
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
        check_supported(f"The {self.loss.name} loss", self.union.members, self.loss.threats)
        if flat := [own for own in self.union.members if not own.has_steps]:
            raise InputError(f"Training follows gradients, which {flat[0]} does not allow. Give a norm or a patch.")
        if not (0 <= self.label_smoothing < 1 and 0 <= self.awp < 1 and 0 <= self.warm_up <= 1):
            raise InputError("`label_smoothing`, `awp` and `warm_up` are fractions, such as 0.1, 0.005 and 0.2.")
        if not 0 <= self.clean_phase <= self.warm_up or self.clean_phase == 1:
            raise InputError("`clean_phase` is the first part of `warm_up`, such as 0.1 of 0.6.")
        if not (0 < self.extra_share < 1 and (self.min_clean_accuracy is None or 0 < self.min_clean_accuracy <= 1)):
            raise InputError("`extra_share` and `min_clean_accuracy` are fractions, such as 0.5 and 0.8.")
        if self.min_clean_accuracy and (self.rift_epochs or not self.loss.make):
            raise InputError("`min_clean_accuracy` steers an attack, so it does not go with standard or rift.")
        if self.time is not None and not 0 < self.time < math.inf:
            raise InputError("`time` must be above 0.")
        if self.time and self.rift_epochs:
            raise InputError("RiFT cannot be sized to a `time`. Give `epochs`.")
        check_choice(self.schedule, SCHEDULES, "schedule")
        check_choice(self.optimizer, OPTIMIZERS, "optimizer")
        check_choice(self.augmentation or "shift", AUGMENTATIONS, "augmentation")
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
    def union(self) -> Threat:
        """All that it trains for."""
        return Union.of_largest([self.budget, *self.other_threats])

    @property
    def all_epochs(self) -> int:
        return self.epochs + self.rift_epochs

    @property
    def checkpoints(self) -> list[str]:
        """The names of those that a run keeps. The first is passed on by default."""
        if self.min_clean_accuracy:
            return ["floor", *CHECKPOINTS]
        return [*CHECKPOINTS] if self.loss.make or self.rift_epochs else [*CHECKPOINTS, "clean"]

    def describe(self) -> dict[str, Any]:
        """Its fields but the budget as plain values. A user's loss is known by its file's name and hash."""
        found = vars(self) | {"rules": asdict(self.rules), "strategy": self.strategy and asdict(self.strategy)}
        # Only where there are some, so that other runs keep their digests.
        del found["other_threats"]
        found |= {"other_threats": list(map(str, self.other_threats))} if self.other_threats else {}
        found |= {"loss": self.loss.name, "loss_source": self.loss.source}
        return found | {"loss_settings": dict(self.loss.settings)} if self.loss.settings else found

    def rate(self, done: float) -> float:
        return self.lr * SCHEDULES[self.schedule](done)

    def attack_share(self, done: float, epoch: int) -> float:
        """The share of its full size that the attack has, where it grows over the run."""
        if self.attack_schedule == "linear":
            return min(1, int(done * _STAGES + 1) / _STAGES) if self.time else (epoch + 1) / self.epochs
        if not self.clean_phase <= done < self.warm_up:
            return float(done >= self.warm_up)
        return min(1, int((done - self.clean_phase) / (self.warm_up - self.clean_phase) * _STAGES + 1) / _STAGES)

    def scaled(self, strategy: Strategy, share: float) -> Strategy:
        """Scale a strategy down. The paper's linear schedule keeps its step size."""
        scaled = strategy.times(share)
        return replace(scaled, step_size=strategy.step_size) if self.attack_schedule == "linear" else scaled
