"""The step that searches for a training attack."""

from torch import nn

from traso.errors import InputError
from traso.runtime.training import TrainingRuntime
from traso.search import optimize
from traso.search.fitness import Fitness
from traso.search.rules import Rules, SearchSize
from traso.search.strategy import Search
from traso.steps.context import Context, Data, paired_runtime
from traso.threats import Threat
from traso.training.validation import training_images


def optimize_strategy(
    model: nn.Module, data: Data, budget: Threat, size: SearchSize, rules: Rules, lr: float, context: Context
) -> Search:
    """Search, on a sample of the training images, for the PGD attack that would train this model best."""
    if not lr > 0:
        raise InputError(f"`lr` must be above 0, got {lr:g}.")
    probe = training_images(model, data)[0].sample(context.limit, context.seed).sample(size.probe_size, context.seed)
    context.name_run(str(budget))
    runtime = paired_runtime(model, data, probe, context)
    fitness = Fitness(runtime, TrainingRuntime(runtime).trainable(), probe, budget, lr, rules, context.seed)
    return optimize.optimize_strategy(fitness, size, progress=context.progress).found_for(budget)
