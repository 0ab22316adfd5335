"""One step of training: augment, attack, and descend the loss."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from traso.attacks.task import Task
from traso.errors import InputError, blame_input
from traso.models.weights import State
from traso.runtime import Runtime
from traso.runtime.graphs import Replayed
from traso.runtime.training import TrainingRuntime
from traso.search.strategy import Strategy
from traso.threats import Threat
from traso.training.addons import AWP_FROM, averaging_share, perturbed_weights, update_average
from traso.training.augmentation import AUGMENTATIONS
from traso.training.batchnorm import with_own_batchnorm
from traso.training.heads import last_layer
from traso.training.losses import Batch
from traso.training.optimizers import Optimizer
from traso.training.pace import Pace
from traso.training.recipe import Recipe
from traso.training.turns import Turns

# The images, their examples, and the share of the attack that each survived.
_Made = tuple[Tensor, Tensor, Tensor]


class Learner:
    """The live model, its optimiser, and the `result` to judge and keep: the model itself, or its average."""

    def __init__(self, runtime: Runtime, recipe: Recipe, adjustment: Tensor | None = None) -> None:
        self._runtime, self._recipe = runtime, recipe
        self._adjustment = None if adjustment is None else adjustment.to(runtime.device)
        if recipe.loss.make:
            runtime.gradients.require_for_training()
        self._training = TrainingRuntime(runtime)
        self.model = self._training.trainable()
        self.result = self._training.trainable() if recipe.weight_averaging else self.model
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise InputError("The model has no weights to train: all of them are frozen.")
        # The second takes AutoAugment's views.
        self._models = nn.ModuleList(
            [self.model, with_own_batchnorm(self.model)] if recipe.loss.views else [self.model]
        )
        self.random = torch.Generator(runtime.device if runtime.device.type == "cuda" else "cpu")
        head = last_layer(self.model, runtime.torch_model.sample[:2]) if recipe.optimizer == "muon" else None
        self._optimizer = Optimizer(self._models, head, recipe, self._training.matrix_dtype)
        alone = runtime.team.size == 1
        self._shared_loss = self._loss if alone else DistributedDataParallel(_WholeLoss(self._models, self._loss))
        # A graph fixes every Python value, so another strategy needs another graph.
        self._attackers = lru_cache(len(recipe.union.members))(self._new_attackers)
        self._descender = lru_cache(1)(self._new_descender)
        self._turns = Turns(recipe.union)

    @torch.enable_grad()
    def step(self, pace: Pace, images: Tensor, labels: Tensor, strategy: Strategy, strength: float = 1) -> Tensor:
        """Train on a batch, augmented at this `strength`. Under one threat, nothing here waits for the device.

        The loss that it returns holds until the next step.
        """
        recipe, done = self._recipe, pace.done
        numbers = (done, recipe.rate(done), averaging_share(pace.step, pace.steps), strength)
        fraction, rate, share, changing = (images.new_full((), number) for number in numbers)
        loads, descend = self._descender(recipe.awp if done >= AWP_FROM else 0)
        made: list[Tensor] = []
        threat, strategy = self._turns.draw(strategy, self.random)
        attackers = self._attackers(threat, strategy)
        for load, attack, pixels in zip(loads, attackers, images.tensor_split([len(labels)])):  # noqa: B905
            if recipe.loss.make and strategy.eps:
                # The attack sees the model in eval mode, so it moves no BatchNorm statistics.
                load()
            made += attack(pixels, labels, fraction, changing)
        if self._turns.has_choice and recipe.loss.make and strategy.eps:
            self._turns.note(threat, self._runtime.logits(made[1], exact=False).argmax(1) != labels)
        return descend(labels, done if recipe.loss.is_own else fraction, rate, share, *made)

    def go_back(self, weights: State) -> None:
        """Put these weights in the place of the model's and of its average's."""
        for model in (self.model, self.result):
            model.model.load_state_dict(weights)
        self._optimizer.forget_momentum()

    def forget_attack_graphs(self) -> None:
        self._attackers.cache_clear()

    def sync_batchnorm(self) -> None:
        """Average the BatchNorm statistics, of which the last step leaves each process its own."""
        for model in dict.fromkeys((*self._models, self.result)):
            self._runtime.team.average([buffer for buffer in model.buffers() if buffer.is_floating_point()])

    def state_dict(self) -> dict[str, Any]:
        parts = {"models": self._models, "result": self.result, "optimizer": self._optimizer}
        state = {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]
        return state | ({"errors": self._turns.errors.clone()} if self._turns.has_choice else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._models.load_state_dict(state["models"])
        self.result.load_state_dict(state["result"])
        self._optimizer.load_state_dict(state["optimizer"])
        if self._turns.has_choice:
            self._turns.errors = state["errors"].cpu()

    def _new_attackers(self, threat: Threat, strategy: Strategy) -> list[Replayed[_Made]]:
        size, attack = self._recipe.batch_size // self._runtime.team.size, partial(self._attack, threat, strategy)
        return [Replayed(self._training.recorder(None, size), attack, self.random) for _ in self._models]

    def _new_descender(self, awp: float) -> tuple[list[Replayed[None]], Callable[..., Tensor]]:
        """Load the attack's twin, and descend. Neither is replayed for a user's loss, which may keep state."""
        replays = self._runtime.team.size == 1 and not self._recipe.loss.is_own
        recorder = self._training.recorder(self._models, self._recipe.batch_size, wanted=replays)
        loads = [Replayed(recorder, partial(self._training.load, model, for_verdicts=False)) for model in self._models]
        return loads, Replayed(recorder, partial(self._descend, awp))

    def _attack(
        self, threat: Threat, strategy: Strategy, images: Tensor, labels: Tensor, done: Tensor, strength: Tensor
    ) -> _Made:
        recipe, labels = self._recipe, labels.repeat(len(images) // len(labels))
        if recipe.augment:
            images = AUGMENTATIONS[recipe.augmentation or "shift"](
                images, self.random, strength, flips=bool(recipe.flips)
            )
        unbroken = images.new_ones(len(images))
        if not (recipe.loss.make and strategy.eps):
            return images, images, unbroken
        task = Task(self._runtime, images, labels, replace(threat, eps=strategy.eps), self.random)
        made = recipe.loss.make(task, strategy, done)
        return images, made.images, unbroken if made.survival is None else made.survival

    def _descend(self, awp: float, labels: Tensor, done: Tensor, rate: Tensor, share: Tensor, *made: Tensor) -> Tensor:
        def batch_of(model: nn.Module, images: Tensor, examples: Tensor, survival: Tensor) -> Batch:
            own, smoothing = labels.repeat(len(images) // len(labels)), self._recipe.label_smoothing
            return Batch(partial(self._forward, model), images, examples, own, done, smoothing, survival)

        plain = batch_of(self.model, *made[:3])
        batch = replace(plain, augmented=batch_of(self._models[1], *made[3:])) if made[3:] else plain
        self._optimizer.zero_grad()
        trial = partial(self._loss, plain)
        arithmetic = self._training.arithmetic()
        with arithmetic, perturbed_weights(self.model, trial, awp, self._runtime.team) if awp else nullcontext():
            loss = self._shared_loss(batch)
            loss.backward()
            self._optimizer.step(rate)
        if self.result is not self.model:
            update_average(self.result, self.model, share)
        return loss.detach()

    def _forward(self, model: nn.Module, images: Tensor) -> Tensor:
        logits = self._training.forward(model, images)
        return logits if self._adjustment is None else logits + self._adjustment

    def _loss(self, batch: Batch) -> Tensor:
        loss = self._recipe.loss
        with blame_input(f"The loss {loss.name} failed") if loss.is_own else nullcontext():
            return loss(batch).mean()


class _WholeLoss(nn.Module):
    """A loss as one forward pass, which is all that DistributedDataParallel allows. TRADES runs the model twice."""

    def __init__(self, model: nn.Module, loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        # It also waits for a gradient of every weight, even of an auxiliary head that the loss leaves out.
        return self._loss(batch) + 0 * torch.stack([weight.sum() for weight in self.parameters()]).sum()
