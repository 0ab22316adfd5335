"""How far an attacker may move an image whose pixels are in [0, 1]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from traso.errors import InputError, look_up

STANDARD_EPS = {"linf": 8 / 255, "l2": 0.5}
# Float32 pixels can lie this far outside a budget that they meet exactly.
SLACK = 1e-6


@dataclass(frozen=True)
class Budget:
    eps: float = STANDARD_EPS["linf"]
    norm: str = "linf"
    quantize: bool = False  # examples must fit an 8-bit file

    def __post_init__(self) -> None:
        look_up(self.norm, STANDARD_EPS, "norm")
        if not self.eps >= 0:
            raise InputError(f"The budget must be zero or more, such as 8/255; got {self.eps}.")
        if self.norm == "linf" and self.eps > 1:
            raise InputError(
                f"An L∞ budget of {self.eps:g} exceeds the pixel range [0, 1]. Did you mean {self.eps:g}/255?"
            )

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.eps)

    def covers(self, other: "Budget") -> bool:
        """Whether an attack at this budget is one at the other."""
        return self.norm == other.norm and abs(self.eps - other.eps) <= SLACK

    def times(self, factor: float) -> "Budget":
        """In L∞ it stops at the whole range of a pixel."""
        return replace(self, eps=factor * self.eps if self.norm == "l2" else min(factor * self.eps, 1.0))

    @property
    def key(self) -> str:
        """A label that MLflow accepts in a metric's name."""
        return f"{self.norm}-{format_size(self.eps, self.norm).replace('/', '_').replace('+', '')}"

    def __str__(self) -> str:
        size = format_size(self.eps, self.norm) if self.bounded else "unbounded"
        return f"{'L∞' if self.norm == 'linf' else 'L2'} {size}{', 8-bit' if self.quantize else ''}"


def format_size(size: float, norm: str = "linf") -> str:
    levels = size * 255
    if norm == "linf" and round(size, 2) != size and abs(levels - round(levels, 1)) < 1e-9:
        return f"{levels:g}/255"
    return f"{size:g}"


def parse_number(text: str) -> float:
    """Read `0.03` or `8/255`."""
    top, slash, bottom = text.partition("/")
    try:
        value = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"Expected a number such as 0.03 or 8/255, got {text!r}.")
    return value


def parse_norm(text: str) -> str:
    spellings = {"linf": "linf", "inf": "linf", "l∞": "linf", "l2": "l2", "2": "l2"}
    return look_up(text.lower(), spellings, "norm")


def choose_budgets(
    sizes: Sequence[float], norm: str | None, known: Sequence[Budget] = (), *, quantize: bool = False
) -> list[Budget]:
    """The budgets asked for, smallest first. What was left unsaid comes from `known`, else is standard."""
    norm = parse_norm(norm) if norm else known[0].norm if known else "linf"
    sizes = sizes or [budget.eps for budget in known if budget.norm == norm] or [STANDARD_EPS[norm]]
    return [Budget(eps, norm, quantize) for eps in sorted(set(sizes))]
