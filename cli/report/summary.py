"""The report's opening: for each model, four questions and their answers in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

from traso.cli.report import comparisons as names
from traso.cli.report.comparisons import Cell, Comparison, Row

_MOST_CARDS = 4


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
    """The most robust models first, each at the largest budget that it met. Also the number left out."""
    best: dict[str, tuple[Comparison, Row]] = {}

    def weight(table: Comparison, row: Row) -> tuple[object, ...]:
        budget = table.scope.budget
        guarded = any(names.KNOWING in each.cells for each in _guards(tables, table, row))
        return bool(budget), names.WEAK not in row.marks, guarded, table.scope.count, budget.eps if budget else 0

    for table in (table for table in tables if table.kind == names.ACCURACY):
        for row in table.rows:
            best[row.model] = max(best.get(row.model, (table, row)), (table, row), key=lambda pair: weight(*pair))

    def place(pair: tuple[Comparison, Row]) -> tuple[int, float]:
        return tables.index(pair[0]), -pair[1].cells.get(names.WORST, pair[1].cells[names.CLEAN]).mean

    cards = [_card(table, row, _guards(tables, table, row)) for table, row in sorted(best.values(), key=place)]
    return cards[:_MOST_CARDS], max(0, len(cards) - _MOST_CARDS)


def _guards(tables: Sequence[Comparison], table: Comparison, row: Row) -> list[Row]:
    beside = [other for other in tables if other.kind == names.DETECTION and other.scope == table.scope]
    return [each for other in beside for each in other.rows if each.model.partition(", seed ")[0] == row.model]


def _card(table: Comparison, row: Row, guards: Sequence[Row]) -> Card:
    guard = min(
        guards, key=lambda own: own.cells[names.SLIPPED].mean if names.SLIPPED in own.cells else 2, default=None
    )
    seeds = f", {row.seeds} seeds" * (row.seeds > 1)
    answers = [_how_robust(table, row), _how_sure(row), _with_detector(guard, len(guards)), _knowing(guard)]
    return Card(row.model, ", ".join(map(str, filter(None, [table.scope.budget, table.sample]))) + seeds, answers)


def _how_robust(table: Comparison, row: Row) -> Answer:
    clean = _percent(row.cells[names.CLEAN])
    if names.WORST not in row.cells:
        return Answer("How robust?", "Not measured", f"No attack was run. {clean} of the clean images are right.", True)
    text = f"of the images stay right under all the attacks run within {table.scope.budget}; {clean} with no attack."
    return Answer("How robust?", _percent(row.cells[names.WORST]), text)


def _how_sure(row: Row) -> Answer:
    cell = row.cells.get(names.WORST, row.cells[names.CLEAN])
    if row.doubts:
        return Answer("How sure?", "Unreliable", " ".join(row.doubts), True)
    if cell.rate:
        figure, text = _span(cell), "is the 95% interval, from the number of images."
    else:
        figure, text = (
            f"± {100 * (cell.deviation or 0):.1f} points",
            f"is the standard deviation over {row.seeds} seeds.",
        )
    if names.WEAK in row.marks:
        return Answer("How sure?", figure, f"{text} Only simple attacks were run, which can flatter a model.", True)
    bound = " Attacks give an upper bound: a stronger one could lower it." * (names.WORST in row.cells)
    return Answer("How sure?", figure, text + bound)


def _with_detector(guard: Row | None, count: int) -> Answer:
    question = "What does the detector add?"
    if guard is None:
        return Answer(question, "Not measured", "This model was evaluated here with no detector.")
    cells, which = guard.cells, guard.detector + (f"; the best of {count} here" if count > 1 else "")
    alarms, promised = (_percent(cells[key]) for key in (names.FALSE_ALARMS, names.PROMISED))
    cost = f"It flags {alarms} of the clean images, and is guaranteed to flag {promised} at most in the long run."
    if names.SLIPPED not in cells:
        return Answer(question, "Not measured", f"No attack met the detector ({which}). {cost}")
    text = f"of right answers are made wrong and go unflagged, without and with the detector ({which}). {cost}"
    return Answer(question, f"{_percent(cells[names.FOOLED])} → {_percent(cells[names.SLIPPED])}", text)


def _knowing(guard: Row | None) -> Answer:
    question = "And if the attacker knows it?"
    if guard is None or names.KNOWING not in guard.cells:
        text = "There is no detector to get past." if guard is None else "The figure beside this one may flatter it."
        return Answer(question, "Not measured", text, guard is not None)
    cell = guard.cells[names.KNOWING]
    sample = f" That is of {cell.rate.total} images, so {_span(cell)}." if cell.rate else ""
    if names.OF_SAMPLE in guard.cells:
        sample += f" With no detector, {_percent(guard.cells[names.OF_SAMPLE])} of that sample are fooled."
    return Answer(question, _percent(cell), f"get through when the attack is aimed at the detector too.{sample}")


def _percent(cell: Cell) -> str:
    return f"{cell.mean:.1%}"


def _span(cell: Cell) -> str:
    return "{1:.1%} to {2:.1%}".format(*cell.estimate)
