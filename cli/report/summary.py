"""The report's opening: for each model, four questions and their answers in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

from traso.cli.report import tables as names
from traso.cli.report.tables import Cell, Comparison, Row
from traso.threats import THREATS, in_order

_MOST_CARDS = 4
_Placed = tuple[Comparison, Row]  # a row, and the table that it is in


@dataclass(frozen=True)
class Answer:
    question: str
    figure: str
    text: str
    warns: bool = False


@dataclass(frozen=True)
class Card:
    model: str
    scope: str
    answers: list[Answer]


def summarise(tables: Sequence[Comparison]) -> tuple[list[Card], int]:
    """Make cards for the most robust models, each where it was best measured, and count those left out."""

    def fullness(pair: _Placed) -> tuple[object, ...]:
        (table, row), budget = pair, pair[0].scope.budget
        guarded = any(own.scope == table.scope for own, _ in _guards(tables, row))
        size = (-in_order(budget)[0], budget.eps) if budget else (-len(THREATS), 0)
        with_gradients = bool(budget and not budget.attacker.only_asks)
        return bool(budget), with_gradients, names.WEAK not in row.marks, row.seeds, guarded, table.scope.count, size

    def place(pair: _Placed) -> tuple[int, float]:
        return tables.index(pair[0]), -pair[1].cells.get(names.WORST, pair[1].cells[names.CLEAN]).mean

    chosen: list[_Placed] = []
    for pair in sorted(_rows(tables, names.ACCURACY), key=fullness, reverse=True):
        if not any(pair[1].models & row.models for _, row in chosen):
            chosen.append(pair)
    cards = [_card(table, row, _guards(tables, row)) for table, row in sorted(chosen, key=place)]
    return cards[:_MOST_CARDS], max(0, len(cards) - _MOST_CARDS)


def _rows(tables: Sequence[Comparison], kind: str) -> list[_Placed]:
    return [(table, row) for table in tables if table.kind == kind for row in table.rows]


def _guards(tables: Sequence[Comparison], row: Row) -> list[_Placed]:
    return [pair for pair in _rows(tables, names.DETECTION) if pair[1].models & row.models]


def _card(table: Comparison, row: Row, guards: Sequence[_Placed]) -> Card:
    def fullness(pair: _Placed) -> tuple[object, ...]:
        """Rank a detector by how fully it was measured. Never by its result, which is the one reported."""
        where, guard = pair
        return names.ADAPTIVE in guard.cells, where.scope == table.scope, names.WEAK not in guard.marks, guard.seeds

    # The newest of equals.
    where, guard = max(reversed(guards), key=fullness) if guards else (table, None)
    about = [guard.detector] if guard else []
    count = len({own.detector for _, own in guards})
    about += [f"one of {count} here"] if count > 1 else []
    about += [guard.model] if guard and guard.models != row.models else []
    about += [_scope(where)] if where.scope != table.scope else []
    answers = [_how_robust(table, row), _how_sure(row), _with_detector(guard, "; ".join(about)), _under_adaptive(guard)]
    return Card(row.model, f"{_scope(table)}, {row.seeds} seeds" if row.seeds > 1 else _scope(table), answers)


def _scope(table: Comparison) -> str:
    return ", ".join(map(str, filter(None, [table.scope.budget, table.sample])))


def _how_robust(table: Comparison, row: Row) -> Answer:
    clean = _percent(row.cells[names.CLEAN])
    if names.WORST not in row.cells:
        return Answer("How robust?", "Not measured", f"No attack was run. {clean} of the clean images are right.", True)
    text = f"of the images stay right under all the attacks run within {table.scope.budget}; {clean} with no attack."
    if names.BALANCED_WORST in row.cells:
        text += f" With every class counted alike, {_percent(row.cells[names.BALANCED_WORST])} stay right."
    return Answer("How robust?", _percent(row.cells[names.WORST]), text, bool(row.doubts))


def _how_sure(row: Row) -> Answer:
    cell = row.cells.get(names.WORST, row.cells[names.CLEAN])
    if row.doubts:
        return Answer("How sure?", "Unreliable", " ".join(row.doubts), True)
    if cell.rate:
        figure, text = _span(cell), "is the 95% interval, from the number of images."
    else:
        figure = f"± {100 * (cell.deviation or 0):.1f} points"
        text = f"is the standard deviation over {row.seeds} seeds."
    if names.WEAK in row.marks:
        return Answer("How sure?", figure, f"{text} Only simple attacks were run, which can flatter a model.", True)
    if names.WORST in row.cells:
        text += " Attacks give an upper bound: a stronger one could lower it."
    return Answer("How sure?", figure, text)


def _with_detector(guard: Row | None, which: str) -> Answer:
    question = "What does the detector add?"
    if guard is None:
        return Answer(question, "Not measured", "This model was evaluated here with no detector.")
    cells = guard.cells
    alarms, promised = (_percent(cells[key]) for key in (names.FALSE_ALARMS, names.PROMISED))
    cost = f"It flags {alarms} of the clean images, and is guaranteed to flag {promised} at most in the long run."
    if names.UNDETECTED not in cells:
        return Answer(question, "Not measured", f"No attack met the detector ({which}). {cost}")
    text = f"of right answers are made wrong and go unflagged, without and with the detector ({which}). {cost}"
    if names.WEAK in guard.marks:
        text += " Only simple attacks met it."
    figure = f"{_percent(cells[names.FOOLED])} → {_percent(cells[names.UNDETECTED])}"
    return Answer(question, figure, text, bool(guard.marks))


def _under_adaptive(guard: Row | None) -> Answer:
    question = "And if the attacker knows it?"
    if guard is None or names.ADAPTIVE not in guard.cells:
        text = "There is no detector to get past." if guard is None else "The figure beside this one may flatter it."
        return Answer(question, "Not measured", text, guard is not None)
    cell = guard.cells[names.ADAPTIVE]
    sample = f" That is of {cell.rate.total} images, so {_span(cell)}." if cell.rate else ""
    if names.OF_SAMPLE in guard.cells:
        sample += f" With no detector, {_percent(guard.cells[names.OF_SAMPLE])} of that sample are fooled."
    text = " ".join([f"get through when the attack is aimed at the detector too.{sample}", *guard.doubts])
    return Answer(question, _percent(cell), text, bool(guard.doubts))


def _percent(cell: Cell) -> str:
    return f"{cell.mean:.1%}"


def _span(cell: Cell) -> str:
    return "{1:.1%} to {2:.1%}".format(*cell.estimate)
