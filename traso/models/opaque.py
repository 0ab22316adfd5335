"""Networks that torch cannot look into: a function that only answers, and a conversion that stands in for one."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.errors import InputError, blame_input, check_choice
from traso.models.copying import copy_model

# Of a function that gives labels, unless they are named. One image's label says nothing of their number.
_UNNAMED_CLASSES = 1000


@dataclass
class _Source:
    """Shared by all copies of a network, since a client with a connection cannot be copied."""

    function: Callable[[Tensor], Any]
    gives_labels: bool | None = None  # not known until it has answered

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        return self


class Opaque(nn.Module):
    """A function from a batch of images on the CPU to scores or labels. Labels come out as one-hot rows."""

    def __init__(self, function: Callable[[Tensor], Any], why: str = "it is a function", hint: str = "") -> None:
        super().__init__()
        self.source, self.why = _Source(function), why  # why it has no gradients
        self.hint = hint  # for a failure before its first answer
        self.classes: Sequence[str] = ()

    @torch.no_grad()
    def forward(self, images: Tensor) -> Any:
        hint = self.hint if self.source.gives_labels is None else ""
        with blame_input(f"The model fails on images of shape {tuple(images.shape[1:])}", hint):
            answer = self.source.function(images.detach().cpu().contiguous())
            if isinstance(answer, nn.Module):
                raise TypeError("it takes an argument and returns a module. A factory must make the model by itself")
            is_several = isinstance(answer, tuple) and all(hasattr(part, "ndim") and part.ndim for part in answer)
            named = answer if isinstance(answer, Mapping) else dict(enumerate(answer)) if is_several else {0: answer}
            parts = {name: _as_array(part) for name, part in named.items()}
            # Such as a version, which a service sends along.
            parts = {name: part for name, part in parts.items() if part.ndim} or parts
            if all(part.dtype == object for part in parts.values()):
                raise TypeError(f"it must return scores or a label for each image, but returned {answer!r:.60}")
            labels = [part for part in parts.values() if _are_labels(part)]
            # One number beside a label is the confidence in that label, and no score of class 1.
            scores = {name: part for name, part in parts.items() if not (labels and _is_column(part))}
            self.source.gives_labels = not scores
            if not scores:
                return self._one_hot(labels[0]).to(images.device)
            numbers = _of_kind(scores, "f") or _of_kind(scores, "iu") or scores
            return {name: torch.from_numpy(part.astype(np.float32)).to(images.device) for name, part in numbers.items()}

    def _one_hot(self, labels: np.ndarray) -> Tensor:
        width, found = len(self.classes) or _UNNAMED_CLASSES, labels.ravel().tolist()
        if labels.dtype.kind == "U":
            if not self.classes:
                raise InputError("The model answers with names. List them all as its `classes`.")
            found = [self.classes.index(check_choice(name, self.classes, "class")) for name in found]
        if outside := [label for label in found if not 0 <= label < width]:
            raise InputError(f"The model gave the label {outside[0]}, and has {width} classes. List its `classes`.")
        return F.one_hot(torch.tensor(found, dtype=torch.long), width).float()


class Converted(nn.Module):
    """Runs a conversion, which has gradients and layers. Verdicts are the original's, until the weights change."""

    def __init__(self, conversion: nn.Module, original: Opaque) -> None:
        super().__init__()
        self.conversion = conversion
        # In a tuple, so that it is none of the modules that run.
        self._original = (original, self._weights_digest())

    def forward(self, images: Tensor) -> Any:
        return self.conversion(images)

    @property
    def original(self) -> Opaque | None:
        original, digest = self._original
        return original if digest == self._weights_digest() else None

    def _weights_digest(self) -> bytes:
        digest = hashlib.sha256()
        for weight in self.state_dict().values():
            digest.update(weight.float().contiguous().numpy(force=True))
        return digest.digest()


def opaque_part(model: nn.Module) -> Opaque | None:
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return next((part for part in parts if isinstance(part, Opaque)), None)


def with_originals[M: nn.Module](model: M) -> M | None:
    """A copy in which each conversion is its original again. None if there is none to put back."""
    found = {name: part.original for name, part in model.named_modules() if isinstance(part, Converted)}
    if not (originals := {name: original for name, original in found.items() if original}):
        return None
    copy = copy_model(model)
    for name, original in originals.items():
        copy.set_submodule(name, original)
    return copy


def _as_array(part: Any) -> np.ndarray:
    if torch.is_tensor(part):
        return (part.float() if part.is_floating_point() else part).numpy(force=True)
    return array.astype(str) if (array := np.asarray(part)).dtype == object and _is_text(array) else array


def _is_text(array: np.ndarray) -> bool:
    return all(isinstance(entry, str) for entry in array.flat)


def _are_labels(part: np.ndarray) -> bool:
    return part.dtype.kind in "iubU" and _is_column(part)


def _is_column(part: np.ndarray) -> bool:
    return part.shape[1:] in ((), (1,))


def _of_kind(parts: dict[Any, np.ndarray], kinds: str) -> dict[Any, np.ndarray]:
    return {name: part for name, part in parts.items() if part.dtype.kind in kinds}
