"""The paper's sweeps: every transformation against every attack, with ROC curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from traso.attacks.suites import paper_detection
from traso.data.images import Images
from traso.detect.calibration.fitting import Fitting
from traso.detect.calibration.parts import of_test_split
from traso.detect.calibration.thresholds import Thresholds, ordered
from traso.detect.detectors.view import View, measure
from traso.detect.evaluation.curves import AUROC, roc_curve
from traso.detect.evaluation.performance import in_report
from traso.detect.transforms.table import KINDS, Transform
from traso.errors import InputError, look_up
from traso.evaluation.run import AdversarialSet
from traso.sizes import parse_number
from traso.steps.context import Context, Data, held_out_images, paired_runtime
from traso.threats import STANDARD

RULES = ("dual", "single", "two-sided")
_LOWER_TAIL = 0.025
_MOST_STRENGTHS, _CLEAN = 100, 500
_PAPER_STRENGTHS = ("translate:1..7", "bit-depth:1..7", "scale:1.1..2.3..0.2")


@dataclass(frozen=True)
class Distances:
    """The distances of clean and adversarial images under one transformation."""

    reference: Tensor  # of clean images of the fit part, which fix the lower threshold
    clean: Tensor  # the rest are of the report part
    families: dict[str, Tensor]

    def suspicion(self, distances: Tensor, rule: str) -> Tensor:
        """Rank distances by a rule. `dual` is the paper's: the lower threshold is fixed, and the upper one swept."""
        thresholds = Thresholds.of(self.reference, max(1, round(_LOWER_TAIL * len(self.reference))), 1)
        if rule == "two-sided":
            return thresholds.suspicion(distances).double()
        distances = ordered(distances).clamp_max(1e300)
        return distances.masked_fill(distances < thresholds.lower, 2e300) if rule == "dual" else distances

    def auc(self, family: str, rule: str = "dual") -> AUROC:
        return AUROC.of(self.suspicion(self.clean, rule), self.suspicion(self.families[family], rule))

    def mean_auc(self, rule: str = "dual") -> float:
        return sum(self.auc(family, rule).value for family in self.families) / len(self.families)

    def curve(self, family: str, rule: str = "dual") -> Tensor:
        return roc_curve(self.suspicion(self.clean, rule), self.suspicion(self.families[family], rule))


def parse_sweep(specs: Sequence[str]) -> list[Transform]:
    """Parse transformations whose strength may be a range, FIRST..LAST[..STEP]. By default, all the paper's."""
    variants = [f"{name}:{variant}".rstrip(":") for name, kind in KINDS.items() for variant in kind.variants]
    transforms = []
    if any(callable(spec) and not isinstance(spec, Transform) for spec in specs):
        raise InputError("A sweep takes transformations by name, such as translate:1..7.")
    for spec in map(str, specs or (*variants, *_PAPER_STRENGTHS)):
        name, _, strengths = spec.rpartition(":")
        if ".." not in strengths:
            transforms.append(Transform.parse(spec))
            continue
        first, last, step, *extra = (*map(parse_number, strengths.split("..")), 1.0)
        if len(extra) > 1 or step <= 0 or not 0 <= (last - first) / step < _MOST_STRENGTHS:
            raise InputError(f"Expected a rising range of up to {_MOST_STRENGTHS} strengths, such as translate:1..7.")
        count = int((last - first) / step + 1e-9) + 1
        neutral = look_up(name.partition(":")[0].lower(), KINDS, "transformation").neutral
        values = [value for number in range(count) if (value := round(first + number * step, 9)) != neutral]
        transforms += [Transform.parse(f"{name}:{value}") for value in values or [first]]
    return list(dict.fromkeys(transforms))


def sweep(
    model: nn.Module,
    data: Data,
    transforms: Sequence[Transform],
    sets: Sequence[AdversarialSet],
    examples: int,
    context: Context,
) -> dict[Transform, Distances]:
    """Score each transformation against the sets, or else against the paper's attacks on so many `examples` each."""
    seed, progress = context.seed, context.progress
    cut = of_test_split(every := held_out_images(model, data), context)
    clean = every.sample(context.limit, seed)
    context.name_run(f"{len(transforms)} transformations")
    runtime = paired_runtime(model, data, clean, context)
    fit = Fitting(runtime, lambda: cast(Images, cut.fit), seed=seed)
    report = Fitting(runtime, lambda: clean[in_report(clean.keys, cut.kept_out)], sets, seed=seed, progress=progress)
    families = report.given if sets else report.by_family(paper_detection([STANDARD]), examples)
    if not families:
        raise InputError("No attack succeeded on the report part, so there is nothing to detect.")
    groups = [fit.images[:_CLEAN], report.images[:_CLEAN], *(family.images[:_CLEAN] for family in families.values())]
    images = torch.cat(groups)
    logits, found = runtime.logits(images), {}
    for transform in transforms:
        distances = measure(runtime, partial(View.distance, transform=transform), images, (), logits)
        first, second, *rest = distances.split([len(group) for group in groups])
        found[transform] = Distances(first, second, dict(zip(families, rest, strict=True)))
        progress("sweeping", len(found), len(transforms))
    return found
