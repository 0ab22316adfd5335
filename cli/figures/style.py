"""The one look of all figures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib import cycler, rc_context  # type: ignore[attr-defined]
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from traso.cli.output.terminal import plain

# The first seven are Okabe and Ito's, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#8c6d31", "#7b52ab", "#999999")
CLEAN, GREY = "#9db4c7", "#667085"
_LONGEST_LABEL = 60
_SETTINGS = {
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Helvetica", "Arial"],
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "grid.color": "#eaecf0",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "savefig.dpi": 110,
    # Names stay text: a $ starts no formula, and a browser finds the glyphs of any script.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "traso",
}


@contextmanager
def styled() -> Iterator[None]:
    with rc_context(_SETTINGS), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        yield


def panels(count: int, height: float = 3.0, width: float = 10.0, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False, **options)[0])


def as_percent(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(FuncFormatter(lambda share, _: f"{round(100 * share, 6):g}%"))


def label(text: str, longest: int = _LONGEST_LABEL) -> str:
    # A legend passes over a label that starts with an underscore.
    text = plain(text).plain.replace("\n", " ")
    text = f" {text}" if text.startswith("_") else text
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def legend_beside(figure: Figure, panel: Axes, title: str | None = None) -> None:
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right upper", title=title, alignment="left")
