"""What the evaluations measured, for one model at one budget on one set of images at a time."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from traso.attacks.findings import FINDINGS
from traso.attacks.methods import METHODS
from traso.cli.report.collection import Collection
from traso.detect.calibration.fitting import family_of
from traso.evaluation.result import Column, Evaluation
from traso.rates import Rate
from traso.store.hdf5 import Artifact
from traso.store.hdf5.digest import to_json
from traso.store.kinds.evaluation import read_evaluation
from traso.threats import Threat, Union

AttackKey = tuple[str, str]  # its name, and its settings as JSON
_TRANSFER = " from "


@dataclass(frozen=True)
class Scope:
    """Figures stand side by side only where this is the same."""

    images: str  # a hash of which they are, and of their labels
    count: int
    budget: Threat | None

    @classmethod
    def of(cls, keys: Tensor, labels: Tensor, budget: Threat | None) -> Scope:
        rows = torch.stack([keys, labels])[:, _order_of(keys, labels)]
        return cls(hashlib.sha256(rows.numpy().tobytes()).hexdigest(), len(keys), budget)


@dataclass(frozen=True, eq=False)
class Measurement:
    artifact: Artifact
    whole: Evaluation  # its images in an order that is the same for all of one scope
    budget: Threat | None
    attacks: Mapping[str, AttackKey]  # the columns at this budget, and the unbounded ones

    @property
    def model(self) -> str:
        return self.artifact.inputs["model"][0]

    @cached_property
    def scope(self) -> Scope:
        return Scope.of(self.whole.keys, self.whole.labels, self.budget)

    @property
    def columns(self) -> list[tuple[AttackKey, Column]]:
        return [(attack, self.whole.columns[label]) for label, attack in self.attacks.items()]

    @property
    def is_thorough(self) -> bool:
        return any(getattr(METHODS.get(family_of(name)), "thorough", False) for name, _ in self.attacks.values())

    @property
    def doubts(self) -> list[str]:
        """The reasons to doubt the model's own figures."""
        # The report works these two out anew, from all the evaluations of a model.
        findings = [own for key, own in self.whole.findings.items() if key not in ("not_attacked", "without_ensemble")]
        found = [own.text for own in findings if own.unreliable]
        attacked = any(column.budget.bounded and _TRANSFER not in name for (name, _), column in self.columns)
        return [*found, FINDINGS["not_attacked"].text] if self.budget and not attacked else found

    @property
    def hid_from_adaptive(self) -> bool:
        results = self.artifact.results
        # An artifact without that key shows it only by a doubt that its findings do not explain.
        inferred = results["reliable"] or self.whole.doubts
        return "n_adaptive" in results and not results.get("reliable/adaptive", inferred)

    @property
    def adaptive(self) -> tuple[Rate, Rate] | None:
        """The adaptive attack's rate on its sample, and that of the other attacks with no detector."""
        sample = self.artifact.group("adaptive/")
        if not sample or self.budget not in (None, self.whole.budget):
            return None
        fooled = ~self.whole.robust(self.whole.budget)[torch.isin(self.whole.source_index, sample["source_index"])]
        return Rate.of(sample["undetected"]), Rate.of(fooled)


def measurements(found: Collection) -> list[Measurement]:
    return [each for artifact in found.of_kind("evaluation") for each in _of_evaluation(artifact, found)]


def attack_of(described: Mapping[str, Any]) -> AttackKey:
    settings = described.get("settings")
    facts = {**(settings if isinstance(settings, dict) else {}), "target": described.get("target")}
    return described["name"], to_json(facts | {"file": str(described.get("source") or "")[:6]})


def _of_evaluation(artifact: Artifact, found: Collection) -> Iterator[Measurement]:
    whole = _in_order(read_evaluation(artifact))
    attacks, tried = _attacks(artifact, whole, found), [c.budget for c in whole.columns.values() if c.budget.bounded]
    # A budget at which nothing ran has no figure.
    for budget in dict.fromkeys(tried or whole.budgets) if whole.columns else [None]:
        own = [label for label, column in whole.columns.items() if column.budget == budget or not column.budget.bounded]
        yield Measurement(artifact, whole, budget, {label: attacks[label] for label in own})
    if whole.columns and isinstance(union := whole.budget, Union):
        # Its attacks have one name under each threat.
        own = [label for label, column in whole.columns.items() if column.budget in union.members]
        named = {label: (f"{attacks[label][0]}/{whole.columns[label].budget}", attacks[label][1]) for label in own}
        yield Measurement(artifact, whole, union, named)


def _attacks(artifact: Artifact, result: Evaluation, found: Collection) -> dict[str, AttackKey]:
    """Name the attack behind each column. Those that it ran come first, and then its sets."""
    sets = {stored.digest: stored for stored in found.of_kind("adversarial")}
    described = [attack_of(attack) for attack in artifact.settings["attacks"]]
    attacks = dict(zip(result.columns, described, strict=False))
    given = zip(list(result.columns)[len(described) :], artifact.inputs.get("adversarial", []), strict=False)
    for label, digest in given:
        stored, name = sets.get(digest), label.partition("/")[0].removeprefix("transfer-")
        name, facts = attack_of(stored.settings["attack"]) if stored else (name, "{}")
        source = found.member(stored.inputs["model"][0]) if stored else "another model"
        attacks[label] = (name + _TRANSFER + source if label.startswith("transfer-") else name, facts)
    return {label: attacks.get(label, (label, "{}")) for label in result.columns}


def _in_order(result: Evaluation) -> Evaluation:
    order = _order_of(result.keys, result.labels)

    def arranged(part: Any) -> Any:
        part = replace(part, varied={kind: own[order] for kind, own in part.varied.items()})
        return replace(part, **{name: own[order] for name, own in vars(part).items() if torch.is_tensor(own)})

    columns = {
        label: replace(arranged(column), distances={norm: own[order] for norm, own in column.distances.items()})
        for label, column in result.columns.items()
    }
    return replace(arranged(result), columns=columns)


def _order_of(keys: Tensor, labels: Tensor) -> Tensor:
    by_label = labels.argsort(stable=True)
    return by_label[keys[by_label].argsort(stable=True)]
