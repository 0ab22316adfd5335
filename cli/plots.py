"""Figures."""

from collections.abc import Mapping
from pathlib import Path

from traso.detect.sweep import Distances
from traso.detect.transforms import Transform

FORMATS = (".png", ".svg", ".pdf")
_CURVES = 9


def draw_sweep(found: Mapping[Transform, Distances], path: Path) -> None:
    """A panel for each attack family, with the curves of the best transformations."""
    from matplotlib.figure import Figure

    best = sorted(found, key=lambda transform: found[transform].mean_auc(), reverse=True)[:_CURVES]
    families = list(found[best[0]].families)
    figure = Figure((3.2 * len(families) + 2.4, 3.4), layout="constrained")
    panels = figure.subplots(1, len(families), sharey=True, squeeze=False)[0]
    for panel, family in zip(panels, families, strict=True):
        for transform in best:
            panel.plot(*found[transform].curve(family).T, label=f"{transform} ({found[transform].mean_auc():.2f})")
        panel.plot([0, 1], [0, 1], ":", color="grey")
        panel.set_title(family, parse_math=False)
        panel.set_xlabel("false-positive rate")
    panels[0].set_ylabel("true-positive rate")
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside right center",
        title=f"Best {len(best)} of {len(found)} (mean AUC)",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
