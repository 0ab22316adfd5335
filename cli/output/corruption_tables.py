"""Accuracy under the common corruptions, as a table."""

from traso.cli.output.terminal import Table
from traso.corruptions.table import SEVERITIES
from traso.evaluation.corruptions import CorruptionResult
from traso.rates import Rate


def corruption_tables(result: CorruptionResult | None) -> list[Table]:
    if result is None:
        return []
    by_kind = result.by_kind
    rows = [[kind, *map(_percent, rates), by_kind[kind]] for kind, rates in result.grid.items()]
    rows.append(["mean", *map(_percent, result.by_severity.values()), result.accuracy])
    count, tried = len(result.labels), "every severity" if result.has_all_severities else "one random severity"
    in_cell = max(1, count * result.severities.shape[2] // len(SEVERITIES))
    low, high = Rate(in_cell // 2, in_cell).interval
    caption = (
        f"Per cent right at severities 1 to 5. Each of the {count:,} images met each kind at {tried}, so a cell has "
        f"about {in_cell:,}, and can be off by {50 * (high - low):.0f} points. "
        "These are random changes, and no attack. They are made on the fly, so the figures are not those of the "
        "published files."
    )
    return [Table("Accuracy under common corruptions", ["kind", *map(str, SEVERITIES), "accuracy"], rows, caption)]


def _percent(rate: Rate) -> str | None:
    return None if rate.value is None else f"{100 * rate.value:.1f}"
