"""The one verifier. No attack is trusted: its examples are put back in budget, and judged in float32."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from traso.attacks.methods import Attack
from traso.attacks.norms import NORMS
from traso.attacks.task import Task
from traso.budget import SLACK
from traso.callbacks import Journal, Progress, no_journal, no_progress
from traso.data.images import Images
from traso.errors import InputError
from traso.models.outputs import predict
from traso.runtime import Runtime
from traso.seeds import generator

Arrays = dict[str, Tensor]
_FINDING = "finding/"


@dataclass(frozen=True)
class Block:
    """Clean images on the device, with the model's float32 answers."""

    runtime: Runtime
    source: Images
    images: Tensor
    labels: Tensor
    logits: Tensor

    @classmethod
    def of(cls, runtime: Runtime, source: Images) -> "Block":
        images = source.read(runtime.device)
        return cls(runtime, source, images, source.labels.to(runtime.device), runtime.logits(images))

    @property
    def correct(self) -> Tensor:
        return predict(self.logits) == self.labels

    def judge(self, examples: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Arrays]:
        """The examples' logits, and a verdict on each."""
        logits, changed = self.logits.clone(), (examples != self.images).flatten(1).any(1)
        logits[changed] = self.runtime.logits(examples[changed])
        predictions = predict(logits)
        attempted = self.correct if targets is None else self.correct & (targets != self.labels)
        reached = predictions != self.labels if targets is None else predictions == targets
        distances = {name: norm.size(examples - self.images) for name, norm in NORMS.items()}
        return logits, {"predictions": predictions, "attempted": attempted, "success": attempted & reached, **distances}

    def attack(self, attack: Attack, seed: int, *, stop_early: bool) -> tuple[Tensor, Tensor | None, Counter[str]]:
        """The examples, their targets and what the attack found out. `stop_early` also skips wrong images."""
        random = generator(seed, "attack", int(self.source.index[0]))
        targets = self._targets(attack.target, random)
        whole = Task(self.runtime, self.images, self.labels, attack.budget, random, targets, stop_early)
        # Also the answer for an image that is skipped. Only rounding can move it.
        examples = whole.admit(self.images)
        if (
            attack.budget.quantize
            and NORMS[attack.budget.norm].size(examples - self.images).max() > attack.budget.eps + SLACK
        ):
            raise InputError(f"These images are not 8-bit, and {attack.budget} is too small to make them so.")
        rows = self.correct if stop_early else torch.ones_like(self.correct)
        task = whole[rows]
        least_change = 1 / 255 - SLACK if attack.budget.quantize and torch.equal(examples, self.images) else 0
        if len(task) and attack.budget.eps > least_change:
            found = attack.method.run(replace(task, images=task.images.clone()), **attack.settings)
            if not torch.is_tensor(found) or found.shape != task.images.shape:
                raise InputError(f"{attack.name} must return a tensor of shape {tuple(task.images.shape)}.")
            examples[rows] = task.admit(found.detach().to(task.images))
        return examples, targets, whole.findings

    def _targets(self, target: int | str | None, random: torch.Generator) -> Tensor | None:
        classes = self.runtime.classes
        if target is None:
            return None
        if target == "random":
            shift = torch.randint(1, classes, self.labels.shape, generator=random)
            return (self.labels + shift.to(self.labels.device)) % classes
        if not isinstance(target, int) or not 0 <= target < classes:
            raise InputError(f"The target must be 'random' or a class from 0 to {classes - 1}; got {target!r}.")
        return torch.full_like(self.labels, target)


def pack_findings(findings: Counter[str]) -> Arrays:
    """As arrays, so that a journal keeps them with their block."""
    return {_FINDING + key: torch.tensor([count]) for key, count in findings.items()}


def take_findings(arrays: Arrays) -> Counter[str]:
    keys = [key for key in arrays if key.startswith(_FINDING)]
    return Counter({key.removeprefix(_FINDING): int(arrays.pop(key)) for key in keys})


def expected_gradients(attack: Attack) -> int:
    """For one image that takes every step. Zero where the attack does not say."""
    settings = {**attack.method.defaults, **attack.settings}
    return int(settings.get("steps") or 0) if attack.method.bounded and attack.method.targeted else 0


def generate(
    runtime: Runtime,
    images: Images,
    attack: Attack,
    *,
    seed: int = 0,
    findings: Counter[str] | None = None,
    progress: Progress = no_progress,
    journal: Journal = no_journal,
) -> Iterator[Arrays]:
    """An adversarial set, block by block, on the CPU. Every image gets every step."""

    def make(source: Images) -> Arrays:
        block = Block.of(runtime, source)
        examples, targets, found = block.attack(attack, seed, stop_early=False)
        verdicts = block.judge(examples, targets)[1]
        arrays = {key: verdicts[key] for key in ("predictions", "attempted", "success")}
        arrays |= {"images": examples, "distance": verdicts[attack.budget.norm]}
        arrays |= {
            "labels": source.labels,
            "source_index": source.index,
            "source_key": source.keys,
            **pack_findings(found),
        }
        return {key: value.cpu() for key, value in (arrays | ({} if targets is None else {"targets": targets})).items()}

    job, done = f"{attack.name}, {attack.budget}", 0
    runtime.expect(len(images) * expected_gradients(attack))
    progress(job, 0, len(images))
    for source in images.blocks(runtime.block_size):
        arrays = journal(f"{attack.describe()} {attack.budget!r} {done}", partial(make, source))
        found = take_findings(arrays)
        if findings is not None:
            findings.update(found)
        progress(job, done := done + len(source), len(images))
        yield arrays
