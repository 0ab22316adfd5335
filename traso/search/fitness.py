"""How much one training step on a strategy's examples would help the model."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.attacks.pgd import pgd
from traso.attacks.task import Task
from traso.budget import Budget
from traso.data.images import Images
from traso.runtime import Runtime
from traso.runtime.copying import copy_model
from traso.runtime.devices import true_float32
from traso.search.strategy import Strategy
from traso.seeds import generator, seeded

# A diverged step scores this, since the search cannot rank NaN.
WORST = -1e30


class Fitness:
    """F = α F₁ + β F₂: minus the loss after the step, under the standard attack and on clean images.

    The probe moves F far more than the strategy does, so every strategy gets the same probe, the same random
    starts and the same dropout. Losses and the step are float32.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: nn.Module,
        probe: Images,
        budget: Budget,
        lr: float,
        weights: tuple[float, float] = (2.0, 2.0),
        seed: int = 0,
    ) -> None:
        """`model` comes from `runtime.trainable()`."""
        self._runtime, self._model, self._lr, self._weights, self._seed = runtime, model, lr, weights, seed
        self._stepped = copy_model(model).train()
        self._task = Task(runtime, probe.read(runtime.device), probe.labels.to(runtime.device), budget)

    def __call__(self, strategy: Strategy) -> float:
        try:
            self._runtime.load(self._model)
            self._step(self._attack(strategy))
            self._runtime.load(self._stepped)
            losses = [self._loss(self._attack(Strategy.standard(self._task.budget))), self._loss(self._task.images)]
        finally:
            self._runtime.load(self._model)
        fitness = -sum(weight * loss for weight, loss in zip(self._weights, losses, strict=True))
        return fitness if math.isfinite(fitness) else WORST

    def _attack(self, strategy: Strategy) -> Tensor:
        budget = replace(self._task.budget, eps=strategy.eps)
        task = replace(self._task, budget=budget, generator=generator(self._seed, "fitness"))
        return pgd(task, strategy.steps, strategy.step_size)

    @torch.enable_grad()
    def _step(self, examples: Tensor) -> None:
        """w′ = w − η ∇ loss. BatchNorm uses the batch, as in training, and keeps its running statistics."""
        stepped, tuning = self._stepped, self._runtime.exact.tuning
        stepped.load_state_dict(self._model.state_dict())
        weights = [weight for weight in stepped.parameters() if weight.requires_grad]
        with seeded(self._seed, "dropout"), true_float32():
            loss = F.cross_entropy(tuning.run(stepped, examples), self._task.labels)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(gradient, alpha=self._lr)
            for buffer, original in zip(stepped.buffers(), self._model.buffers(), strict=True):
                buffer.copy_(original)

    def _loss(self, images: Tensor) -> float:
        return float(F.cross_entropy(self._runtime.logits(images).cpu().double(), self._task.labels.cpu()))
