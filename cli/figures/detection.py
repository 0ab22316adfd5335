"""Figures of a detector."""

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter
from torch import Tensor

from traso.cli.figures.style import CLEAN, GREY, as_percent, label, legend_beside, panels
from traso.detect.calibration.thresholds import Thresholds
from traso.detect.evaluation.curves import AUROC, roc_curve
from traso.detect.evaluation.sweep import Distances

_BINS, _CURVES = 32, 9
# A distance of exactly zero has no place on a log axis.
_LEAST_DISTANCE = 1e-30


def draw_scores(clean: Tensor, attacks: Mapping[str, Tensor], thresholds: Thresholds, *, is_kl: bool) -> Figure:
    """Draw histograms with the thresholds, and beside them the ROC curves."""
    attacks = dict([(name, scores) for name, scores in attacks.items() if len(scores)][:_CURVES])
    figure, each = panels(2, 3.2, width_ratios=(2, 1)) if attacks else panels(1, 2.6)
    cuts = [cut for cut in (thresholds.lower, thresholds.upper) if np.isfinite(cut)]
    groups = [scores.numpy() for scores in (clean, *attacks.values(), torch.tensor(cuts, dtype=torch.float64))]
    known = np.concatenate(groups)
    known = known[np.isfinite(known) & (np.abs(known) < 1e100) & (known > _LEAST_DISTANCE if is_kl else True)]
    low, high = (known.min(), known.max()) if len(known) else (1.0, 1.0)
    edges = np.geomspace(low / 2, high * 2, _BINS + 1) if is_kl else np.linspace(low - 1e-6, high + 1e-6, _BINS + 1)
    shares = [np.histogram(np.nan_to_num(own, nan=high).clip(low, high), edges)[0] / len(own) for own in groups[:-1]]
    each[0].stairs(shares[0], edges, fill=True, color=CLEAN, label=f"clean ({len(clean):,})")
    for (name, scores), own in zip(attacks.items(), shares[1:], strict=True):
        area = AUROC.of(thresholds.suspicion(clean), thresholds.suspicion(scores))
        title = f"{label(name, 26)} ({len(scores):,}), AUC {area.value:.2f}"
        line = each[0].stairs(own, edges, linewidth=1.5, label=title)
        each[1].plot(*roc_curve(*map(thresholds.suspicion, (clean, scores))).T, color=line.get_edgecolor())
    for cut in np.clip(cuts, low, high):
        each[0].axvline(cut, color="black", linestyle="--", linewidth=1)
    each[0].plot([], [], color="black", linestyle="--", linewidth=1, label="thresholds" if cuts[1:] else "threshold")
    if is_kl:
        each[0].set_xscale("log")
        each[0].xaxis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:g}"), minor_formatter=NullFormatter())
    each[0].set(title="Scores", xlabel="KL distance" if is_kl else "score", ylabel="share of the images")
    as_percent(each[0].yaxis)
    if attacks:
        _finish_roc(each[1], "ROC")
        each[1].set_ylabel("caught")
    legend_beside(figure, each[0])
    return figure


def draw_sweep(found: Mapping[str, Distances]) -> Figure:
    """Draw a panel for each attack family, with the curves of the best transformations."""
    areas = {name: distances.mean_auc() for name, distances in found.items()}
    best = sorted(found, key=areas.__getitem__, reverse=True)[:_CURVES]
    families = list(found[best[0]].families)[:_CURVES]
    figure, each = panels(len(families), 3.2, max(10, 2.2 * len(families) + 2.4), sharey=True)
    for panel, family in zip(each, families, strict=True):
        for name in best:
            panel.plot(*found[name].curve(family).T, label=f"{label(name)} ({areas[name]:.2f})")
        _finish_roc(panel, label(family))
    each[0].set_ylabel("caught")
    legend_beside(figure, each[0], f"Best {len(best)} of {len(found)} (mean AUC)")
    return figure


def _finish_roc(panel: Axes, title: str) -> None:
    panel.plot([0, 1], [0, 1], ":", color=GREY, linewidth=1)
    panel.set(title=title, xlabel="false alarms", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    as_percent(panel.xaxis, panel.yaxis)
