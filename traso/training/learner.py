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
from traso.runtime import Runtime
from traso.runtime.graphs import Replayed
from traso.runtime.training import TrainingRuntime
from traso.search.strategy import Strategy
from traso.training.addons import AWP_FROM, averaging_share, perturbed_weights, update_average
from traso.training.batches import augment
from traso.training.losses import Batch
from traso.training.recipe import Recipe


class Learner:
    """The live model, its optimiser, and the `result` to judge and keep: the model itself, or its average."""

    def __init__(self, runtime: Runtime, recipe: Recipe, steps: int, adjustment: Tensor | None = None) -> None:
        self._runtime, self._recipe, self._steps = runtime, recipe, steps
        self._adjustment = None if adjustment is None else adjustment.to(runtime.device)
        if recipe.loss.make:
            runtime.gradients.require_for_training()
        self._training = TrainingRuntime(runtime)
        self.model = self._training.trainable()
        self.result = self._training.trainable() if recipe.weight_averaging else self.model
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        if not weights:
            raise InputError("The model has no weights to train: all of them are frozen.")
        on_gpu, alone = runtime.device.type == "cuda", runtime.team.size == 1
        self.random = torch.Generator(runtime.device if on_gpu else "cpu")
        self._optimizer = torch.optim.SGD(
            weights, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay, foreach=not on_gpu, fused=on_gpu
        )
        self._shared_loss = self._loss if alone else DistributedDataParallel(_WholeLoss(self.model, self._loss))
        for weight in weights:
            # The fused step fails on a weight whose first gradient comes later than the others'.
            self._optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        # A graph fixes every Python value, so another strategy needs another graph.
        self._attacker, self._descender = lru_cache(1)(self._new_attacker), lru_cache(1)(self._new_descender)

    @torch.enable_grad()
    def step(self, step: int, images: Tensor, labels: Tensor, strategy: Strategy) -> Tensor:
        """Train on a batch and return its loss, which holds until the next step. Nothing here waits for the device."""
        done = step / self._steps
        awp = self._recipe.awp if done >= AWP_FROM else 0
        numbers = (done, self._recipe.rate(done), averaging_share(step, self._steps))
        fraction, rate, share = (images.new_full((), number) for number in numbers)
        load, descend = self._descender(awp)
        if self._recipe.loss.make:
            # The attack sees the model in eval mode, so it moves no BatchNorm statistics.
            load()
        made = self._attacker(strategy)(images, labels, fraction)
        return descend(labels, done if self._recipe.loss.is_own else fraction, rate, share, *made)

    def sync_batchnorm(self) -> None:
        """Average the BatchNorm statistics, of which the last step leaves each process its own."""
        for model in dict.fromkeys((self.model, self.result)):
            self._runtime.team.average([buffer for buffer in model.buffers() if buffer.is_floating_point()])

    def state_dict(self) -> dict[str, Any]:
        momentum = self._optimizer.state_dict()["state"]
        return {"model": self.model.state_dict(), "result": self.result.state_dict(), "momentum": momentum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.result.load_state_dict(state["result"])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["momentum"]})

    def _new_attacker(self, strategy: Strategy) -> Replayed[list[Tensor]]:
        recorder = self._training.recorder(None, self._recipe.batch_size // self._runtime.team.size)
        return Replayed(recorder, partial(self._attack, strategy), self.random)

    def _new_descender(self, awp: float) -> tuple[Callable[[], None], Callable[..., Tensor]]:
        """Load the attack's twin, and descend. Neither is replayed for a user's loss, which may keep state."""
        replays = self._runtime.team.size == 1 and not self._recipe.loss.is_own
        recorder = self._training.recorder(self.model, self._recipe.batch_size, wanted=replays)
        load = Replayed(recorder, partial(self._training.load, self.model, for_verdicts=False))
        return load, Replayed(recorder, partial(self._descend, awp))

    def _attack(self, strategy: Strategy, images: Tensor, labels: Tensor, done: Tensor) -> list[Tensor]:
        recipe, runtime = self._recipe, self._runtime
        if recipe.augment:
            images = augment(images, self.random, flips=bool(recipe.flips))
        if not recipe.loss.make:
            return [images, images]
        task = Task(runtime, images, labels, replace(recipe.budget, eps=strategy.eps), self.random)
        made = recipe.loss.make(task, strategy, done)
        return [images, made.images, *([] if made.survival is None else [made.survival])]

    def _descend(self, awp: float, labels: Tensor, done: Tensor, rate: Tensor, share: Tensor, *made: Tensor) -> Tensor:
        images, examples, *survival = made
        batch = Batch(self._forward, images, examples, labels, done, self._recipe.label_smoothing, *survival)
        group = self._optimizer.param_groups[0]
        group["lr"] = rate if group["fused"] else float(rate)
        self._optimizer.zero_grad()
        trial = partial(self._loss, batch)
        arithmetic = self._training.arithmetic()
        with arithmetic, perturbed_weights(self.model, trial, awp, self._runtime.team) if awp else nullcontext():
            loss = self._shared_loss(batch)
            loss.backward()
            self._optimizer.step()
        if self.result is not self.model:
            update_average(self.result, self.model, share)
        return loss.detach()

    def _forward(self, images: Tensor) -> Tensor:
        logits = self._training.forward(self.model, images)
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
