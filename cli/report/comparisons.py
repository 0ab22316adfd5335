"""Tables of models side by side. Each is for one budget and one set of images."""

import json
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from traso.cli.naming import told_apart
from traso.cli.report.collection import Collection
from traso.cli.report.measurements import Measurement, Scope, attack_of, measurements
from traso.rates import Rate
from traso.store.budgets import decode_budget

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
ACCURACY, DETECTION, SUCCESS = "Accuracy", "Detection", "Attack success"
CLEAN, WORST = "Clean", "Worst case"
FALSE_ALARMS, PROMISED = "False alarms", "Guaranteed at most"
FOOLED, SLIPPED, KNOWING = "Fooled, no detector", "Fooled and unflagged", "If the attacker knows it"
OF_SAMPLE = "Its sample, no detector"
WEAK, UNRELIABLE = "†", "‡"
_MARKS = {
    WEAK: "Neither the ensemble nor AutoAttack was run, so the worst case may flatter the model.",
    UNRELIABLE: "Unreliable: the attacks may have missed examples.",
}
_CAPTIONS = {
    ACCURACY: "Per cent of all the images that are right. The worst case is taken for each image over the attacks "
    "within the budget; an unbounded attack counts there only where it stayed within it.",
    DETECTION: "Per cent, on the half of the images that is kept for reporting. Caught is out of the successful "
    "examples. Fooled is out of the images that were right, by the worst of these attacks, unbounded ones too. "
    "The attack that knows the detector ran on a sample of those.",
    SUCCESS: "Per cent of the images that were right, for adversarial sets that no evaluation here includes.",
}


@dataclass(frozen=True)
class Cell:
    """A figure of each seed."""

    values: Sequence[Rate | float]

    @property
    def shares(self) -> list[float]:
        return [value if isinstance(value, float) else value.count / value.total for value in self.values]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.shares)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.shares) if len(self.values) > 1 else None

    @property
    def rate(self) -> Rate | None:
        """The counts, where there is one seed."""
        return self.values[0] if len(self.values) == 1 and isinstance(self.values[0], Rate) else None

    @property
    def estimate(self) -> tuple[float, float, float]:
        """With the 95% interval of one seed, or a standard deviation of several to each side."""
        spread = self.deviation or 0.0
        return (self.mean, *self.rate.interval) if self.rate else (self.mean, self.mean - spread, self.mean + spread)

    def __str__(self) -> str:
        return f"{100 * self.mean:.1f}" + ("" if self.deviation is None else f" ± {100 * self.deviation:.1f}")


@dataclass(frozen=True)
class Row:
    model: str
    detector: str
    seeds: int
    cells: dict[str, Cell]
    marks: str = ""
    doubts: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.model + (f"; detector {self.detector}" if self.detector else "")


@dataclass(frozen=True)
class Comparison:
    kind: str
    scope: Scope
    sample: str  # the images, in words
    columns: list[str]
    rows: list[Row]

    @property
    def title(self) -> str:
        budget = self.scope.budget
        at = "" if budget is None else f" at {budget}" if budget.bounded else " with no budget"
        return f"{self.kind}{at}, on {self.sample}"

    @property
    def caption(self) -> str:
        marks = [f"{mark} {text}" for mark, text in _MARKS.items() if any(mark in row.marks for row in self.rows)]
        seeds = ["± is the standard deviation over seeds."] * any(row.seeds > 1 for row in self.rows)
        return " ".join([_CAPTIONS[self.kind], *seeds, *marks])

    def grid(self) -> list[list[str]]:
        """The header, and then the rows."""
        grid = [["Model", "Detector", "Seeds", *self.columns]]
        for row in self.rows:
            cells = [str(row.cells.get(column, "–")) for column in self.columns]
            grid.append([f"{row.model} {row.marks}".strip(), row.detector, str(row.seeds), *cells])
        unused = {1} if self.kind != DETECTION else set()
        unused |= {2} if all(row.seeds == 1 for row in self.rows) else set()
        return [[cell for place, cell in enumerate(line) if place not in unused] for line in grid]


@dataclass
class _Entry:
    """One model's figures, before seeds are put together."""

    model: str
    figures: dict[str, Rate | float]
    detector: str = ""
    marks: str = ""
    doubts: list[str] = field(default_factory=list)


def compare(found: Collection) -> list[Comparison]:
    by_scope, sets = _grouped(measurements(found), lambda each: each.scope), _unevaluated_sets(found)
    tables = [(ACCURACY, scope, _accuracies(own)) for scope, own in by_scope.items()]
    tables += [(DETECTION, scope, _detections(own, found)) for scope, own in by_scope.items()]
    tables += [(SUCCESS, scope, entries) for scope, entries in sets.items()]
    samples = {scope.images: (f"{scope.count:,} images", {"sample": scope.images[:6]}) for _, scope, _ in tables}
    named, order = told_apart(samples), list(samples)
    comparisons = [_table(kind, scope, named[scope.images], own, found) for kind, scope, own in tables if own]

    def place(table: Comparison) -> tuple[object, ...]:
        budget = table.scope.budget
        size = (budget.norm != "linf", budget.eps) if budget else (False, -1.0)
        return list(_CAPTIONS).index(table.kind), order.index(table.scope.images), size

    return sorted(comparisons, key=place)


def _table(kind: str, scope: Scope, sample: str, entries: Sequence[_Entry], found: Collection) -> Comparison:
    for entry in entries:
        entry.figures = {name: value for name, value in entry.figures.items() if getattr(value, "total", 1)}
    rows = []
    # Seeds are put together only where they met the same attacks.
    groups = _grouped(entries, lambda entry: (found.family(entry.model), entry.detector, frozenset(entry.figures)))
    for (family, detector, _), alike in groups.items():
        cells = {name: Cell([entry.figures[name] for entry in alike]) for name in alike[0].figures}
        marks = "".join(mark for mark in _MARKS if any(mark in entry.marks for entry in alike))
        doubts = list(dict.fromkeys(doubt for entry in alike for doubt in entry.doubts))
        split = sum(key[:2] == (family, detector) for key in groups) > 1 and len(alike) == 1
        rows.append(Row(found.member(alike[0].model) if split else family, detector, len(alike), cells, marks, doubts))
    last = (WORST, FOOLED, SLIPPED, KNOWING, OF_SAMPLE)
    columns = list(dict.fromkeys(name for entry in entries for name in entry.figures))
    return Comparison(kind, scope, sample, sorted(columns, key=lambda n: last.index(n) if n in last else -1), rows)


def _accuracies(measured: Sequence[Measurement]) -> list[_Entry]:
    """A model that was evaluated more than once has the lowest of each figure."""
    headings, entries = _headings(attack for each in measured for attack in each.attacks.values()), []
    for model, own in _grouped(measured, lambda each: each.model).items():
        rates = {CLEAN: own[-1].result.clean_accuracy}
        for each in own:
            for label, column in each.result.columns.items():
                rate, heading = each.result.accuracy(column), headings[each.attacks[label]]
                rates[heading] = min(rate, rates.get(heading, rate), key=lambda rate: rate.count)
        if own[0].budget:
            rates[WORST] = Rate.of(torch.stack([each.robust for each in own]).all(0))
        thorough = [each for each in own if each.is_thorough]
        doubts = min((each.doubts for each in thorough or own), key=len)
        marks = WEAK * (bool(own[0].budget) and not thorough) + UNRELIABLE * bool(doubts)
        entries.append(_Entry(model, dict(rates), "", marks, doubts))
    return entries


def _detections(measured: Sequence[Measurement], found: Collection) -> list[_Entry]:
    headings, entries = _headings(attack for each in measured for attack in each.attacks.values()), {}
    # Of several evaluations of one detector, the one that did most stands.
    for each in sorted(measured, key=lambda each: (bool(each.guarded and each.guarded.adaptive), len(each.attacks))):
        if guarded := each.guarded:
            figures: dict[str, Rate | float] = {FALSE_ALARMS: guarded.figures.fpr, PROMISED: guarded.fpr_bound}
            figures |= {f"{headings[each.attacks[k]]} caught": own.tpr for k, own in guarded.figures.attacks.items()}
            figures |= {FOOLED: guarded.figures.fooled, SLIPPED: guarded.figures.undetected} if each.attacks else {}
            figures |= {KNOWING: guarded.adaptive[1]} if guarded.adaptive else {}
            figures |= {OF_SAMPLE: guarded.adaptive[0]} if guarded.adaptive and each.attacks else {}
            entries[guarded.detector] = _Entry(each.model, figures, "", UNRELIABLE * bool(each.doubts), each.doubts)
    for alike in _grouped(entries, lambda digest: entries[digest].model).values():
        facts = {d: {"at most": f"{entries[d].figures[PROMISED]:.1%}", "artifact": d[:6]} for d in alike}
        for digest, name in told_apart({d: (found.detector(d), facts[d]) for d in alike}).items():
            entries[digest].detector = name
    return list(entries.values())


def _unevaluated_sets(found: Collection) -> dict[Scope, list[_Entry]]:
    evaluated = {digest for each in found.of_kind("evaluation") for digest in each.inputs.get("adversarial", [])}
    sets = [stored for stored in found.of_kind("adversarial") if stored.digest not in evaluated]
    headings = _headings(attack_of(stored.settings["attack"]) for stored in sets)
    tables: dict[Scope, dict[str, _Entry]] = {}
    for stored in sets:
        scope = Scope.of(stored.tensor("source_key"), stored.tensor("labels"), decode_budget(stored.settings["budget"]))
        model, rate = stored.inputs["model"][0], Rate.of(stored.tensor("success")[stored.tensor("attempted")])
        entry = tables.setdefault(scope, {}).setdefault(model, _Entry(model, {}))
        entry.figures[headings[attack_of(stored.settings["attack"])]] = rate
    return {scope: list(entries.values()) for scope, entries in tables.items()}


def _headings(attacks: Iterable[tuple[str, str]]) -> Mapping[tuple[str, str], str]:
    """Attacks of one name and other settings get columns of their own."""
    return told_apart({(name, facts): (name, json.loads(facts)) for name, facts in attacks})


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
