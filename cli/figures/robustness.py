"""Figures of accuracy."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from traso.cli.figures.style import CLEAN, COLOURS, as_percent, label, legend_beside, panels
from traso.evaluation.result import Evaluation
from traso.rates import rates_by_class
from traso.threats import THREATS

_CLASSES_SHOWN = 20
_MARKERS = "osD^v"
Estimate = tuple[float, float, float]  # a value, and the two ends of its bar


def draw_trade_off(points: Mapping[str, tuple[Estimate, Estimate]], budget: str) -> Figure:
    """Draw each model's clean and robust accuracy."""
    figure, (panel,) = panels(1, 3.4)
    for number, (name, (clean, robust)) in enumerate(points.items()):
        across, up = (np.abs(np.array([[low], [high]]) - value) for value, low, high in (clean, robust))
        marker = _MARKERS[number // len(COLOURS) % len(_MARKERS)]
        panel.errorbar(clean[0], robust[0], up, across, marker=marker, markersize=7, elinewidth=1, label=label(name))
    panel.set(xlabel="clean accuracy", ylabel=f"robust accuracy at {budget}")
    as_percent(panel.xaxis, panel.yaxis)
    legend_beside(figure, panel)
    return figure


def draw_against_eps(lines: Mapping[str, Mapping[float, Estimate]], norm: str) -> Figure:
    figure, (panel,) = panels(1, 3.2)
    for name, points in lines.items():
        sizes, (values, low, high) = sorted(points), np.array([points[eps] for eps in sorted(points)]).T
        (line,) = panel.plot(sizes, values, marker="o", label=label(name))
        panel.fill_between(sizes, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    sizes = sorted({eps for points in lines.values() for eps in points})
    panel.set_xticks(sizes, [THREATS[norm].format(eps) for eps in sizes])
    panel.set(xlabel=f"ε in {THREATS[norm].title}", ylabel="accuracy", ylim=(0, 1.02))
    as_percent(panel.yaxis)
    legend_beside(figure, panel)
    return figure


def draw_curves(result: Evaluation) -> Figure:
    """Draw accuracy at every ε, in each norm in which the nearest examples were sought."""
    figure, row = panels(len(result.curves), 2.8)
    for panel, (norm, curve) in zip(row, result.curves.items(), strict=True):
        sizes, kind = np.unique(np.append(curve[curve.isfinite()].numpy(), 0)), THREATS[norm]
        scale, unit = (255, ", in 255ths") if kind.takes_signs else (1, "")
        above = 1 - np.searchsorted(np.sort(curve.numpy()), sizes, "right") / len(curve)
        panel.step(sizes * scale, above, where="post", color=COLOURS[0])
        panel.set(xlabel=f"ε in {kind.title}{unit}", ylabel="accuracy", ylim=(0, 1.02), xlim=(0, None))
        as_percent(panel.yaxis)
    return figure


def draw_by_class(result: Evaluation, classes: Sequence[str]) -> Figure:
    """Draw the accuracy of each class, the least robust first."""
    clean, robust = (rates_by_class(hits, result.labels) for hits in (result.correct, result.robust(result.budget)))
    # By the top of the interval, or classes of one image would lead.
    shown = sorted(robust, key=lambda each: robust[each].interval[1])[:_CLASSES_SHOWN]
    names = [label(classes[each], 22) if each < len(classes) else str(each) for each in shown]
    slanted = sum(map(len, names)) > 80
    figure, (panel,) = panels(1, 3.3 if slanted else 2.6)
    places = range(len(shown))
    panel.bar(places, [clean[each].value or 0 for each in shown], 0.7, color=CLEAN, label="clean")
    if result.columns:
        heights = [robust[each].value or 0 for each in shown]
        panel.bar(places, heights, 0.7, color=COLOURS[0], label=f"at {result.budget}")
    panel.set_xticks(places, names, rotation=35 if slanted else 0, ha="right" if slanted else "center")
    panel.set(ylabel="accuracy", ylim=(0, 1.02))
    panel.set_xlabel("class" if len(shown) == len(robust) else f"the weakest {len(shown)} of {len(robust)} classes")
    panel.grid(axis="x", visible=False)
    as_percent(panel.yaxis)
    legend_beside(figure, panel)
    return figure
