"""What a detector may learn from: the fit part, and successful adversarial examples of it."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from traso.attacks.methods import METHODS, Attack, plan_attacks
from traso.attacks.verify import Block, generate
from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.data.splits import split_size_for
from traso.detect.detectors.layers import find_layers
from traso.detect.detectors.view import View, measure
from traso.errors import InputError
from traso.evaluation.run import AdversarialSet
from traso.runtime import Runtime
from traso.seeds import generator
from traso.threats import SLACK, STANDARD, Ball, Threat, round_to_bytes

log = logging.getLogger(__name__)
# Fewer examples than this would choose by chance.
ENOUGH = 20
_STRONG = 4
_REMEDY = "The method dual needs no attack if its transform is given, such as `transform` translate:2."
# Pixel values of clean images. They are held in memory, with a few times as many adversarial ones.
_VALUES, _FEWEST, _MOST = 1 << 24, 128, 2000


@dataclass(frozen=True)
class Examples:
    images: Tensor
    sources: Tensor  # rows of the clean images

    @classmethod
    def join(cls, parts: Sequence[Examples]) -> Examples:
        return cls(torch.cat([part.images for part in parts]), torch.cat([part.sources for part in parts]))

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: Tensor | slice) -> Examples:
        return Examples(self.images[rows], self.sources[rows])


class Fitting:
    """What `fit` is given. Nothing is read or attacked until a detector asks for it."""

    def __init__(
        self,
        runtime: Runtime,
        part: Callable[[], Images],
        sets: Sequence[AdversarialSet] = (),
        budget: Threat | None = None,
        seed: int = 0,
        progress: Progress = no_progress,
    ) -> None:
        self.runtime, self.budget, self.seed, self.progress = runtime, budget or STANDARD, seed, progress
        self.sets, self._part = sets, part
        self.attacks_used: dict[str, None] = {}  # in order, each once

    @cached_property
    def images(self) -> Tensor:
        """The clean images, in random order, on the device."""
        return self._source.read(self.runtime.device)

    @property
    def labels(self) -> Tensor:
        return self._source.labels

    @property
    def keys_used(self) -> Tensor:
        return self._source.keys if "_source" in vars(self) else torch.zeros(0, dtype=torch.long)

    @property
    def is_8_bit(self) -> bool:
        return bool((self.images[:64] - round_to_bytes(self.images[:64])).abs().max() < SLACK)

    @property
    def has_examples(self) -> bool:
        """Whether examples were given, or have been made."""
        return bool(self.sets) or "examples" in vars(self)

    @cached_property
    def examples(self) -> dict[str, Examples]:
        """Examples by attack family: the given ones, and if those are few, weak and strong ones of its own."""
        families = dict(self.given)
        if sum(map(len, families.values())) < ENOUGH:
            if self.sets:
                log.info("Too few of the given examples are successes in the fit part, so more are made.")
            rows = torch.arange(min(len(self.images), self._most // 10 + 16))
            plan = {name: (name, self.budget) for name in self.relevant(["fgsm", "pgd-20", "cw", "deepfool"])}
            plan["strong-pgd-20"] = ("pgd-20", self.budget.times(_STRONG))
            families |= {f"own {name}": self.attack(*how, rows) for name, how in plan.items()}
        families = {name: examples for name, examples in families.items() if len(examples)}
        if not families:
            raise InputError("No attack succeeded on the fit part, so nothing can be chosen. Give only `transform`.")
        return families

    @cached_property
    def given(self) -> dict[str, Examples]:
        """The sets' examples by family, so that four strengths of one attack weigh as one of another."""
        sizes = Counter(family_of(stored.name) for stored in self.sets)
        most = {stored.name: -(-self._most // (2 * sizes[family_of(stored.name)])) for stored in self.sets}
        return self._families([(stored.name, self._successes(stored, most[stored.name])) for stored in self.sets])

    def relevant(self, names: Iterable[str]) -> list[str]:
        """The attacks that say something about the threat. The nearest examples in L2 do so only about a ball."""
        return [name for name in names if METHODS[family_of(name)].bounded or isinstance(self.budget, Ball)]

    def attack(self, name: str, budget: Threat, rows: Tensor, **settings: Any) -> Examples:
        """The successes of an attack on some of the clean images."""
        return self._run(plan_attacks([name], [budget], settings)[0], rows)

    def by_family(self, attacks: Sequence[Attack], count: int) -> dict[str, Examples]:
        """The successes of each attack on the first `count` images."""
        rows = torch.arange(len(self.images))[:count]
        return self._families([(attack.name, self._run(attack, rows)) for attack in attacks])

    def _families(self, named: Sequence[tuple[str, Examples]]) -> dict[str, Examples]:
        """Join the examples by family, shuffled so that the first few are of all its strengths."""
        families = {}
        for family in dict.fromkeys(family_of(name) for name, examples in named if len(examples)):
            joined = Examples.join([examples for name, examples in named if family_of(name) == family])
            families[family] = joined[torch.randperm(len(joined), generator=generator(self.seed, family))]
        return families

    def _run(self, attack: Attack, rows: Tensor) -> Examples:
        found, self.attacks_used[f"{attack.name}, {attack.budget}"] = [self._nothing], None
        if len(rows):
            images = Images.of(self.images[rows], self.labels[rows])
            for block in generate(self.runtime, images, attack, seed=self.seed, progress=self.progress, remedy=_REMEDY):
                pixels, sources = block["images"].to(self.runtime.device), rows[block["source_index"]]
                found.append(Examples(pixels, sources)[block["success"]])
        return Examples.join(found)

    def layers(self, named: Sequence[str] = ()) -> list[str]:
        """The layers that were named, or else the outputs of the model's stages, in running order."""
        if not (layers := find_layers(self.runtime, self.images[:2], named)):
            raise InputError("Found no hidden layer in this model. Name some with `layers`, or use another `method`.")
        return layers

    def measure(self, function: Callable[[View], Tensor], images: Tensor, layers: Sequence[str] = ()) -> Tensor:
        return measure(self.runtime, function, images, layers)

    def features(self, images: Tensor, layers: Sequence[str], *, cells: bool = False) -> list[Tensor]:
        """For each layer, (images, channels); or with `cells`, (images, channels × cells)."""
        widths: list[int] = []

        def joined(view: View) -> Tensor:
            outputs = [output.flatten(1) for output in (view.cells if cells else view.features)]
            widths[:] = [output.shape[1] for output in outputs]
            return torch.cat(outputs, 1)

        return list(self.measure(joined, images, layers).split(widths, 1))

    @property
    def _most(self) -> int:
        return min(max(_VALUES // self.runtime.cost.pixels, _FEWEST), _MOST)

    @property
    def _nothing(self) -> Examples:
        return Examples(self.images[:0], torch.zeros(0, dtype=torch.long))

    @cached_property
    def _source(self) -> Images:
        """A sample of the fit part, which prefers the images that the sets have examples of."""
        part = self._part()
        if len(part) < ENOUGH // 2:
            raise InputError(
                f"The fit part has {len(part)} images, and needs {ENOUGH // 2} to learn from. "
                f"Give about {split_size_for(ENOUGH // 2, 'fit')} test images."
            )
        part = part[torch.randperm(len(part), generator=generator(self.seed, "fit"))]
        covered = sum((torch.isin(part.index, s.images.index).long() for s in self.sets), torch.zeros(len(part)))
        part = part[covered.argsort(descending=True, stable=True)[: self._most]]
        return part if part.are_labelled else replace(part, labels=Block.of(self.runtime, part).labels.cpu())

    def _successes(self, stored: AdversarialSet, most: int) -> Examples:
        rows = torch.isin(self._source.index, stored.images.index).nonzero().squeeze(1)[:most]
        if not len(rows):
            return self._nothing
        self.attacks_used[f"{stored.name}, {stored.budget}"] = None
        pixels = replace(stored.images, index=self._source.index[rows]).read(self.runtime.device)
        return Examples(pixels, rows)[Block.of(self.runtime, self._source[rows]).judge(pixels)["success"].cpu()]


def family_of(name: str) -> str:
    """Name an attack's family, such as `pgd` for pgd-20 at any budget."""
    return re.sub(r"(-\d+)?(/.*)?$", "", name, count=1)
