"""Figures of a training run and its searches."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from traso.cli.figures.style import COLOURS, GREY, as_percent, label, legend_beside, panels
from traso.data.pixels import Array
from traso.threats import THREATS

_SEARCHES_NAMED = 10


def draw_curves(history: Mapping[str, Array], checkpoints: Mapping[str, int], chosen: str) -> Figure:
    figure, (accuracy, loss) = panels(2, width_ratios=(3, 2))
    marker = "." if len(history["epoch"]) < 20 else ""
    for values, name in ((history["val/clean_accuracy"], "clean"), (_under_pgd(history), "PGD-10")):
        accuracy.plot(history["epoch"], values, marker=marker, label=name)
    for number, epoch in enumerate(sorted(set(checkpoints.values()))):
        names = [f"{name} (passed on)" if name == chosen else name for name, own in checkpoints.items() if own == epoch]
        style = "-" if checkpoints.get(chosen) == epoch else (":", "--", "-.")[number % 3]
        title = label(f"epoch {epoch}: {', '.join(names)}")
        accuracy.axvline(epoch, color=GREY, linestyle=style, linewidth=1, label=title)
    accuracy.set(title="Validation accuracy", xlabel="epoch", ylim=(0, 1.02))
    loss.plot(history["epoch"], history["train/loss"], marker=marker, color=COLOURS[2])
    loss.set(title="Training loss", xlabel="epoch")
    as_percent(accuracy.yaxis)
    for panel in (accuracy, loss):
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    legend_beside(figure, accuracy)
    return figure


def draw_trade_off(history: Mapping[str, Array], chosen: int, floor: float | None) -> Figure:
    """Draw each epoch's clean accuracy against its PGD-10 accuracy, and join those that no other beats in both."""
    figure, (panel,) = panels(1, 3.4, 7.0)
    epochs, clean, robust = history["epoch"], history["val/clean_accuracy"], _under_pgd(history)
    order = np.lexsort((-robust, -clean))
    front = order[robust[order] > np.maximum.accumulate(np.append(-1, robust[order]))[:-1]]
    panel.plot(clean[front], robust[front], color=COLOURS[0], label="best trade-offs")
    points = panel.scatter(clean, robust, c=epochs, s=22, cmap="viridis", zorder=3)
    kept = epochs == chosen
    panel.scatter(clean[kept], robust[kept], s=130, facecolors="none", edgecolors=COLOURS[1], lw=1.8, label="passed on")
    if floor:
        panel.axvline(floor, color=GREY, linestyle="--", linewidth=1, label="clean accuracy asked for")
    panel.set(title="Robustness against accuracy", xlabel="clean accuracy", ylabel="PGD-10 accuracy")
    figure.colorbar(points, ax=panel, label="epoch", ticks=MaxNLocator(5, integer=True, min_n_ticks=1))
    as_percent(panel.xaxis, panel.yaxis)
    legend_beside(figure, panel)
    return figure


def _under_pgd(history: Mapping[str, Array]) -> Array:
    # Where the ensemble has not run, the robust accuracy is PGD-10's in every epoch.
    return history.get("val/pgd_accuracy", history["val/robust_accuracy"])


def draw_strategy(history: Mapping[str, Array], norm: str) -> Figure:
    """Draw the attack that each epoch ended on."""
    scale, unit = (255, ", in 255ths") if THREATS[norm].takes_signs else (1, "")
    edges = np.append(history["epoch"], history["epoch"][-1] + 1) - 0.5
    curves = {f"ε{unit}": ("eps", scale), f"Step size{unit}": ("step_size", scale), "Steps": ("steps", 1)}
    if np.any(history.get("strategy/noise_size", 0)):
        curves[f"Noise{unit}"] = ("noise_size", scale)
    figure, each = panels(len(curves), 2.3)
    for panel, (title, (key, times)) in zip(each, curves.items(), strict=True):
        values = np.nan_to_num(history[f"strategy/{key}"] * times, posinf=0)
        panel.stairs(values, edges, baseline=None, linewidth=1.8)
        panel.set(title=title, xlabel="epoch", ylim=(0, 1.15 * values.max()))
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    each[2].yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def draw_convergence(searches: Sequence[tuple[Mapping[str, float], Array]]) -> Figure:
    """Draw fitness by generation, less each search's best, since searches differ far more than their members."""
    figure, (best, mean) = panels(2, 2.6, sharey=True)
    for number, (record, fitness) in enumerate(searches):
        colour = colormaps["viridis"](0.85 * number / max(1, len(searches) - 1))
        named = number % -(-len(searches) // _SEARCHES_NAMED) == 0 and len(searches) > 1
        gaps = fitness - fitness[:, 0].max()
        best.plot(gaps[:, 0], marker=".", color=colour, label=f"{record['epoch']:.3g}" if named else None)
        mean.plot(gaps.mean(1), marker=".", color=colour)
    for panel, title in ((best, "The fittest strategy"), (mean, "The population's mean")):
        panel.set(title=title, xlabel="generation")
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    best.set_ylabel("fitness, less the search's best")
    if len(searches) > 1:
        legend_beside(figure, best, "after epochs")
    return figure


def draw_features(features: Mapping[int, Array], labels: Array, classes: Sequence[str]) -> Figure:
    from sklearn.manifold import TSNE

    figure, each = panels(len(features), 3.1)
    for panel, (epoch, rows) in zip(each, sorted(features.items()), strict=True):
        # The jitter keeps equal rows, as of a model that has learnt nothing, from dividing by zero.
        rows = np.nan_to_num(rows.astype(np.float32)) + np.random.default_rng(0).normal(0, 1e-6, rows.shape)
        points = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", random_state=0).fit_transform(rows)
        for own in np.unique(labels)[: len(COLOURS)]:
            name = label(classes[own], 22) if 0 <= own < len(classes) else own
            panel.scatter(points[labels == own, 0], points[labels == own, 1], s=12, label=name)
        panel.set(title=f"After epoch {epoch}", xticks=[], yticks=[])
        panel.spines[:].set(visible=True, color="#d0d5dd")
    legend_beside(figure, each[0], "true class")
    return figure
