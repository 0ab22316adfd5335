"""Checking the types and shapes of an artifact's arrays.

A layout is a type and then a name for each axis, such as "float n d". Axes of one name are of one length, `_` is of
any, and none is empty. An array whose layout starts with `?` may be missing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_TYPES = {
    "int": ("<i8",),
    "float": ("<f4", "<f8"),
    "number": ("<i8", "<f2", "<f4", "<f8"),
    "bool": ("|b1",),
    "byte": ("|u1",),
    "side": ("|i1",),
    "float32": ("<f4",),
    "float64": ("<f8",),
    "pixel": ("|u1", "<f4"),
    "text": ("|S",),
}
Arrays = Mapping[str, Any]
Layouts = Iterator[tuple[str, str]]


def check_arrays(layouts: Layouts, arrays: Arrays) -> None:
    """Check each array as its layout is yielded, so that a kind may read it in order to yield the next."""
    lengths: dict[str, int] = {}
    for name, layout in layouts:
        if layout.startswith("?") and name not in arrays:
            continue
        require(name in arrays, name)
        (type_name, *axes), array = layout.lstrip("?").split(), arrays[name]
        require(array.dtype.str.startswith(_TYPES[type_name]) and array.ndim == len(axes), name)
        for axis, length in zip(axes, array.shape, strict=True):
            expected = int(axis) if axis.isdecimal() else length if axis == "_" else lengths.setdefault(axis, length)
            require(length == expected > 0, name)


def each(layout: str, *names: str) -> Layouts:
    """Give several arrays one layout."""
    return ((name, layout) for name in names)


def require(condition: Any, name: str) -> None:
    if not condition:
        raise ValueError(f"its {name} is missing or not valid")


def require_within(arrays: Arrays, name: str, least: int, end: int, *, rising: bool = False) -> None:
    values = arrays[name][()]
    require(least <= values.min() <= values.max() < end and not (rising and (np.diff(values) <= 0).any()), name)


def under(arrays: Arrays, group: str) -> list[str]:
    """The paths of the arrays in a group."""
    return [name for name in arrays if name.startswith(f"{group}/")]
