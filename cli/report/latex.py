"""The report's tables as LaTeX, for a paper."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from traso.cli.output.terminal import Table, one_line
from traso.cli.report.baselines import AgainstBaseline
from traso.cli.report.measurements import Scope
from traso.cli.report.tables import OF_TEXT, WEAK, Comparison

_SIGNS = {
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
    "±": r"$\pm$",
    "∞": r"$_\infty$",
    "×": r"$\times$",
    "ε": r"$\varepsilon$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
}
# In each table, and no macro, since tables are copied one by one.
_SHRINK = r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
_BOLD = "The best of each column is in bold"


def latex(tables: Sequence[Comparison], against: Sequence[AgainstBaseline]) -> str:
    parts = ["% Tables from traso report. They need \\usepackage{booktabs}; with graphicx, wide ones shrink to fit.\n"]
    labels = _labels([(table.kind, table.scope) for table in tables] + [("Change", own.scope) for own in against])
    for table in tables:
        (header, *rows), best = table.grid(), table.best()
        passed_over = ", doubtful figures aside" if {row.marks for row in table.rows} not in ({""}, {WEAK}) else ""
        caption = f"{table.caption} {_BOLD}{passed_over}." if best else table.caption
        # A hint is for the author, and not for the paper's readers.
        parts += [f"\n% {_text(hint)}" for hint in table.hints]
        parts.append(_table(Table(table.title, header, rows, caption), next(labels), best))
    return "".join([*parts, *(_table(own.changes, next(labels)) for own in against)])


def _table(table: Table, label: str, bold: Collection[tuple[int, str]] = ()) -> str:
    """Write one float. `bold` holds cells, by their row's number and their column's heading."""
    rows = []
    for number, row in enumerate(table.rows):
        cells = zip(table.header, map(_text, row), strict=True)
        rows.append([rf"\textbf{{{cell}}}" if (number, heading) in bold else cell for heading, cell in cells])
    header, *body = (" & ".join(line) + r" \\" for line in (list(map(_text, table.header)), *rows))
    sides = "".join("l" if heading in OF_TEXT else "r" for heading in table.header)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_text(table.title)}. {_text(table.caption)}}}"]
    lines += [rf"\label{{{label}}}", r"\smallskip\sbox0{%", rf"\begin{{tabular}}{{{sides}}}", r"\toprule", header]
    lines += [r"\midrule", *body, r"\bottomrule", r"\end{tabular}}", _SHRINK, r"\usebox0", r"\end{table}"]
    return "\n".join(["", *lines, ""])


def _labels(tables: Sequence[tuple[str, Scope]]) -> Iterator[str]:
    """Label tables by kind and budget, which outlast a new run, and by sample only where that is not enough."""
    names = [f"{kind} {scope.budget.key if scope.budget else ''}" for kind, scope in tables]
    uses = Counter[str]()
    for name, (_, scope) in zip(names, tables, strict=True):
        whole = f"{name} {scope.images[:6]}" if names.count(name) > 1 else name
        label = "tab:" + "-".join(re.findall(r"[a-z0-9.]+", whole.lower()))
        uses[label] += 1
        yield f"{label}-{uses[label]}" if uses[label] > 1 else label


def _text(cell: object) -> str:
    escaped = "".join(_SIGNS.get(sign, sign) for sign in one_line(cell))
    escaped = re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)
    # TeX would join two hyphens of a name into a dash.
    return re.sub("-(?=-)", "-{}", escaped).replace("–", "--")
