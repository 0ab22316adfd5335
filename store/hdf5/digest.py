"""An artifact's identity: a SHA-256 of what it holds, and of nothing about when or where it was made."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from traso.data.pixels import Array


def to_json(value: Any) -> str:
    return json.dumps(value, allow_nan=False)


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]


class ArrayHash:
    """Hashes an array, alike in one piece and in any pieces along its first axis."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def update(self, piece: Array) -> None:
        self._hash.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)

    def describe(self, array: Any) -> list[Any]:
        return [array.dtype.str, list(array.shape), self._hash.hexdigest()]


def digest_of(kind: str, arrays: Mapping[str, Any], inputs: Any, settings: Any, results: Any) -> str:
    content = {"kind": kind, "arrays": arrays, "inputs": inputs, "settings": settings, "results": results}
    # Through JSON first, so that it is the same before and after a file has held it.
    return hashlib.sha256(json.dumps(json.loads(to_json(content)), sort_keys=True).encode()).hexdigest()
