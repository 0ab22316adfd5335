"""The training loop."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.errors import InputError
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.training import TrainingRuntime
from traso.search.fitness import Fitness
from traso.search.optimize import optimize_strategy
from traso.search.strategy import Search, Strategy
from traso.seeds import derive_seed, generator, seeded
from traso.training.addons import logit_adjustment
from traso.training.batches import Batches, mirroring_keeps_classes
from traso.training.checkpoints import Checkpoints
from traso.training.learner import Learner
from traso.training.recipe import Recipe
from traso.training.validation import adversarial_features, are_unequal, collapses, feature_epochs, validate

log = logging.getLogger(__name__)
_ABOVE_CHANCE = 0.02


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


@dataclass(eq=False)
class Training(TrainingJob):
    """Iterate to train a copy of `model`; each epoch yields its figures. The results are the attributes."""

    def __post_init__(self) -> None:
        self.validation = self.validation.cached()
        images, recipe = self.images, self.recipe
        if recipe.augment and recipe.flips is None:
            self.recipe = recipe = replace(recipe, flips=mirroring_keeps_classes(images))
            if not recipe.flips:
                log.info("Mirrored, these images look less like their classes, so training does not mirror them.")
        unequal = are_unequal(images.labels)
        self.checkpoints = Checkpoints(balanced=unequal, keep_clean=not recipe.loss.make)
        self.history: list[dict[str, float]] = []
        self.searches: list[Search] = []
        self.diverged = False
        self.features: dict[str, Tensor] = {}  # of adversarial validation images by epoch, and their "labels"
        self._search_epochs, self._search_size = recipe.search_plan(len(images))
        self._runtime = Runtime(self.model, images, self.options)
        self._batches = Batches(images, recipe.batch_size, self._runtime)
        adjustment = logit_adjustment(images.labels, self._runtime.classes) if unequal and recipe.balance else None
        self._learner = Learner(self._runtime, recipe, recipe.epochs * len(self._batches), adjustment)

    def __iter__(self) -> Iterator[dict[str, float]]:
        recipe, attacks = self.recipe, self.recipe.loss.make is not None
        if len(self.history) < recipe.epochs:
            # By the whole run, so that a resumed one computes in the same way.
            steps = recipe.rules.steps[0] if self._search_epochs else self._strategy().steps
            images = recipe.epochs * len(self._batches) * self._batches.own_size
            self._runtime.expect(attacks * images * (steps if recipe.loss.uses_pgd else 1), self._batches.own_size)
        for epoch in range(len(self.history), recipe.epochs):
            searched = self.searches and self.searches[-1].epoch == epoch
            if not searched and (epoch in self._search_epochs or epoch in self._setbacks()):
                self._search(epoch)
            if self.checkpoints.stopped_early and recipe.early_stop:
                return
            strategy = recipe.scaled(self._strategy(), epoch)
            with seeded(self.seed, "dropout", epoch, self._runtime.team.rank):
                loss = self._train_epoch(epoch, strategy)
            if not math.isfinite(loss):
                self._diverge(epoch)
                return
            TrainingRuntime(self._runtime).load(self._learner.result)
            scores = validate(self._runtime, self.validation, recipe.budget)
            self.checkpoints.offer(epoch + 1, scores, self._learner.result.model)
            figures = {"epoch": epoch + 1, "lr": recipe.rate(epoch / recipe.epochs), "train/loss": loss, **scores}
            # Zeros for clean training, so that every method has the same figures.
            figures |= {f"strategy/{key}": value * attacks for key, value in vars(strategy).items()}
            if epoch + 1 in feature_epochs(recipe.epochs):
                found, labels = adversarial_features(self._runtime, self.validation, recipe.budget)
                self.features |= {str(epoch + 1): found, "labels": labels}
            self.history.append(figures)
            if attacks and epoch + 1 in collapses(self.history):
                log.warning("PGD-10 accuracy collapsed in epoch %d. The best checkpoints so far are kept.", epoch + 1)
            yield figures

    def state_dict(self) -> dict[str, Any]:
        """All that a run needs in order to go on, as tensors and plain values. Random draws follow from the epoch."""
        searches = [
            asdict(search) | {"population": search.population.tolist(), "fitness": search.fitness.tolist()}
            for search in self.searches
        ]
        parts = {"learner": self._learner.state_dict(), "checkpoints": self.checkpoints.state_dict()}
        return parts | {"history": self.history, "searches": searches, "features": self.features}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._learner.load_state_dict(state["learner"])
        self.checkpoints.load_state_dict(state["checkpoints"])
        self.history, self.features = state["history"], state.get("features", {})
        self.searches = []
        for saved in state["searches"]:
            arrays = {key: np.array(saved[key]) for key in ("population", "fitness")}
            self.searches.append(Search(**saved | arrays | {"best": Strategy(**saved["best"])}))

    def _diverge(self, epoch: int) -> None:
        best = max((figures["val/clean_accuracy"] for figures in self.history), default=0)
        if best <= _ABOVE_CHANCE + 1 / self._runtime.classes:
            raise InputError(f"The loss was not finite in epoch {epoch + 1}, and nothing was learnt. Lower `lr`.")
        self.diverged = True
        log.warning("The loss was not finite in epoch %d, so training stopped. Lower `lr`.", epoch + 1)

    def _strategy(self) -> Strategy:
        given = self.recipe.strategy or Strategy.standard(self.recipe.budget)
        return self.searches[-1].best if self.searches else given

    def _setbacks(self) -> list[int]:
        """The epochs of the collapses that the search must answer with more steps. The paper's does not."""
        answers = self.recipe.attack_schedule == "adaptive" and self.recipe.rules.looks_back
        return collapses(self.history) if answers else []

    def _search(self, epoch: int) -> None:
        recipe, size, seed, rules = self.recipe, self._search_size, self.seed, self.recipe.rules
        failed = [int(self.history[setback - 1]["strategy/steps"]) for setback in self._setbacks()]
        fewest = min(max([rules.steps[0], *(2 * steps for steps in failed)]), rules.steps[1] - 1)
        rules = replace(rules, steps=(fewest, rules.steps[1]))
        probe, lr = self.images.sample(size.probe_size, seed), recipe.rate(epoch / recipe.epochs)
        fitness = Fitness(self._runtime, self._learner.model, probe, recipe.budget, lr, rules, seed)
        earlier = self.searches[-1] if self.searches and rules.looks_back else None
        search = optimize_strategy(fitness, size, earlier, epoch, self.progress)
        found = search.found_for(recipe.budget).best
        log.info("Strategy from epoch %d: %s (fitness %.4f).", epoch + 1, found, search.best_fitness)
        settled = self.searches and abs(search.best_fitness - self.searches[-1].best_fitness) < recipe.tolerance
        if settled and not self.checkpoints.stopped_early:
            log.info("Early stopping fired after %d epochs: the best fitness has stopped moving.", epoch)
            self.checkpoints.stopped_early = True
        self.searches.append(search)

    def _train_epoch(self, epoch: int, strategy: Strategy) -> float:
        learner, team, steps = self._learner, self._runtime.team, len(self._batches)
        learner.random.manual_seed(derive_seed(self.seed, "draws", epoch, team.rank))
        total = torch.zeros((), device=self._runtime.device)
        batches = self._batches.shuffled(generator(self.seed, "epoch", epoch))
        for step, (images, labels) in enumerate(batches, epoch * steps):
            total += learner.step(step, images, labels, strategy)
            self.progress("training", step + 1, self.recipe.epochs * steps)
        learner.sync_batchnorm()
        team.average([total])
        finite = torch.nn.utils.get_total_norm(learner.model.parameters(), math.inf).isfinite()
        return float(total) / steps if finite else math.nan
