"""The step that makes adversarial sets."""

import logging
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from traso.attacks.findings import explain
from traso.attacks.methods import Attack, column_names
from traso.attacks.verify import Arrays, generate
from traso.data.images import Images
from traso.errors import InputError
from traso.evaluation.run import AdversarialSet
from traso.models.outputs import Reading
from traso.runtime import Runtime
from traso.runtime.collecting import Collected
from traso.steps.context import Context, Data, held_out_images, paired_runtime
from traso.steps.request import AttackRequest, fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SetStream:
    """An adversarial set that is made as its blocks are taken."""

    label: str
    attack: Attack
    blocks: Iterator[Arrays]
    images: Images  # the clean ones
    runtime: Runtime
    is_only: bool  # whether the step makes no other


class AdversarialExamples(dict[str, Tensor]):
    """The arrays of an adversarial set, in memory. Other steps take it as `adversarial`."""

    def __init__(self, stream: SetStream) -> None:
        super().__init__(Collected(len(stream.images), stream.blocks))
        self.name, self.budget = stream.attack.name, stream.attack.budget
        self._made_on = stream.runtime.model.examination

    def __reduce__(self) -> tuple[Any, ...]:
        """Save the arrays alone, so that torch.load takes them with `weights_only`."""
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, copies: dict[int, Any]) -> AdversarialExamples:
        vars(copy := dict.__new__(AdversarialExamples)).update(vars(self))
        copy.update({name: values.clone() for name, values in self.items()})
        return copy

    def as_set(self, model: nn.Module, clean: Images) -> AdversarialSet:
        """Pair the examples with their clean images. Those of another model are a transfer attack, and are named so."""
        index, keys, pixels = self["source_index"], self["source_key"], self["images"].numpy()
        if not torch.equal(clean.at_rows(index).keys, keys):
            raise InputError("An `adversarial` set was made from other images. Give the same ones, in the same order.")
        images = Images(lambda rows: pixels[index.numpy().searchsorted(rows)], index, self["labels"], keys)
        if self._made_on and self._made_on.holds_for(model):
            return AdversarialSet(self.name, self.budget, images, queries=self.get("queries"))
        return AdversarialSet(f"transfer-{self.name}", self.budget, images, transfer=True)


def attack(
    model: nn.Module, data: Data, request: AttackRequest, context: Context, reading: Reading | None = None
) -> Iterator[SetStream]:
    """Attack the test images, and yield a set for each attack and budget. Only a team's main process gets them."""
    images = request.chosen(held_out_images(model, data)).sample(context.limit, context.seed)
    attacks, _ = request.plan(model, images, "pgd")
    if not attacks:
        raise InputError("Name an attack as the `method`, such as pgd.")
    context.name_run(", ".join(dict.fromkeys(one.name for one in attacks)))
    if not images.are_labelled:
        log.info("The images have no labels, so the attacks aim to change the model's own answers.")
    # A journal also keeps the finished blocks until the end, so that a kill loses none.
    size = len(attacks) * len(images) * 4 * math.prod(images.shape)
    context.reserve(size, meanwhile=size)
    runtime, found = paired_runtime(model, data, images, context, reading), Counter[str]()
    journal = context.journal(runtime, fingerprint(attacks), images.index.tolist())
    for label, one in zip(column_names([(a.name, a.budget) for a in attacks]), attacks, strict=True):
        blocks = generate(
            runtime, images, one, seed=context.seed, findings=found, progress=context.progress, journal=journal
        )
        if runtime.team.is_main_process:
            yield SetStream(label, one, blocks, images, runtime, len(attacks) == 1)
        deque(blocks, 0)
    for finding in explain(found, len(images)).values():
        log.warning(finding.text)
