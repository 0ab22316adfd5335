"""One step of training: augment, attack, and descend the loss."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from traso.attacks.task import Task
from traso.errors import InputError, blame_input
from traso.runtime import Runtime
from traso.search.strategy import Strategy
from traso.training.addons import AWP_FROM, perturbed_weights, update_average
from traso.training.augment import augment
from traso.training.examples import Examples
from traso.training.losses import Batch, find_objective
from traso.training.recipe import Recipe


class Learner:
    """The live model, its optimiser, and the `result` to judge and keep: the model itself, or its average."""

    def __init__(self, runtime: Runtime, recipe: Recipe, steps: int) -> None:
        self._runtime, self._recipe, self._steps = runtime, recipe, steps
        self.objective = find_objective(recipe.loss)
        self.model = runtime.trainable()
        self.result = runtime.trainable() if recipe.weight_averaging else self.model
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        if not weights:
            raise InputError("The model has no weights to train: all of them are frozen.")
        self._optimizer = torch.optim.SGD(
            weights, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay, foreach=True
        )

    @torch.enable_grad()
    def step(self, step: int, images: Tensor, labels: Tensor, strategy: Strategy, random: torch.Generator) -> Tensor:
        recipe, runtime, done = self._recipe, self._runtime, step / self._steps
        if recipe.augment:
            images = augment(images, random, flips=recipe.flips)
        made = Examples(images)
        if self.objective.make:
            # The attack sees the model in eval mode, so it moves no BatchNorm statistics.
            runtime.load(self.model)
            task = Task(runtime, images, labels, replace(recipe.budget, eps=strategy.eps), random)
            made = self.objective.make(task, strategy, done)
        forward = partial(runtime.forward, self.model)
        batch = Batch(forward, images, made.images, labels, done, recipe.label_smoothing, made.survival)
        self._optimizer.param_groups[0]["lr"] = recipe.rate(done)
        self._optimizer.zero_grad()
        perturb = recipe.awp and done >= AWP_FROM
        with perturbed_weights(self.model, partial(self._loss, batch), recipe.awp) if perturb else nullcontext():
            loss = self._loss(batch)
            loss.backward()
            self._optimizer.step()
        if self.result is not self.model:
            update_average(self.result, self.model, step, self._steps)
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "result": self.result, "optimizer": self._optimizer}

    def _loss(self, batch: Batch) -> Tensor:
        with blame_input(f"The loss {self._recipe.loss} failed") if self.objective.source else nullcontext():
            return self.objective.loss(batch).mean()
