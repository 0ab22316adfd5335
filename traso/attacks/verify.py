"""The one verifier. No attack is trusted: its examples are put back in budget, and judged in float32."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from traso.attacks.methods import Attack
from traso.attacks.oracle import Oracle
from traso.attacks.task import Judged, Task
from traso.callbacks import Journal, Progress, no_journal, no_progress
from traso.data.dataset import NO_LABEL
from traso.data.images import Images
from traso.errors import InputError, blame_input
from traso.models.outputs import predict
from traso.runtime import Runtime
from traso.seeds import generator, seeded
from traso.threats import SLACK, Threat, round_to_bytes
from traso.torch_internals.settings import true_float32

Arrays = dict[str, Tensor]
_FINDING = "finding/"
_OVERSHOOT = 2


@dataclass(frozen=True)
class Block:
    """Clean images on the device, with the model's float32 answers."""

    runtime: Runtime
    source: Images
    images: Tensor
    labels: Tensor
    logits: Tensor

    @classmethod
    def of(cls, runtime: Runtime, source: Images) -> Block:
        images = source.read(runtime.device)
        logits, labels = runtime.logits(images), source.labels.to(runtime.device)
        return cls(runtime, source, images, labels.where(labels != NO_LABEL, logits.nan_to_num().argmax(1)), logits)

    @property
    def correct(self) -> Tensor:
        return predict(self.logits) == self.labels

    def judge(self, examples: Tensor, targets: Tensor | None = None, known: Judged | None = None) -> Arrays:
        """The examples as `images`, their `logits`, and a verdict on each."""
        logits = (known or self).logits.clone()
        changed = (examples != (known or self).images).flatten(1).any(1)
        logits[changed] = self.runtime.logits(examples[changed])
        predictions = predict(logits)
        attempted = self.correct if targets is None else self.correct & (targets != self.labels)
        reached = predictions != self.labels if targets is None else predictions == targets
        verdicts = {"predictions": predictions, "attempted": attempted, "success": attempted & reached}
        return {"images": examples, "logits": logits, **verdicts} | ({} if targets is None else {"targets": targets})

    def attack(self, attack: Attack, seed: int, *, stop_early: bool) -> Arrays:
        """Run an attack and `judge` it, with its findings. `stop_early` also skips the images that are wrong."""
        if attack.method.needs_gradients and self.runtime.model.access != "gradients":
            self.runtime.gradients.require("Use square, which needs none.")
        random, budget = generator(seed, "attack", int(self.source.index[0])), attack.budget
        targets = self._targets(attack.target, random)
        places = torch.arange(len(self.images), device=self.images.device)
        judged = Judged(self.images.clone(), self.logits.clone(), places)
        whole = Task(self.runtime, self.images, self.labels, budget, random, targets, stop_early, judged=judged)
        # Also the answer for an image that is skipped. Only rounding can move it.
        examples = whole.project_and_round(self.images)
        if budget.quantize:
            self.check_rounding(budget)
        # Queries may cost money, so none is spent on an image that is wrong already.
        skips_wrong = stop_early or (budget.attacker.only_asks and targets is None)
        rows, queries = places[self.correct] if skips_wrong else places, torch.zeros_like(places)
        least_eps = budget.least_8_bit_eps if budget.quantize and torch.equal(examples, self.images) else 0
        if len(rows) and (budget.eps > least_eps or not budget.has_steps):
            oracle = attack.asker and Oracle(whole[rows], attack.asker)
            # Asking also makes every twin go around whatever hides the gradients.
            whole.findings["bypassed"] += not oracle and bool(self.runtime.gradients.surrogate)
            # The attack gets a copy of the images, which it may spoil.
            with true_float32(self.runtime.device), ExitStack() as stack:
                if attack.method.is_own:
                    stack.enter_context(blame_input(f"The attack {attack.name} failed"))
                    stack.enter_context(seeded(seed, "own attack", int(self.source.index[0])))
                run, task = attack.method.run, whole[rows]
                found = oracle.run(run, attack.settings) if oracle else run(whole[rows], **attack.settings)
            if not torch.is_tensor(found) or found.shape != task.images.shape:
                raise InputError(f"{attack.name} must return a tensor of shape {tuple(task.images.shape)}.")
            found = found.detach().to(task.images)
            if oracle:
                found, queries[rows] = oracle.with_examples(found), oracle.used
            if attack.method.is_own:
                _check_near_budget(attack, task, found)
            examples[rows] = task.project_and_round(found)
        # As arrays, so that a journal keeps them with their block.
        findings = {_FINDING + key: torch.tensor([count]) for key, count in whole.findings.items()}
        return self.judge(examples, targets, judged) | findings | ({"queries": queries} if attack.asker else {})

    def check_rounding(self, budget: Threat) -> None:
        if not budget.contains(round_to_bytes(self.images), self.images).all():
            raise InputError(f"These images are not 8-bit, and {budget} is too small to make them so.")

    def _targets(self, target: int | str | None, random: torch.Generator) -> Tensor | None:
        classes = self.runtime.classes
        if target is None:
            return None
        if target == "random":
            shift = torch.randint(1, classes, self.labels.shape, generator=random)
            return (self.labels + shift.to(self.labels.device)) % classes
        if target == "column":
            if self.source.targets is None:
                raise InputError("The data has no target for each image. Import its table with --target-column.")
            return self.source.targets[self.source.index].to(self.labels.device)
        if not isinstance(target, int) or not 0 <= target < classes:
            raise InputError(f"The target must be 'random' or a class from 0 to {classes - 1}; got {target!r}.")
        return torch.full_like(self.labels, target)


def _check_near_budget(attack: Attack, task: Task, found: Tensor) -> None:
    """Refuse examples far outside the budget: projection would wipe out a sticker, which would then seem harmless."""
    budget, found = attack.budget, found.clamp(0, 1).where(found.isfinite(), task.images)
    if (size := float(budget.distance(found, task.images).max())) > _OVERSHOOT * budget.eps + SLACK:
        raise InputError(
            f"{attack.name} changed an image by {size:.3g}, far outside the budget of {budget}, and cut down to that "
            "it would be another attack. Keep it within task.budget, or allow any change with `threat` any."
        )


def take_findings(arrays: Arrays) -> Counter[str]:
    keys = [key for key in arrays if key.startswith(_FINDING)]
    return Counter({key.removeprefix(_FINDING): int(arrays.pop(key)) for key in keys})


def expected_gradients(attack: Attack) -> int:
    """The gradient passes of an image that takes every step, or zero where they are not known."""
    method = attack.method
    is_pgd = method.bounded and method.targeted and not method.is_own
    return int({**method.defaults, **attack.settings}.get("steps", 0)) if is_pgd else 0


def generate(
    runtime: Runtime,
    images: Images,
    attack: Attack,
    *,
    seed: int = 0,
    findings: Counter[str] | None = None,
    progress: Progress = no_progress,
    journal: Journal = no_journal,
    remedy: str = "Use the method ensemble or square, which need none.",
) -> Iterator[Arrays]:
    """Yield an adversarial set, block by block, on the CPU. Every image gets every step.

    It is refused, with the `remedy`, if the attack needs gradients that the model does not give.
    """

    def make(source: Images) -> Arrays:
        block = Block.of(runtime, source)
        arrays = block.attack(attack, seed, stop_early=False)
        arrays |= {"distance": attack.budget.distance(arrays["images"], block.images), "labels": block.labels}
        arrays |= {"source_index": source.index, "source_key": source.keys}
        return {key: value.cpu() for key, value in arrays.items() if key != "logits"}

    def remembered(source: Images) -> Arrays:
        return journal(f"{attack.describe()} {attack.budget!r} {int(source.index[0])}", partial(make, source))

    if attack.method.needs_gradients:
        runtime.gradients.require(remedy)
    job, done = f"{attack.name}, {attack.budget}", 0
    runtime.expect(len(images) * expected_gradients(attack))
    progress(job, 0, len(images))
    for arrays in runtime.team.share(remembered, runtime.blocks(images)):
        found = take_findings(arrays)
        if findings is not None:
            findings.update(found)
        progress(job, done := done + len(arrays["labels"]), len(images))
        yield arrays
