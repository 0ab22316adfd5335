"""The grid of accuracy by corruption and severity."""

import numpy as np
from matplotlib.figure import Figure

from traso.cli.figures.style import panels
from traso.corruptions.table import CORRUPTIONS, SEVERITIES
from traso.evaluation.corruptions import CorruptionResult


def draw_corruptions(result: CorruptionResult) -> Figure:
    """Draw a heat map, with the means in its last row and column. A cell that no image met is blank."""
    by_kind = result.by_kind
    columns = [[*rates, by_kind[kind]] for kind, rates in result.grid.items()]
    columns.append([*result.by_severity.values(), result.accuracy])
    shares = np.array([[rate.value for rate in rates] for rates in columns], dtype=float).T
    figure, (panel,) = panels(1, 2.9)
    panel.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=0.5)
    for (row, column), share in np.ndenumerate(shares):
        if not np.isnan(share):
            weight = "bold" if row == len(SEVERITIES) or column == len(CORRUPTIONS) else "normal"
            ink = "white" if share > 0.62 else "black"
            panel.text(column + 0.5, row + 0.5, f"{100 * share:.0f}", ha="center", va="center", c=ink, weight=weight)
    titles = [corruption.title for corruption in CORRUPTIONS.values()]
    panel.set_xticks(np.arange(len(columns)) + 0.5, [*titles, "Mean"], fontsize=8.5)
    panel.set_yticks(np.arange(len(shares)) + 0.5, [*map(str, SEVERITIES), "Mean"])
    panel.set(ylabel="severity", ylim=(len(shares), 0), frame_on=False)
    panel.tick_params(length=0)
    panel.grid(visible=False)
    return figure
