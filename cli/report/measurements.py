"""What the artifacts measured, one model at one budget on one set of images at a time."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from traso.attacks.methods import METHODS
from traso.budget import Budget
from traso.cli.report.collection import Collection
from traso.detect.fitting import family_of
from traso.detect.performance import Performance, in_report, performance
from traso.evaluation.result import Evaluation
from traso.rates import Rate
from traso.store.artifact import Artifact
from traso.store.detector import read_thresholds
from traso.store.digest import to_json
from traso.store.evaluation import read_evaluation


@dataclass(frozen=True)
class Scope:
    """Figures stand side by side only where this is the same."""

    images: str  # a hash of which they are, and of their labels
    count: int
    budget: Budget | None

    @classmethod
    def of(cls, keys: Tensor, labels: Tensor, budget: Budget | None) -> "Scope":
        rows = torch.stack([keys, labels])[:, _in_order(keys, labels)]
        return cls(hashlib.sha256(rows.numpy().tobytes()).hexdigest(), len(keys), budget)


@dataclass(frozen=True)
class Guarded:
    detector: str  # its digest
    fpr_bound: float
    figures: Performance
    adaptive: tuple[Rate, Rate] | None  # on its sample: fooled with no detector, and by the attack that knows it


@dataclass(frozen=True)
class Measurement:
    artifact: Artifact
    result: Evaluation  # with the attacks at this budget, and the unbounded ones
    robust: Tensor  # in an order that is the same for all of one scope
    budget: Budget | None
    attacks: Mapping[str, tuple[str, str]]  # for each column, the attack's name and its settings as JSON
    guarded: Guarded | None

    @property
    def model(self) -> str:
        return self.artifact.inputs["model"][0]

    @cached_property
    def scope(self) -> Scope:
        return Scope.of(self.result.keys, self.result.labels, self.budget)

    @property
    def is_thorough(self) -> bool:
        return any(getattr(METHODS.get(family_of(name)), "thorough", False) for name, _ in self.attacks.values())

    @property
    def doubts(self) -> list[str]:
        found = [finding.text for finding in self.result.findings.values() if finding.unreliable]
        hidden = not found and not self.artifact.results["reliable"]
        return found + ["The model hides its gradients from the attack that knows the detector."] * hidden


def measurements(found: Collection) -> list[Measurement]:
    return [each for artifact in found.of_kind("evaluation") for each in _of_evaluation(artifact, found)]


def attack_of(described: Mapping[str, Any]) -> tuple[str, str]:
    settings = described.get("settings")
    facts = {**(settings if isinstance(settings, dict) else {}), "target": described.get("target")}
    return described["name"], to_json(facts | {"file": str(described.get("source") or "")[:6]})


def _of_evaluation(artifact: Artifact, found: Collection) -> Iterator[Measurement]:
    whole = read_evaluation(artifact)
    order, attacks = _in_order(whole.keys, whole.labels), _attacks(artifact, whole, found)
    if not whole.columns:
        yield Measurement(artifact, whole, whole.correct[order], None, {}, _guarded(artifact, whole, found))
        return
    budgets = [column.budget for column in whole.columns.values() if column.budget.bounded]
    for budget in dict.fromkeys([*whole.budgets, *budgets]):
        columns = {k: c for k, c in whole.columns.items() if c.budget == budget or not c.budget.bounded}
        result = replace(whole, columns=columns, budgets=[budget])
        guarded = _guarded(artifact, result, found)
        # The attack that knows the detector ran at the last budget alone.
        guarded = guarded if not guarded or budget == whole.budget else replace(guarded, adaptive=None)
        own = {label: attacks[label] for label in columns}
        yield Measurement(artifact, result, whole.robust(budget)[order], budget, own, guarded)


def _attacks(artifact: Artifact, result: Evaluation, found: Collection) -> dict[str, tuple[str, str]]:
    """The attacks that it ran come first, and then its sets."""
    sets = {stored.digest: stored for stored in found.of_kind("adversarial")}
    described = [attack_of(attack) for attack in artifact.settings["attacks"]]
    attacks = dict(zip(result.columns, described, strict=False))
    for label, digest in zip(
        list(result.columns)[len(described) :], artifact.inputs.get("adversarial", []), strict=False
    ):
        if stored := sets.get(digest):
            name, facts = attack_of(stored.settings["attack"])
            source = stored.inputs["model"][0]
            attacks[label] = (
                name if source == artifact.inputs["model"][0] else f"{name} from {found.member(source)}",
                facts,
            )
    return {label: attacks.get(label, (label.partition("/")[0], "{}")) for label in result.columns}


def _guarded(artifact: Artifact, result: Evaluation, found: Collection) -> Guarded | None:
    if not (detector := found.input_of(artifact, "detector")) or result.scores is None:
        return None
    thresholds, report = read_thresholds(detector), in_report(result.keys, detector.keys("calibration/keys"))
    adaptive = None
    if sample := artifact.group("adaptive/"):
        fooled = ~result.robust(result.budget)[torch.isin(result.source_index, sample["source_index"])]
        adaptive = Rate.of(fooled), Rate.of(sample["undetected"])
    if not report.any():
        return None
    return Guarded(detector.digest, thresholds.fpr_bound, performance(result, thresholds, report), adaptive)


def _in_order(keys: Tensor, labels: Tensor) -> Tensor:
    by_label = labels.argsort(stable=True)
    return by_label[keys[by_label].argsort(stable=True)]
