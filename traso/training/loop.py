"""The training loop."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.errors import InputError
from traso.runtime import Runtime, RuntimeOptions
from traso.search.fitness import Fitness
from traso.search.optimize import optimize_strategy
from traso.search.strategy import Search, Strategy
from traso.seeds import generator, seeded
from traso.training.checkpoints import Checkpoints
from traso.training.learner import Learner
from traso.training.recipe import Recipe
from traso.training.validation import are_unequal, validate

log = logging.getLogger(__name__)


class Training:
    """Iterate to train a copy of `model`; each epoch yields its figures. The results are the attributes."""

    def __init__(
        self,
        model: nn.Module,
        images: Images,
        validation: Images,
        recipe: Recipe,
        *,
        options: RuntimeOptions | None = None,
        seed: int = 0,
        progress: Progress = no_progress,
    ) -> None:
        self.checkpoints = Checkpoints(balanced=are_unequal(images.labels))
        self.history: list[dict[str, float]] = []
        self.searches: list[Search] = []
        self._images, self._validation = images.cached(), validation.cached()
        self._recipe, self._seed, self._progress = recipe, seed, progress
        self._search_size = recipe.search_size(len(images))
        self._runtime = Runtime(model, self._images, options)
        # A last batch of a few images would jolt the weights and BatchNorm. Each epoch leaves out other ones.
        self._batches = max(1, len(images) // recipe.batch_size)
        self._learner = Learner(self._runtime, recipe, recipe.epochs * self._batches)

    def __iter__(self) -> Iterator[dict[str, float]]:
        recipe, attacks = self._recipe, self._learner.objective.make is not None
        steps = 1 if recipe.loss == "n-fgsm" else Strategy.standard(recipe.budget).steps
        self._runtime.expect(attacks * recipe.epochs * len(self._images) * steps, recipe.batch_size)
        for epoch in range(len(self.history), recipe.epochs):
            if epoch in recipe.search_epochs:
                self._search(epoch)
            if self.checkpoints.stopped_early and recipe.early_stop:
                return
            strategy = self._strategy(epoch)
            with seeded(self._seed, "dropout", epoch):
                loss = self._train_epoch(epoch, strategy)
            if not math.isfinite(loss):
                if not self.history:
                    raise InputError("The loss was not finite in the first epoch. Lower --lr.")
                log.warning("The loss was not finite in epoch %d, so training stopped. Lower --lr.", epoch + 1)
                return
            self._runtime.load(self._learner.result)
            scores = validate(self._runtime, self._validation, recipe.budget)
            self.checkpoints.offer(epoch + 1, scores, self._learner.result.model)
            figures = {"epoch": epoch + 1, "lr": recipe.rate(epoch / recipe.epochs), "train/loss": loss, **scores}
            if attacks:
                figures |= {f"strategy/{key}": value for key, value in vars(strategy).items()}
            self.history.append(figures)
            yield figures

    def state_dict(self) -> dict[str, Any]:
        """All that a run needs in order to go on, as tensors and plain values. Random draws follow from the epoch."""
        searches = [
            vars(search) | {"population": search.population.tolist(), "fitness": search.fitness.tolist()}
            for search in self.searches
        ]
        parts = {"learner": self._learner.state_dict(), "checkpoints": self.checkpoints.state_dict()}
        return parts | {"history": self.history, "searches": searches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._learner.load_state_dict(state["learner"])
        self.checkpoints.load_state_dict(state["checkpoints"])
        self.history = state["history"]
        self.searches = [
            Search(**saved | {key: np.array(saved[key]) for key in ("population", "fitness")})
            for saved in state["searches"]
        ]

    def _strategy(self, epoch: int) -> Strategy:
        recipe = self._recipe
        strategy = self.searches[-1].best if self.searches else recipe.strategy or Strategy.standard(recipe.budget)
        if recipe.attack_schedule == "linear":
            return replace(strategy, eps=strategy.eps * (epoch + 1) / recipe.epochs)
        return strategy

    def _search(self, epoch: int) -> None:
        recipe, size, seed = self._recipe, self._search_size, self._seed
        lr = recipe.rate(epoch / recipe.epochs)
        probe = self._images.sample(size.probe_size, seed)
        fitness = Fitness(self._runtime, self._learner.model, probe, recipe.budget, lr, seed=seed)
        search = optimize_strategy(fitness, recipe.budget, size, lr=lr, epoch=epoch, seed=seed, progress=self._progress)
        log.info("Strategy from epoch %d: %s (fitness %.4f).", epoch + 1, search.best, search.best_fitness)
        settled = self.searches and abs(search.best_fitness - self.searches[-1].best_fitness) < recipe.tolerance
        if settled and not self.checkpoints.stopped_early:
            log.info("Early stopping fired after %d epochs: the best fitness has stopped moving.", epoch)
            self.checkpoints.stopped_early = True
        self.searches.append(search)

    def _train_epoch(self, epoch: int, strategy: Strategy) -> float:
        recipe, device, batches = self._recipe, self._runtime.device, self._batches
        random = generator(self._seed, "epoch", epoch)
        order = torch.randperm(len(self._images), generator=random)
        total = torch.zeros((), device=device)
        for step, rows in enumerate(order.split(recipe.batch_size)[:batches], epoch * batches):
            batch = self._images[rows]
            total += self._learner.step(step, batch.read(device), batch.labels.to(device), strategy, random)
            self._progress("training", step + 1, recipe.epochs * batches)
        finite = all(bool(tensor.isfinite().all()) for tensor in self._learner.model.parameters())
        return float(total) / batches if finite else math.nan
