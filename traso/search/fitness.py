"""The paper's fitness: how much one training step on a strategy's examples would help the model."""

import math
import statistics
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.attacks.pgd import fixed_step
from traso.attacks.pgd_loop import pgd_loop
from traso.attacks.task import Task
from traso.data.images import Images
from traso.models.copying import copy_model
from traso.runtime import Runtime
from traso.runtime.training import TrainingRuntime
from traso.search.rules import PAPER, Rules
from traso.search.strategy import Strategy
from traso.seeds import generator, seeded
from traso.threats import Threat
from traso.torch_internals.foreach import foreach
from traso.torch_internals.settings import true_float32

# A diverged step scores this, since the search cannot rank NaN.
WORST = -1e30
_OTHER_STARTS = 3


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
        budget: Threat,
        lr: float,
        rules: Rules = PAPER,
        seed: int = 0,
    ) -> None:
        """Prepare to score `model`, from `TrainingRuntime.trainable()`. The runtime is left with other weights."""
        runtime.gradients.require_for_training()
        self.rules, self.budget, self.lr, self.team = rules, budget, lr, runtime.team
        self._runtime, self._training, self._model, self.seed = runtime, TrainingRuntime(runtime), model, seed
        self._stepped = copy_model(model).train()
        self._task = Task(runtime, probe.read(runtime.device), probe.labels.to(runtime.device), budget)
        self._standard = Strategy.standard(budget)
        self._last_attack = Strategy(0, 0, 0), self._task.images

    def __call__(self, strategy: Strategy) -> float:
        fitness = float(self._after_step(strategy).mean())
        return fitness if math.isfinite(fitness) else WORST

    def noise(self, strategy: Strategy) -> float:
        """The standard deviation of F over the strategy's random starts."""
        values = [float(self._after_step(strategy, start).mean()) for start in range(1, _OTHER_STARTS + 1)]
        return statistics.stdev(values) if all(map(math.isfinite, values)) else 0.0

    def _after_step(self, strategy: Strategy, start: int = 0) -> Tensor:
        self._training.load(self._model, for_verdicts=False)
        self._step(self._attack(strategy, self._start(strategy, start)) if start else self._examples(strategy))
        self._training.load(self._stepped)
        return self._each_image()

    def _examples(self, strategy: Strategy) -> Tensor:
        """Attack the probe, going on from the last attack if this one only has more steps."""
        last, point = self._last_attack
        if last.steps <= strategy.steps and replace(last, steps=strategy.steps) == strategy:
            examples = self._attack(replace(strategy, steps=strategy.steps - last.steps), point)
        else:
            examples = self._attack(strategy, self._start(strategy))
        self._last_attack = strategy, examples
        return examples

    def _each_image(self) -> Tensor:
        """Each image's share of F, for the weights that the runtime has."""
        attacked = self._attack(self._standard, self._start(self._standard))
        logits = torch.stack([self._runtime.logits(images) for images in (attacked, self._task.images)], 2)
        labels = self._task.labels.cpu()[:, None].expand(-1, 2)
        losses = F.cross_entropy(logits.cpu().double(), labels, reduction="none")
        return -losses @ losses.new_tensor(self.rules.weights)

    def _within(self, strategy: Strategy) -> Task:
        return replace(self._task, budget=replace(self.budget, eps=strategy.eps))

    def _start(self, strategy: Strategy, number: int = 0) -> Tensor:
        return replace(self._within(strategy), generator=generator(self.seed, "fitness", number)).random_start()

    def _attack(self, strategy: Strategy, start: Tensor) -> Tensor:
        return pgd_loop(self._within(strategy), start, fixed_step(strategy.step_size), strategy.steps).images

    @torch.enable_grad()
    def _step(self, examples: Tensor) -> None:
        """w′ = w − η ∇ loss. BatchNorm uses the batch, as in training, and keeps its running statistics."""
        stepped, model = self._stepped, self._model
        # The probe is one batch, unless the user has limited their size.
        parts = max(1, len(examples) // max(2, self._runtime.options.batch_size or len(examples)))
        stepped.zero_grad()
        with torch.no_grad():
            foreach("copy_", [*stepped.parameters()], [*model.parameters()])
        with seeded(self.seed, "dropout"), true_float32(self._runtime.device):
            for images, labels in zip(examples.tensor_split(parts), self._task.labels.tensor_split(parts), strict=True):
                logits = self._training.forward(stepped, images, exact=True)
                (F.cross_entropy(logits, labels, reduction="sum") / len(examples)).backward()
        with torch.no_grad():
            moved = {weight.data: weight.grad for weight in stepped.parameters() if weight.grad is not None}
            foreach("sub_", list(moved), list(moved.values()), alpha=self.lr)
            for buffer, original in zip(stepped.buffers(), model.buffers(), strict=True):
                buffer.copy_(original)
