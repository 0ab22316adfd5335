"""The training loop."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.errors import InputError
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.training import TrainingRuntime
from traso.search.efficiency import DESCENT
from traso.search.strategy import Search, Strategy
from traso.seeds import derive_seed, generator, seeded
from traso.training.addons import logit_adjustment
from traso.training.augmentation import mirroring_keeps_classes, strength_for, suitable_augmentation
from traso.training.batches import Batches
from traso.training.checkpoints import Checkpoints
from traso.training.collapse import CollapseGuard, collapses
from traso.training.floor import AccuracyFloor
from traso.training.learner import Learner
from traso.training.pace import Clock, Pace, TimedPace, stopwatch
from traso.training.recipe import Recipe
from traso.training.searching import Searcher
from traso.training.validation import (
    VALIDATION_PASSES,
    adversarial_features,
    are_unequal,
    ensemble_passes,
    is_near_chance,
    validate,
)

log = logging.getLogger(__name__)
# Features are kept of the epochs that pass these shares of the run.
_DRAWN_AT = (0.1, 0.5, 1)
# By this step a timed run knows its length well enough to decide on compiling.
_STEPS_TO_KNOW = 8


@dataclass(eq=False)
class TrainingJob:
    """What a run is given. `Training` and `Rift` carry it out."""

    model: nn.Module
    images: Images
    validation: Images
    recipe: Recipe
    options: RuntimeOptions | None = None
    seed: int = 0
    progress: Progress = no_progress
    extra: Images | None = None  # labelled
    clock: Clock = field(default_factory=stopwatch)


@dataclass(eq=False)
class Training(TrainingJob):
    """Iterate to train a copy of `model`; each epoch yields its figures. The results are the attributes."""

    def __post_init__(self) -> None:
        self.validation = validation = self.validation.cached()
        self.recipe = recipe = _suited(self.recipe, self.images)
        images, floor = self.images, recipe.min_clean_accuracy
        unequal = are_unequal(images.labels)
        self.checkpoints = Checkpoints(balanced=unequal, keep_clean=not recipe.loss.make, floor=floor)
        self.history: list[dict[str, float]] = []
        self.diverged = False
        self.features: dict[str, Tensor] = {}  # of adversarial validation images by epoch, and their "labels"
        self._runtime = runtime = Runtime(self.model, images, self.options)
        if self.extra is not None:
            runtime.check_labels(self.extra.labels, "extra labels")
        self._batches = Batches(images, recipe.batch_size, runtime, self.extra, recipe.extra_share, recipe.loss.views)
        shares = self._batches.class_shares(runtime.classes)
        adjusts = recipe.balance and (unequal or (self.extra is not None and are_unequal(self.extra.labels)))
        self._learner = Learner(runtime, recipe, logit_adjustment(shares) if adjusts else None)
        self.pace = Pace(recipe.epochs * len(self._batches))
        if recipe.time:
            closing = (len(validation) * passes for passes in (VALIDATION_PASSES, ensemble_passes()))
            self.pace = TimedPace(
                recipe.time, (recipe.most_epochs or math.inf) * len(self._batches), self.clock, runtime, *closing
            )
        self._searcher = Searcher(runtime, images, recipe, self.seed, self.progress)
        self._guard = CollapseGuard(runtime, self._learner, validation, recipe)
        self._floor = AccuracyFloor(floor, float(not recipe.warm_up), runtime, validation) if floor else None

    @property
    def searches(self) -> list[Search]:
        return self._searcher.searches

    def __iter__(self) -> Iterator[dict[str, float]]:
        recipe, pace, attacks = self.recipe, self.pace, self.recipe.loss.make is not None
        if pace.done < 1 and (not recipe.time or pace.step >= _STEPS_TO_KNOW):
            self._expect()
        while pace.done < 1:
            epoch, begun = len(self.history), pace.done
            self._search(epoch)
            if self.checkpoints.stopped_early and recipe.early_stop:
                return
            with seeded(self.seed, "dropout", epoch, self._runtime.team.rank):
                loss, strategy, share = self._train_epoch(epoch)
            if not math.isfinite(loss):
                self._diverge(epoch)
                return
            result = self._learner.result
            if self._floor and pace.done >= 1:
                self._floor.land(result)
            TrainingRuntime(self._runtime).load(result)
            scores = validate(self._runtime, self.validation, recipe.union)
            pace.passes += len(self.validation) * VALIDATION_PASSES
            counts = share == 1 or not attacks or bool(self._floor) or recipe.any_checkpoint
            self.checkpoints.offer(epoch + 1, scores, result.model, at_full_size=counts)
            figures = {"epoch": epoch + 1, "lr": recipe.rate(begun), "train/loss": loss, **scores}
            # Zeros for clean training, so that every method has the same figures.
            figures |= {f"strategy/{key}": value * attacks for key, value in vars(strategy).items()}
            if any(begun < place <= pace.done for place in _DRAWN_AT):
                found, labels = adversarial_features(self._runtime, self.validation, recipe.budget)
                self.features |= {str(epoch + 1): found, "labels": labels}
            self.history.append(figures)
            if attacks and epoch + 1 in collapses(self.history, len(self.validation)):
                log.warning("PGD-10 accuracy collapsed in epoch %d. The best checkpoints so far are kept.", epoch + 1)
            yield figures

    def state_dict(self) -> dict[str, Any]:
        """All that a run needs in order to go on, as tensors and plain values. Random draws follow from the epoch."""
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        return parts | {"history": self.history, "features": self.features}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state[name])
        self.history, self.features = state["history"], state["features"]

    @property
    def _parts(self) -> dict[str, Any]:
        parts = {"learner": self._learner, "checkpoints": self.checkpoints, "pace": self.pace, "guard": self._guard}
        return parts | {"searcher": self._searcher} | ({"floor": self._floor} if self._floor else {})

    def _expect(self) -> None:
        """Tell the runtime of the whole run's attacks, so that a resumed one computes in the same way."""
        recipe, size = self.recipe, self._batches.own_size
        steps = recipe.rules.steps[0] if recipe.attack_schedule == "adaptive" else self._searcher.strategy.steps
        # A compiled twin is checked against the exact one, so both need the same weights.
        TrainingRuntime(self._runtime).load(self._learner.model)
        self._runtime.expect(bool(recipe.loss.make) * self.pace.steps * size * steps, size)
        self._learner.forget_attack_graphs()

    def _diverge(self, epoch: int) -> None:
        if all(is_near_chance(figures, self.validation.labels) for figures in self.history):
            raise InputError(f"The loss was not finite in epoch {epoch + 1}, and nothing was learnt. Lower `lr`.")
        self.diverged = True
        log.warning("The loss was not finite in epoch %d, so training stopped. Lower `lr`.", epoch + 1)

    def _share(self, epoch: float) -> float:
        """The share of its full size that the attack has now."""
        if self._floor:
            return self._floor.size
        return 1.0 if self.pace.ends_within(1) else self.recipe.attack_share(self.pace.done, int(epoch))

    def _search(self, epoch: float) -> None:
        share, searcher = self._share(epoch), self._searcher
        if not (searcher.is_due(self.pace, epoch) and (share or self.recipe.search_every)):
            return
        clean_accuracy = self.history[-1]["val/clean_accuracy"] if self.history else 0.0
        searcher.search(self._learner.model, self.pace, epoch, share or 1, clean_accuracy)
        if searcher.has_settled and self.checkpoints.at_full_size and not self.checkpoints.stopped_early:
            log.info("Early stopping fired after %d epochs: the best fitness has stopped moving.", epoch)
            self.checkpoints.stopped_early = True

    def _adapt(self, epoch: float) -> None:
        """Between two steps: undo a collapse, steer for the floor, and search, each when it is due."""
        pace, recipe, eps = self.pace, self.recipe, self._share(epoch) * self.recipe.budget.eps
        guarded = recipe.undo_collapse and recipe.loss.make and eps and self._guard.is_due(pace)
        steered = self._floor and self._floor.is_due(pace.done)
        if guarded or steered or self._searcher.is_due(pace, epoch):
            self._learner.sync_batchnorm()
        if guarded and self._guard.undoes(pace, eps):
            self._searcher.strengthen()
        if self._floor and steered:
            self._floor.steer(self._learner.result, pace.done)
        if epoch % 1:
            self._search(epoch)

    def _train_epoch(self, epoch: int) -> tuple[float, Strategy, float]:
        """Return the mean loss, and the last step's strategy with its share of the full size."""
        learner, pace, team, length = self._learner, self.pace, self._runtime.team, len(self._batches)
        learner.random.manual_seed(derive_seed(self.seed, "draws", epoch, team.rank))
        total, random = torch.zeros((), device=self._runtime.device), generator(self.seed, "epoch", epoch)
        given_strength = self.recipe.augmentation_strength
        batches = chain.from_iterable(self._batches.shuffled(random) for _ in count())
        for steps, (images, labels) in enumerate(batches, 1):
            self._adapt(epoch + min(steps - 1, length - 1) / length)
            strategy = self.recipe.scaled(self._searcher.strategy, share := self._share(epoch))
            strength = strength_for(pace.steps / length) if given_strength is None else given_strength
            total += learner.step(pace, images, labels, strategy, strength)
            attack = strategy.steps if self.recipe.loss.make and share else 0
            pace.advance(self._batches.size * (1 + self.recipe.loss.views) * (attack + DESCENT))
            self.progress("training", pace.done, 1)
            if self.recipe.time and pace.step == _STEPS_TO_KNOW:
                self._expect()
                pace.pause()
            # A timed run's last few steps join the epoch before them, whose validation could use up their time.
            if pace.done >= 1 or (steps >= length and not pace.ends_within(length / 4)):
                break
        learner.sync_batchnorm()
        team.average([total])
        finite = torch.nn.utils.get_total_norm(learner.model.parameters(), math.inf).isfinite()
        return float(total) / steps if finite else math.nan, strategy, share


def _suited(recipe: Recipe, images: Images) -> Recipe:
    """Settle the augmentation, where that was left to the data."""
    if not recipe.augment:
        return recipe
    flips = mirroring_keeps_classes(images) if recipe.flips is None else recipe.flips
    if recipe.flips is None and not flips:
        log.info("Mirrored, these images look less like their classes, so training does not mirror them.")
    return replace(recipe, flips=flips, augmentation=recipe.augmentation or suitable_augmentation(images.shape))
