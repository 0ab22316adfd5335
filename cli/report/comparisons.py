"""Which figures stand side by side, and which are put together as seeds."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from traso.cli.output.naming import told_apart
from traso.cli.report import tables
from traso.cli.report.collection import Collection
from traso.cli.report.corruptions import under_corruptions
from traso.cli.report.measurements import AttackKey, Measurement, Scope, attack_of, measurements
from traso.cli.report.tables import Cell, Comparison, Row
from traso.detect.evaluation.performance import AttackPerformance, Performance, in_report, performance
from traso.rates import Rate
from traso.store.hdf5 import Artifact
from traso.store.kinds.budgets import decode_budget
from traso.store.kinds.detector import read_seen_keys, read_thresholds
from traso.threats import in_order
from traso.training.validation import are_unequal

_HIDDEN = "The model hides its gradients from the attack that knows the detector."


@dataclass
class _Entry:
    """One model's figures, before seeds are put together."""

    model: str
    figures: dict[str, Rate | float]
    detector: Artifact | None = None
    is_weak: bool = False
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Guarded:
    """A detector, and what its evaluations in one scope found."""

    detector: Artifact
    measured: Sequence[Measurement]
    fpr_bound: float
    performance: Performance
    attacks: Sequence[tuple[str, AttackPerformance]]  # with their headings

    def entry(self, figures: Mapping[str, Rate | float]) -> _Entry:
        return _Entry(self.measured[0].model, dict(figures), self.detector)


def compare(found: Collection) -> list[Comparison]:
    measured = measurements(found)
    by_scope = _grouped(measured, lambda each: each.scope)
    made = [(tables.ACCURACY, scope, _accuracies(own, measured)) for scope, own in by_scope.items()]
    guarded = {scope: list(_guarded(own, found)) for scope, own in by_scope.items()}
    # False alarms do not depend on the budget.
    every = sorted(chain(*guarded.values()), key=lambda each: found.artifacts.index(each.detector))
    by_images = _grouped(every, lambda each: replace(each.measured[0].scope, budget=None))
    for kind, groups, entry_of in (
        (tables.DETECTION, guarded, _detection),
        (tables.VARIED_ALARMS, by_images, _varied_alarms),
        (tables.VARIED_DETECTION, guarded, _varied_detection),
    ):
        made += [(kind, scope, _of_detectors(own, found, entry_of)) for scope, own in groups.items()]
    for scope, alike in _grouped(under_corruptions(found), lambda each: each.scope).items():
        made.append((tables.CORRUPTIONS, scope, [_Entry(each.model, each.figures) for each in alike]))
    made += [(tables.SUCCESS, scope, entries) for scope, entries in _unevaluated_sets(found).items()]
    samples = {scope.images: (f"{scope.count:,} images", {"sample": scope.images[:6]}) for _, scope, _ in made}
    named, order = told_apart(samples), list(samples)

    def place(table: Comparison) -> tuple[object, ...]:
        budget = table.scope.budget
        size = in_order(budget) if budget else (0, -1.0)
        return list(tables.CAPTIONS).index(table.kind), order.index(table.scope.images), size

    built = [_table(kind, scope, named[scope.images], own, found) for kind, scope, own in made if own]
    return [replace(table, hints=list(_scattered_seeds(table, built, found))) for table in sorted(built, key=place)]


def _scattered_seeds(table: Comparison, every: Sequence[Comparison], found: Collection) -> Iterator[str]:
    """Give a hint for each recipe in this table whose seeds are together in no table of this budget."""
    if table.kind != tables.ACCURACY:
        return
    alike = [other for other in every if (other.kind, other.scope.budget) == (table.kind, table.scope.budget)]
    models = [{model for row in other.rows for model in row.models} for other in alike]
    for family in sorted({found.family(model) for row in table.rows for model in row.models}):
        samples = [seeds for own in models if (seeds := {model for model in own if found.family(model) == family})]
        if (seeds := set[str]().union(*samples)) not in samples:
            yield (
                f"The {len(seeds)} seeds of {family} were evaluated on different images, so they have no common mean. "
                "Evaluate them on one sample: the same --data, --limit and --seed, whatever seed trained them."
            )


def _table(kind: str, scope: Scope, sample: str, entries: Sequence[_Entry], found: Collection) -> Comparison:
    def alike_by(entry: _Entry) -> Hashable:
        """Make the key by which seeds are put together: only where they met the same attacks."""
        detector = entry.detector and found.detector_family(entry.detector)
        return found.family(entry.model), detector, *sorted(entry.figures)

    rows = []
    for alike in _grouped(entries, alike_by).values():
        figures = {name: [entry.figures[name] for entry in alike] for name in alike[0].figures}
        # A seed on which no attack succeeded has no share of successes that were caught.
        counted = {name: [value for value in own if getattr(value, "total", 1)] for name, own in figures.items()}
        doubts = list(dict.fromkeys(doubt for entry in alike for doubt in entry.doubts))
        marks = (tables.WEAK if any(entry.is_weak for entry in alike) else "") + (tables.UNRELIABLE if doubts else "")
        name = (found.family if alike[1:] else found.member)(alike[0].model)
        detector = found.detectors_name([entry.detector for entry in alike if entry.detector])
        cells = {name: Cell(own) for name, own in counted.items() if own}
        rows.append(Row(name, detector, frozenset(entry.model for entry in alike), cells, marks, doubts))
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    columns.sort(key=lambda name: tables.LAST_COLUMNS.index(name) if name in tables.LAST_COLUMNS else -1)
    return Comparison(kind, scope, sample, columns, rows)


def _accuracies(measured: Sequence[Measurement], everything: Sequence[Measurement]) -> list[_Entry]:
    """Collect each model's accuracies. One that was evaluated more than once has the lowest of each."""
    headings, entries = _headings(attack for each in measured for attack in each.attacks.values()), []
    for model, own in _grouped(measured, lambda each: each.model).items():
        result, scope = own[-1].whole, own[-1].scope
        rates = [(headings[attack], each.whole.accuracy(column)) for each in own for attack, column in each.columns]
        figures: dict[str, Rate | float] = {tables.CLEAN: result.clean_accuracy, **_lowest(rates)}
        balanced = {tables.BALANCED_CLEAN: result.balanced(result.correct)}
        if budget := scope.budget:
            # An example within this budget counts, whichever evaluation of these images found it.
            others = [each for each in everything if (each.model, each.scope.images) == (model, scope.images)]
            usable = [each.whole for each in others if each in own or each.whole.budget.quantize >= budget.quantize]
            robust = result.with_columns([c for each in usable for c in each.columns.values()]).robust(budget)
            figures[tables.WORST], balanced[tables.BALANCED_WORST] = Rate.of(robust), result.balanced(robust)
        entries.append(_judged(_Entry(model, figures | (balanced if are_unequal(result.labels) else {})), own))
    return entries


def _guarded(measured: Sequence[Measurement], found: Collection) -> Iterator[_Guarded]:
    """Work out each detector's performance. All its evaluations count as one."""
    headings = _headings(attack for each in measured for attack in each.attacks.values())
    for detector in found.of_kind("detector"):
        own = [each for each in measured if each.artifact.inputs.get("detector") == [detector.digest]]
        own = [each for each in own if each.whole.scores is not None]
        seen = read_seen_keys(detector)
        if not own or not (report := in_report(own[0].whole.keys, seen)).any():
            continue
        columns = [(headings[attack], column) for each in own for attack, column in each.columns]
        fullest = max((each.whole for each in own), key=lambda whole: len(whole.varied))
        together = fullest.with_columns([column for _, column in columns])
        done = performance(together, thresholds := read_thresholds(detector), report)
        attacks = [(columns[int(number)][0], attack) for number, attack in done.attacks.items()]
        yield _Guarded(detector, own, thresholds.fpr_bound, done, attacks)


def _of_detectors(
    detectors: Sequence[_Guarded], found: Collection, entry_of: Callable[[_Guarded], _Entry]
) -> list[_Entry]:
    def fullness(entry: _Entry) -> tuple[bool, bool]:
        return not entry.is_weak, tables.ADAPTIVE in entry.figures

    entries: dict[tuple[str, str], _Entry] = {}
    for guarded in detectors:
        if (entry := entry_of(guarded)).figures:
            # The same detector calibrated again is no further seed of the model.
            key = entry.model, found.detector_family(guarded.detector)
            entries[key] = max(entry, entries.get(key, entry), key=fullness)
    return list(entries.values())


def _detection(guarded: _Guarded) -> _Entry:
    done, own = guarded.performance, guarded.measured
    figures: dict[str, Rate | float] = {tables.FALSE_ALARMS: done.fpr, tables.PROMISED: guarded.fpr_bound}
    figures[tables.ACCEPTED] = done.accepted
    figures |= _lowest((f"{name} caught", attack.tpr) for name, attack in guarded.attacks)
    figures |= {tables.FOOLED: done.fooled, tables.UNDETECTED: done.undetected} if guarded.attacks else {}
    if samples := [rates for each in own if (rates := each.adaptive)]:
        figures[tables.ADAPTIVE], fooled = max(samples, key=lambda rates: (rates[0].total, rates[0].count))
        figures |= {tables.OF_SAMPLE: fooled} if guarded.attacks else {}
    entry = _judged(guarded.entry(figures), own)
    if any(each.hid_from_adaptive for each in own):
        entry.doubts.append(_HIDDEN)
    return entry


def _varied_alarms(guarded: _Guarded) -> _Entry:
    done = guarded.performance
    return guarded.entry({tables.UNCHANGED: done.fpr, **done.varied_fpr} if done.varied_fpr else {})


def _varied_detection(guarded: _Guarded) -> _Entry:
    rates = [(f"{name}, {kind}", own.tpr) for name, attack in guarded.attacks for kind, own in attack.varied.items()]
    figures = _lowest(rates) if any(rate.total for _, rate in rates) else {}
    return _judged(guarded.entry(figures), guarded.measured)


def _judged(entry: _Entry, measured: Sequence[Measurement]) -> _Entry:
    """Mark an entry as weak or in doubt. A thorough attack that went well settles the doubts of a simple one."""
    thorough = [each for each in measured if each.is_thorough]
    doubts = min((each.doubts for each in thorough or measured), key=len)
    return replace(entry, is_weak=bool(measured[0].budget) and not thorough, doubts=doubts)


def _lowest(rates: Iterable[tuple[str, Rate]]) -> dict[str, Rate]:
    lowest: dict[str, Rate] = {}
    for name, rate in rates:
        lowest[name] = min(lowest.get(name, rate), rate, key=lambda rate: (not rate.total, rate.value or 0))
    return lowest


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


def _headings(attacks: Iterable[AttackKey]) -> Mapping[AttackKey, str]:
    """Name the columns. Attacks of one name and other settings get one each."""
    return told_apart({(name, facts): (name, json.loads(facts)) for name, facts in attacks})


def _grouped[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
