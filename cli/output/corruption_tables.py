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
    tried = "every severity" if result.has_all_severities else "one random severity, so a cell has a fifth of them"
    caption = (
        f"Per cent right at severities 1 to 5. Each of the {len(result.labels):,} images met each kind at {tried}. "
        "These are random changes, and no attack. They are made on the fly, so the figures are not those of the "
        "published files."
    )
    return [Table("Accuracy under common corruptions", ["kind", *map(str, SEVERITIES), "accuracy"], rows, caption)]


def _percent(rate: Rate) -> str | None:
    return None if rate.value is None else f"{100 * rate.value:.1f}"
