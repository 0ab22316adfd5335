"""The training loop."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.attacks.pgd import pgd
from traso.attacks.task import Task
from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.errors import InputError
from traso.runtime import Runtime, RuntimeOptions
from traso.search.fitness import Fitness
from traso.search.optimize import optimize_strategy
from traso.search.strategy import Search, Strategy
from traso.seeds import generator, seeded
from traso.training.augment import augment
from traso.training.checkpoints import Checkpoints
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
        self._strategy = recipe.strategy or Strategy.standard(recipe.budget)
        self._runtime = Runtime(model, self._images, options)
        self._model = self._runtime.trainable()
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        if not weights:
            raise InputError("The model has no weights to train: all of them are frozen.")
        self._optimizer = torch.optim.SGD(
            weights, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay, foreach=True
        )

    def __iter__(self) -> Iterator[dict[str, float]]:
        recipe = self._recipe
        if recipe.method != "standard":
            self._runtime.expect(recipe.epochs * len(self._images) * self._strategy.steps, recipe.batch_size)
        for epoch in range(recipe.epochs):
            if epoch in recipe.search_epochs and self._search(epoch) and not self.checkpoints.stopped_early:
                log.info("Early stopping fired after %d epochs: the best fitness has stopped moving.", epoch)
                self.checkpoints.stopped_early = True
                if recipe.early_stop:
                    return
            with seeded(self._seed, "dropout", epoch):
                loss = self._train_epoch(epoch)
            if not math.isfinite(loss):
                if not self.history:
                    raise InputError("The loss was not finite in the first epoch. Lower --lr.")
                log.warning("The loss was not finite in epoch %d, so training stopped. Lower --lr.", epoch + 1)
                return
            self._runtime.load(self._model)
            scores = validate(self._runtime, self._validation, recipe.budget)
            self.checkpoints.offer(epoch + 1, scores, self._model.model)
            figures = {"epoch": epoch + 1, "lr": recipe.rate(epoch / recipe.epochs), "train/loss": loss, **scores}
            if recipe.method != "standard":
                figures |= {f"strategy/{key}": value for key, value in vars(self._strategy).items()}
            self.history.append(figures)
            yield figures

    def _search(self, epoch: int) -> bool:
        """Choose the next strategy. Returns whether the best fitness has stopped moving."""
        recipe, size, seed = self._recipe, self._search_size, self._seed
        lr = recipe.rate(epoch / recipe.epochs)
        probe = self._images.sample(size.probe_size, seed)
        fitness = Fitness(self._runtime, self._model, probe, recipe.budget, lr, seed=seed)
        search = optimize_strategy(fitness, recipe.budget, size, lr=lr, epoch=epoch, seed=seed, progress=self._progress)
        self.searches.append(search)
        self._strategy = search.best
        log.info("Strategy from epoch %d: %s (fitness %.4f).", epoch + 1, search.best, search.best_fitness)
        return len(self.searches) > 1 and abs(search.best_fitness - self.searches[-2].best_fitness) < recipe.tolerance

    def _train_epoch(self, epoch: int) -> float:
        recipe, device = self._recipe, self._runtime.device
        random = generator(self._seed, "epoch", epoch)
        order = torch.randperm(len(self._images), generator=random)
        # A last batch of a few images would jolt the weights and BatchNorm. Each epoch leaves out other ones.
        batches = max(1, len(order) // recipe.batch_size)
        total = torch.zeros((), device=device)
        for number, rows in enumerate(order.split(recipe.batch_size)[:batches]):
            done = epoch * batches + number
            self._optimizer.param_groups[0]["lr"] = recipe.rate(done / (recipe.epochs * batches))
            batch = self._images[rows]
            total += self._step(batch.read(device), batch.labels.to(device), random)
            self._progress("training", done + 1, recipe.epochs * batches)
        finite = all(bool(tensor.isfinite().all()) for tensor in self._model.parameters())
        return float(total) / batches if finite else math.nan

    @torch.enable_grad()
    def _step(self, images: Tensor, labels: Tensor, random: torch.Generator) -> Tensor:
        recipe, runtime, strategy = self._recipe, self._runtime, self._strategy
        if recipe.augment:
            images = augment(images, random, flips=recipe.flips)
        if recipe.method != "standard":
            # The attack sees the model in eval mode, so it moves no BatchNorm statistics.
            runtime.load(self._model)
            task = Task(runtime, images, labels, replace(recipe.budget, eps=strategy.eps), random)
            images = pgd(task, strategy.steps, strategy.step_size)
        loss = F.cross_entropy(runtime.forward(self._model, images), labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()
