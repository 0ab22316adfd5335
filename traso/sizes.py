"""Numbers as people write budgets: 0.03 or 8/255."""

import math

from traso.errors import InputError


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


def format_size(size: float) -> str:
    """Write a size in 255ths, where that is plainer."""
    levels = size * 255
    return f"{levels:g}/255" if round(size, 2) != size and abs(levels - round(levels, 1)) < 1e-9 else f"{size:g}"
