"""Whether an evaluation's figures can be believed."""

from collections import Counter
from collections.abc import Sequence

from traso.attacks.findings import Finding, explain
from traso.attacks.masking import differentiates_inside, has_zero_gradient, unbounded_attack_succeeds
from traso.attacks.methods import Attack, without_thorough
from traso.attacks.task import Task
from traso.data.images import Images
from traso.evaluation.result import Evaluation
from traso.rates import Agreement
from traso.runtime import Runtime
from traso.seeds import generator
from traso.threats import Threat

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
    # Some image stands at the smallest budget if any does at all.
    robust = images[result.robust(result.budgets[0])]
    if result.columns and len(robust):
        sample = robust.sample(min(_SAMPLE, runtime.block_size), seed=0)
        labels = sample.labels.to(runtime.device)
        task = Task(runtime, sample.read(runtime.device), labels, budget, generator("checks"))
        found["inner_gradients"] += differentiates_inside(runtime, task.images)
        if not any(attack.method.checks_gradients for attack in attacks):
            few = task[:_FEW]
            masked = not (runtime.gradients.usable and unbounded_attack_succeeds(few))
            share = 1.0 if masked else float(has_zero_gradient(task).float().mean())
            found["masked" if masked else "zero_gradients"] += round(share * len(robust))
        found["not_attacked"] += not any(own.covers(budget) for own in attacked_at)
        found["without_ensemble"] += any(result.robust(own).any() for own in without_thorough(attacks, result.budgets))
    findings = explain(found, len(images))
    if not len(robust):
        # An attack cannot have missed anything where nothing stands.
        findings = {key: finding for key, finding in findings.items() if not finding.unreliable}
    one_answer = len(result.predictions.unique()) == 1 < len(result.labels.unique())
    near_chance = not one_answer and Agreement.of(result.predictions, result.labels, runtime.classes).is_near_chance
    return findings | explain({"one_answer": one_answer, "near_chance": near_chance}, len(images))
