"""One operation on many tensors, in a single call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from traso.torch_internals import operators_allowed


def foreach(method: str, tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> Sequence[Tensor]:
    """Call a method of each tensor. An argument that is a sequence has an entry for each."""
    if operators_allowed():
        return getattr(torch, f"_foreach_{method}")(tensors, *arguments, **options)
    columns = [own if isinstance(own, Sequence) else [own] * len(tensors) for own in arguments]
    return [getattr(tensor, method)(*row, **options) for tensor, *row in zip(tensors, *columns, strict=True)]
