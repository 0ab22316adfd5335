"""Whether an evaluation's figures can be believed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from traso.attacks.findings import Finding, explain
from traso.attacks.methods import Attack, without_thorough
from traso.attacks.pgd import fixed_step
from traso.attacks.pgd_loop import pgd_loop
from traso.attacks.task import Task
from traso.data.images import Images
from traso.evaluation.result import Evaluation
from traso.rates import Agreement
from traso.runtime import Runtime
from traso.runtime.surrogate import uncompiled
from traso.seeds import generator
from traso.threats import Linf, Threat

_SAMPLE, _FEW = 64, 8


def assess(
    runtime: Runtime,
    images: Images,
    result: Evaluation,
    attacks: Sequence[Attack],
    attacked_at: Sequence[Threat],
    found: Counter[str],
) -> dict[str, Finding]:
    """Add the checks on the whole result to what the attacks found out. `attacked_at` leaves transfers out."""
    found, budget = found.copy(), result.budget
    robust = images[torch.stack([result.robust(own) for own in result.budgets]).any(0)]
    needs_gradients = any(own.has_steps for own in result.budgets)
    lacks_gradients = budget.attacker.only_asks or (needs_gradients and runtime.model.access != "gradients")
    only_asked = bool(result.columns) and lacks_gradients
    if result.columns:
        found["not_attacked"] += not all(any(own.covers(one) for own in attacked_at) for one in budget.members)
    if result.columns and len(robust) and not only_asked:
        sample = robust.sample(min(_SAMPLE, runtime.block_size), seed=0)
        labels = sample.labels.to(runtime.device)
        task = Task(runtime, sample.read(runtime.device), labels, budget, generator("checks"))
        found["inner_gradients"] += differentiates_inside(runtime, task.images)
        if needs_gradients and not any(attack.method.checks_gradients for attack in attacks):
            few = task[:_FEW]
            masked = not (runtime.gradients.usable and _unbounded_attack_succeeds(few))
            share = 1.0 if masked else float(_has_zero_gradient(task).float().mean())
            found["masked" if masked else "zero_gradients"] += round(share * len(robust))
        found["without_ensemble"] += any(result.robust(own).any() for own in without_thorough(attacks, result.budgets))
    findings = explain(found, len(images))
    if not len(robust):
        # An attack cannot have missed anything where no image is robust.
        findings = {key: finding for key, finding in findings.items() if not finding.unreliable}
    one_answer = len(result.predictions.unique()) == 1 < len(result.labels.unique())
    near_chance = not one_answer and Agreement.of(result.predictions, result.labels, runtime.classes).is_near_chance
    of_any_figure = {"no_gradients": only_asked, "one_answer": one_answer, "near_chance": near_chance}
    return findings | explain(of_any_figure, len(images))


def _unbounded_attack_succeeds(task: Task) -> bool:
    """Whether PGD breaks most images when it may change them at will, as it must under any threat model."""
    free = replace(task, budget=Linf(1.0), stop_early=True, targets=None)
    return bool(pgd_loop(free, free.images, fixed_step(0.05), 30).broken.float().mean() >= 0.5)


def _has_zero_gradient(task: Task) -> Tensor:
    gradient = task.runtime.gradient(task.random_start(), task.margin)[1]
    return ~gradient.flatten(1).any(1)


def differentiates_inside(runtime: Runtime, images: Tensor) -> bool:
    """Whether the forward pass takes gradients of its own, as test-time purification does."""
    calls = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
        ) -> Any:
            calls.add(func)
            return func(*args, **(kwargs or {}))

    # Not by `runtime.logits`, whose replay of a CUDA graph would run no Python.
    with torch.no_grad(), uncompiled(), Watch():
        runtime.module(exact=True)(images[:2])
    return not calls.isdisjoint((torch.autograd.grad, torch.autograd.backward, Tensor.backward))
