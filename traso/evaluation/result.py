"""An evaluation's verdicts, and its figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from traso.attacks.findings import Finding
from traso.evaluation.comparison import BaselineComparison
from traso.evaluation.corruptions import CorruptionResult
from traso.rates import Rate, balanced_rate, median_of, rates_by_class
from traso.threats import SLACK, Threat, Union


@dataclass(frozen=True)
class Varied:
    """The answers of the model and a detector after one harmless change, in the rows that were `tried`."""

    tried: Tensor
    predictions: Tensor
    scores: Tensor

    def __getitem__(self, rows: Tensor) -> Varied:
        return Varied(self.tried[rows], self.predictions[rows], self.scores[rows])

    @staticmethod
    def to_arrays(by_kind: Mapping[str, Varied]) -> dict[str, Tensor]:
        return {f"varied/{kind}/{name}": array for kind, own in by_kind.items() for name, array in vars(own).items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Tensor]) -> dict[str, Varied]:
        kinds = dict.fromkeys(path.split("/")[1] for path in arrays if path.startswith("varied/"))
        return {kind: cls(*(arrays[f"varied/{kind}/{own.name}"] for own in fields(cls))) for kind in kinds}


@dataclass(frozen=True)
class Column:
    """One attack's result on each image."""

    budget: Threat
    predictions: Tensor
    distances: dict[str, Tensor]  # by norm
    scores: Tensor | None = None  # a detector's
    varied: Mapping[str, Varied] = field(default_factory=dict)  # by the kind of change
    queries: Tensor | None = None  # that each image took, if the attack only asked


@dataclass(frozen=True)
class Evaluation:
    source_index: Tensor
    keys: Tensor
    labels: Tensor
    predictions: Tensor  # on the clean images
    scores: Tensor | None
    columns: dict[str, Column]
    budgets: list[Threat]  # by kind, and then the smallest first
    findings: dict[str, Finding]
    attacks: Sequence[dict[str, Any]] = ()  # the name and settings of each that ran
    varied: Mapping[str, Varied] = field(default_factory=dict)  # of the clean images
    comparison: BaselineComparison | None = None
    corruptions: CorruptionResult | None = None

    def __repr__(self) -> str:
        plain = f"clean {self.clean_accuracy}" + (
            f", corrupted {self.corruptions.accuracy}" if self.corruptions else ""
        )
        if not self.columns:
            return f"Evaluation({plain})"
        doubt = "" if self.reliable else ", UNRELIABLE"
        return f"Evaluation({plain}, robust at {self.budget} {self.robust_accuracy}{doubt})"

    @property
    def budget(self) -> Threat:
        """That of the headline: the largest, or the union of the largest of each kind."""
        return Union.of_largest(self.budgets)

    @property
    def correct(self) -> Tensor:
        return self.predictions == self.labels

    @property
    def clean_accuracy(self) -> Rate:
        return Rate.of(self.correct)

    @property
    def robust_accuracy(self) -> Rate | None:
        """The accuracy under the worst attack on each image. None if nothing was attacked."""
        return Rate.of(self.robust(self.budget)) if self.columns else None

    @property
    def reliable(self) -> bool:
        """Whether there is a robust accuracy, and it can be quoted."""
        return bool(self.columns) and not self.doubts

    @property
    def doubts(self) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.unreliable]

    def broken_by(self, column: Column) -> Tensor:
        return self.correct & (column.predictions != self.labels)

    def accuracy(self, column: Column) -> Rate:
        return Rate.of(self.correct & ~self.broken_by(column))

    def median_distance(self, column: Column) -> float | None:
        return median_of(column.distances[column.budget.norm][self.broken_by(column)])

    def median_queries(self, *columns: Column) -> float | None:
        """Of the images that these attacks broke, each by the one that took the fewest."""
        counts = [own.queries.where(self.broken_by(own), torch.inf) for own in columns if own.queries is not None]
        fewest = torch.stack(counts).amin(0) if counts else torch.empty(0)
        return median_of(fewest[fewest.isfinite()])

    def broken_within(self, column: Column, budget: Threat) -> Tensor:
        """The column's examples that this threat allows. Another evaluation's column may not know the threat."""
        if column.budget.attacker != budget.attacker:
            return torch.zeros_like(self.correct)
        unknown = torch.full(self.labels.shape, torch.inf)
        allowed = [column.distances.get(own.norm, unknown) <= own.eps + SLACK for own in budget.members]
        return self.broken_by(column) & torch.stack(allowed).any(0)

    @property
    def curves(self) -> dict[str, Tensor]:
        """By norm, the size of each image's nearest example from any attack: 0 if it is wrong, infinite if none.

        Only the norms in which the nearest were sought have one. Accuracy at any ε is the share that is above it.
        """
        sought = [column.budget.norm for label, column in self.columns.items() if label.startswith("nearest")]

        def sizes(column: Column, norm: str) -> Tensor:
            return column.distances[norm].where(self.broken_by(column), torch.inf)

        nearest = {norm: torch.stack([sizes(own, norm) for own in self.columns.values()]).amin(0) for norm in sought}
        return {norm: own.where(self.correct, 0) for norm, own in nearest.items()}

    def _median_size(self, curve: Tensor) -> float | None:
        """The median over the images that are right. None if half of them have no example."""
        median = median_of(curve[self.correct])
        return None if median == torch.inf else median

    def robust(self, budget: Threat) -> Tensor:
        """Mark the images that are right, and that no example within the budget makes wrong, whatever its attack."""
        broken = torch.zeros_like(self.correct)
        for column in self.columns.values():
            broken |= self.broken_within(column, budget)
        return self.correct & ~broken

    def with_columns(self, columns: Sequence[Column]) -> Evaluation:
        """Put in place of its columns those of any evaluations of this model on these images, labelled by number."""
        return replace(self, columns={str(number): column for number, column in enumerate(columns)})

    def balanced(self, hits: Tensor) -> float:
        return balanced_rate(hits, self.labels)

    def worst_class(self, hits: Tensor) -> tuple[int, Rate]:
        return min(rates_by_class(hits, self.labels).items(), key=lambda entry: entry[1].count / entry[1].total)

    def metrics(self) -> dict[str, float | None]:
        found: dict[str, float | None] = {"n": len(self.labels), **self._figures("clean_accuracy", self.correct)}
        found |= {f"accuracy/{label}": self.accuracy(column).value for label, column in self.columns.items()}
        if self.columns:
            found |= self._figures("robust_accuracy", self.robust(self.budget))
            found |= {} if isinstance(self.budget, Union) else {"eps": self.budget.eps}
        for norm, curve in (curves := self.curves).items():
            found["median_distance" + (f"/{norm}" if len(curves) > 1 else "")] = self._median_size(curve)
        if self.columns and len(self.budgets) > 1:
            found |= {f"robust_accuracy/{budget.key}": Rate.of(self.robust(budget)).value for budget in self.budgets}
        found |= self.corruptions.metrics() if self.corruptions else {}
        found |= self._of_queries()
        return found | {"reliable": self.reliable} | (self.comparison.metrics() if self.comparison else {})

    def _of_queries(self) -> dict[str, float | None]:
        counted = {label: column for label, column in self.columns.items() if column.queries is not None}
        found = {f"median_queries/{label}": self.median_queries(column) for label, column in counted.items()}
        if self.columns and (attacker := self.budget.attacker).only_asks:
            at_budget = [own for own in counted.values() if any(map(own.budget.covers, self.budget.members))]
            found |= attacker.metrics() | {"median_queries": self.median_queries(*at_budget)}
            found[f"robust_accuracy/{attacker.access}"] = Rate.of(self.robust(self.budget)).value
        return found

    def _figures(self, name: str, hits: Tensor) -> dict[str, float | None]:
        rate = Rate.of(hits)
        return {
            name: rate.value,
            f"{name}_low": rate.interval[0],
            f"{name}_high": rate.interval[1],
            f"balanced_{name}": self.balanced(hits),
            f"worst_class_{name}": self.worst_class(hits)[1].value,
        }
