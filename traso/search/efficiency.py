"""The fitness by which training searches: what a strategy's examples teach, for what they cost."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.attacks.pgd import fixed_step
from traso.attacks.pgd_loop import AttackState, pgd_loop
from traso.attacks.task import Task
from traso.data.images import Images
from traso.runtime import Runtime
from traso.runtime.training import TrainingRuntime
from traso.search.fitness import WORST
from traso.search.rules import Rules
from traso.search.strategy import Strategy
from traso.seeds import generator
from traso.threats import Threat
from traso.torch_internals.foreach import foreach

# In gradient passes an image: the rest of a training step, beside its attack.
DESCENT = 2
TARGET_STEPS = 10
# The target attack is larger than the budget, since a model is less robust on new images than on its own.
# It grows further between these clean accuracies, since a model that hardly errs has room to spare.
_MARGINS, _ACCURACIES = (1.1, 1.3), (0.9, 0.98)
# The weights of misalignment, of too little strength, and of each budget of noise.
# A model learns to exploit what a single step misses. Noise keeps it from a collapse, which no probe can show.
_OF_ONE_STEP = (3, 1, -0.01)
# What several steps miss mostly averages out over a batch, and noise only costs accuracy.
_OF_SEVERAL = (0.4, 0.4, 0.3)
_LEAST = 1e-3


def margin_for(clean_accuracy: float) -> float:
    """The size of the target attack, in budgets."""
    return round(float(np.interp(clean_accuracy, _ACCURACIES, _MARGINS)), 2)


def strategy_examples(task: Task, strategy: Strategy) -> Tensor:
    """PGD around a noisy image. Its own random start shrinks as the noise grows, and is gone when that reaches ε."""
    budget = task.budget
    if strategy.noise_size:
        task = replace(task, images=replace(budget, eps=strategy.noise_size).sample(task.images, task.generator))
    room = budget.eps - strategy.noise_size
    start = replace(budget, eps=room).sample(task.images, task.generator) if room > 0 else task.images
    return pgd_loop(task, start, fixed_step(strategy.step_size), strategy.steps).images


class Efficiency:
    """F = log alignment − |log strength| − `cost_weight` × log cost, against a strong attack on the same probe.

    Alignment is the cosine between the two attacks' gradients of the weights, and strength the ratio of the loss that
    they add. A gradient at cosine c is worth c² of a true one, so a weight of ½ rewards worth for each pass.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: nn.Module,
        probe: Images,
        budget: Threat,
        lr: float,
        rules: Rules,
        seed: int = 0,
        share: float = 1.0,
        cost_weight: float = 0.5,
        margin: float = _MARGINS[0],
    ) -> None:
        """Prepare to score `model`, while all attacks are at this `share` of their full size."""
        self._cost_weight = cost_weight
        self.rules, self.budget, self.lr, self.team, self.seed = rules, budget, lr, runtime.team, seed
        self._training, self._model, self._share = TrainingRuntime(runtime), model, share
        self._training.load(model, for_verdicts=False)
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._weights = [weight for weight in trainable if weight.ndim > 1] or trainable
        images, labels = probe.read(runtime.device), probe.labels.to(runtime.device)
        self._task = task = Task(runtime, images, labels, budget.times(share * margin), generator(seed, "target"))

        def shrinking_step(state: AttackState, value: Tensor, gradient: Tensor, number: int) -> Tensor:
            return task.step(state.point, gradient, task.budget.eps * (1 - number / TARGET_STEPS) ** 2)

        loss, gradient = self._loss_and_gradient(
            pgd_loop(task, task.random_start(), shrinking_step, TARGET_STEPS).images
        )
        self._clean_loss, clean_gradient = self._loss_and_gradient(images)
        robust = rules.weights[0] / sum(rules.weights)
        self._added_loss, self._target = robust * (loss - self._clean_loss), clean_gradient.lerp(gradient, robust)

    def __call__(self, strategy: Strategy) -> float:
        scaled = strategy.times(self._share)
        # The same draws for every strategy.
        task = replace(self._task, budget=replace(self.budget, eps=scaled.eps), generator=generator(self.seed, "start"))
        loss, gradient = self._loss_and_gradient(strategy_examples(task, scaled))
        alignment = float(F.cosine_similarity(gradient, self._target, 0))
        strength = max(loss - self._clean_loss, _LEAST) / max(self._added_loss, _LEAST)
        of_alignment, of_weakness, of_noise = _OF_ONE_STEP if strategy.steps == 1 else _OF_SEVERAL
        fitness = of_alignment * math.log(max(alignment, _LEAST))
        fitness -= (of_weakness if strength < 1 else 1) * abs(math.log(strength))
        fitness -= of_noise * strategy.noise_size / self.budget.eps
        fitness -= self._cost_weight * math.log(strategy.steps + DESCENT)
        return fitness if math.isfinite(fitness) else WORST

    @torch.enable_grad()
    def _loss_and_gradient(self, images: Tensor) -> tuple[float, Tensor]:
        """The probe's loss in eval mode, and its gradient, in which every layer has the same length."""
        loss, total = 0.0, [torch.zeros_like(weight) for weight in self._weights]
        with self._training.arithmetic(), self._training.evaluating(self._model):
            for rows in self._task.runtime.batches(len(images)):
                logits = self._training.forward(self._model, images[rows])
                part = F.cross_entropy(logits, self._task.labels[rows], reduction="sum") / len(images)
                foreach("add_", total, torch.autograd.grad(part, self._weights, materialize_grads=True))
                loss += float(part.detach())
        return loss, torch.cat([F.normalize(own.flatten(), dim=0, eps=1e-30) for own in total])
