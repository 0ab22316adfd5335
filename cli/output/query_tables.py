"""What a table of attacks gains where they only asked."""

from collections.abc import Sequence
from dataclasses import replace

from traso.attacks.findings import ONLY_ASKED
from traso.cli.output.terminal import Table
from traso.threats.attacker import Attacker


def with_queries(table: Table, medians: Sequence[float | None], attacker: Attacker) -> Table:
    """Add the median queries of each row's successes, and say what an attacker without gradients shows."""
    if any(medians):
        rows = [[*row, median and f"{median:,.0f}"] for row, median in zip(table.rows, medians, strict=True)]
        table = replace(table, header=[*table.header, "median queries"], rows=rows)
    return replace(table, caption=f"{table.caption} {ONLY_ASKED.text}".strip()) if attacker.only_asks else table
