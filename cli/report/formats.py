"""The report's tables as Markdown, CSV and LaTeX."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from traso.cli.output.terminal import Table, one_line
from traso.cli.output.text_files import csv_text
from traso.cli.report.baselines import AgainstBaseline
from traso.cli.report.latex import latex
from traso.cli.report.measurements import Scope
from traso.cli.report.tables import CLEAN, OF_TEXT, UNRELIABLE, WORST, Comparison

_CSV_HEADER = "table,budget,images,sample,model,detector,figure,seeds,mean,std,low,high,count,total,marks"


class Format(NamedTuple):
    name: str
    write: Callable[[Sequence[Comparison], Sequence[AgainstBaseline]], str]


def plain_tables(tables: Sequence[Comparison], against: Sequence[AgainstBaseline]) -> Iterator[Table]:
    for own in against:
        yield from (table for table in (own.changes, own.fallen_classes) if table.rows)
    for table in tables:
        header, *rows = table.grid()
        yield Table(table.title, header, rows, " ".join([table.caption, *table.hints]))


def _markdown(tables: Sequence[Comparison], against: Sequence[AgainstBaseline]) -> str:
    def text(cell: object) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#!@]", r"\\\g<0>", one_line(cell))

    parts = ["<!-- Tables from traso report -->\n"]
    for table in plain_tables(tables, against):
        header, *rows = ([text(cell) for cell in line] for line in (table.header, *table.rows))
        rule = [":--" if heading in OF_TEXT else "--:" for heading in header]
        lines = "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))
        parts.append(f"\n### {text(table.title)}\n\n{lines}\n\n{text(table.caption)}\n")
    return "".join(parts)


def _csv_rows(tables: Sequence[Comparison], against: Sequence[AgainstBaseline]) -> Iterator[list[object]]:
    """Make a row for each figure, as a fraction, under a header."""
    yield [*_CSV_HEADER.split(",")]
    for table in tables:
        where = [table.kind, *_scope_cells(table.scope)]
        for row in table.rows:
            for figure, cell in row.cells.items():
                counted = [*cell.rate.interval, cell.rate.count, cell.rate.total] if cell.rate else [None] * 4
                what = [row.model, row.detector, figure, row.seeds]
                yield [*where, *what, cell.mean, cell.deviation, *counted, row.marks]
    for own in against:
        where = [f"Change from {own.comparison.baseline}", *_scope_cells(own.scope)]
        marks = UNRELIABLE if own.comparison.doubts else ""
        for figure, change in ((CLEAN, own.comparison.clean), (WORST, own.comparison.robust)):
            if change:
                counted = [*change.interval, change.gained - change.lost, change.total]
                yield [*where, own.model, "", figure, 1, change.value, None, *counted, marks]


def _scope_cells(scope: Scope) -> list[object]:
    return [str(scope.budget or ""), scope.count, scope.images[:6]]


FORMATS = {
    ".md": Format("Markdown", _markdown),
    ".csv": Format("CSV", lambda tables, against: csv_text(_csv_rows(tables, against))),
    ".tex": Format("LaTeX", latex),
}
