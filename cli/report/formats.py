"""The report's tables as Markdown, CSV and LaTeX."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from traso.cli.output.terminal import Table, plain
from traso.cli.output.text_files import csv_text
from traso.cli.report.tables import Comparison

_CSV_HEADER = "table,budget,images,sample,model,detector,figure,seeds,mean,std,low,high,count,total,marks"
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "–": "--",
    "±": r"$\pm$",
    "∞": r"$_\infty$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
}


class Format(NamedTuple):
    name: str
    write: Callable[[Sequence[Comparison]], str]


def for_terminal(table: Comparison) -> Table:
    header, *rows = table.grid()
    return Table(table.title, header, rows, table.caption)


def _markdown(tables: Sequence[Comparison]) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#!@]", r"\\\g<0>", _one_line(cell))

    parts = ["<!-- Tables from traso report -->\n"]
    for table in tables:
        header, *rows = ([text(cell) for cell in line] for line in table.grid())
        rule = [":--" if heading in ("Model", "Detector") else "--:" for heading in header]
        lines = "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))
        parts.append(f"\n### {text(table.title)}\n\n{lines}\n\n{text(table.caption)}\n")
    return "".join(parts)


def _latex(tables: Sequence[Comparison]) -> str:
    def text(cell: str) -> str:
        return "".join(_LATEX.get(sign, sign) for sign in _one_line(cell))

    parts = ["% Tables from traso report. They need \\usepackage{booktabs}.\n"]
    for table in tables:
        header, *rows = (" & ".join(map(text, line)) + r" \\" for line in table.grid())
        sides = "".join("l" if heading in ("Model", "Detector") else "r" for heading in table.grid()[0])
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{text(table.title)}. {text(table.caption)}}}"]
        lines += [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        parts.append("\n".join(["", *lines, r"\end{tabular}", r"\end{table}", ""]))
    return "".join(parts)


def _csv_rows(tables: Sequence[Comparison]) -> Iterator[list[object]]:
    """Make a row for each figure, as a fraction, under a header."""
    yield [*_CSV_HEADER.split(",")]
    for table in tables:
        where = [table.kind, str(table.scope.budget or ""), table.scope.count, table.scope.images[:6]]
        for row in table.rows:
            for figure, cell in row.cells.items():
                counted = [*cell.rate.interval, cell.rate.count, cell.rate.total] if cell.rate else [None] * 4
                what = [row.model, row.detector, figure, row.seeds]
                yield [*where, *what, cell.mean, cell.deviation, *counted, row.marks]


def _one_line(text: str) -> str:
    return plain(text).plain.replace("\n", " ")


FORMATS = {
    ".md": Format("Markdown", _markdown),
    ".csv": Format("CSV", lambda tables: csv_text(_csv_rows(tables))),
    ".tex": Format("LaTeX", _latex),
}
