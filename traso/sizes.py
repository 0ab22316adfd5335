"""Numbers as people write budgets and times: 0.03, 8/255 or 10m."""

import math
import re

from traso.errors import InputError


def parse_number(text: str) -> float:
    """Read `0.03` or `8/255`."""
    top, slash, bottom = text.partition("/")
    try:
        value = float(top) / float(bottom) if slash else float(top)
    except ValueError, ZeroDivisionError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"Expected a number such as 0.03 or 8/255, got {text!r}.")
    return value


def parse_duration(text: str) -> float:
    """Read `90s`, `45m`, `3h`, `30d` or `2w`, as seconds."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhdw])", text.strip())
    if found is None:
        raise InputError(f"Expected a time with its unit, such as 90s, 45m, 3h or 30d; got {text!r}.")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[found[2]]


def format_size(size: float) -> str:
    """Write a size in 255ths, where that is plainer."""
    levels = size * 255
    return f"{levels:g}/255" if round(size, 2) != size and abs(levels - round(levels, 1)) < 1e-9 else f"{size:g}"
