"""BPDA (Athalye et al., 2018): gradients through the operations that cut them off. The forward pass stays exact."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.runtime.softening import Operation, Rewriting, typical_size, with_gradient_of, with_slope

_ROUNDING = {"round", "floor", "ceil", "trunc", "fix"}
_COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "greater_equal": 1, "lt": -1, "le": -1, "less": -1, "less_equal": -1}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short", "byte", "char"}
_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "true_divide", "sum"}
_EXPORTS = {"numpy", "array", "dlpack"}
# The width of a step's stand-in, as a share of the typical distance from it.
_STEP_WIDTH = 0.25


class BPDA(Rewriting):
    """Carries the gradient through no_grad, detaching, rounding, thresholds, integers and NumPy.

    With `skip_preprocessing`, all that comes before the first learnt layer counts as a rescaling of `images`.
    """

    def __init__(self, images: Tensor, *, skip_preprocessing: bool = False) -> None:
        super().__init__()
        self.intervened = False
        self._images, self._skips, self._before_first_layer = images.clone(), skip_preprocessing, True
        # Booleans and integers have no gradient, so each has a float copy. Holding the original keeps its id its own.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._positive: dict[int, tuple[Tensor, Tensor]] = {}  # each mask z > 0, and its z
        self._exported: dict[torch.Size, Tensor] = {}

    def run(self, name: str, function: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "set_grad_enabled" and args == (False,):
            self.intervened = True
            return None
        if torch.is_inference_mode_enabled():
            self.intervened = True
            with torch.inference_mode(False):
                return self.run(name, function, args, kwargs)
        # Gradients are still off inside an autograd.Function, which has its own backward pass.
        if not args or not torch.is_tensor(args[0]) or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        if self._positive and (z := self._rectified(name, args)) is not None:
            return z.relu()
        if self._copies and any(id(value) in self._copies for value in args):
            return self._of_copies(name, partial(function, **kwargs), args)
        first = self._reconnected(name, *args[:2])
        self.intervened |= first is not args[0]
        if not first.requires_grad:
            return function(*args, **kwargs)
        return self._through(name, function, first, args[1:], kwargs)

    def _through(self, name: str, function: Operation, z: Tensor, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        exact = partial(function, z, *rest, **kwargs)
        if name in ("detach", "data"):
            result = z.view_as(z)
        elif name in _ROUNDING:
            result = with_slope(z, 1.0, exact)
        elif name in ("floordiv", "floor_divide") or kwargs.get("rounding_mode"):
            result = with_gradient_of(z / rest[0], exact())
        elif name in ("sign", "sgn"):
            result = with_slope(z, 2 * _step_slope(z), exact)
        elif name in _EXPORTS:
            self._exported[z.shape] = z.clone()
            result = function(z.detach(), *rest, **kwargs)
        elif name in _COMPARISONS and rest:
            gap = _COMPARISONS[name] * (z - rest[0])
            result = self._with_copy(exact(), gap * _step_slope(gap))
            if _COMPARISONS[name] > 0 and isinstance(rest[0], int | float) and rest[0] == 0:
                self._positive[id(result)] = result, z
        else:
            result = exact()
            if name not in _CASTS or not torch.is_tensor(result) or result.is_floating_point():
                return result
            self._with_copy(result, z)
        self.intervened = True
        return result

    def _with_copy(self, result: Tensor, soft: Tensor) -> Tensor:
        self._copies[id(result)] = result, with_gradient_of(soft.nan_to_num(0.0, 0.0, 0.0), result.float())
        return result

    def _of_copies(self, name: str, function: Operation, args: tuple[Any, ...]) -> Any:
        copies = [self._copies[id(value)][1] if id(value) in self._copies else value for value in args]
        result = function(*args)
        if name == "where" and len(args) == 3 and copies[0] is not args[0]:
            jump = torch.as_tensor(args[1] - args[2]).detach().nan_to_num(0.0, 0.0, 0.0)
            return result + ((copies[0] - copies[0].detach()) * jump).to(result.dtype)
        if name not in _CASTS | _ARITHMETIC or not torch.is_tensor(result) or result is args[0]:
            return result
        soft = copies[0] if name in _CASTS else function(*copies)
        result = with_gradient_of(soft, result) if result.is_floating_point() else self._with_copy(result, soft)
        if name in _CASTS and id(args[0]) in self._positive:
            self._positive[id(result)] = result, self._positive[id(args[0])][1]
        return result

    def _rectified(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        """The z of a ReLU that is written as z * (z > 0) or where(z > 0, z, 0). As a threshold it would mislead."""
        is_where = name == "where" and len(args) == 3 and not torch.as_tensor(args[2]).any()
        if is_where or (name == "mul" and len(args) == 2):
            for mask, z in (args[:2], args[1::-1]):
                if id(mask) in self._positive and self._positive[id(mask)][1] is z:
                    return z
        return None

    def _reconnected(self, name: str, seen: Tensor, weight: Any = None) -> Tensor:
        """`seen`, joined to what it was made from if that link was lost, or is to be skipped."""
        is_loose = seen.is_floating_point() and not seen.requires_grad and not isinstance(seen, nn.Parameter)
        if name in ("conv2d", "linear"):
            # A fixed filter, such as a blur, is still preprocessing.
            is_first = self._before_first_layer and isinstance(weight, nn.Parameter)
            self._before_first_layer &= not is_first
            is_image = seen.ndim == 4 and seen.shape[:2] == self._images.shape[:2]
            if (is_first or is_image) and (self._skips or (is_loose and seen.shape not in self._exported)):
                return _rescaling_of(self._like(seen), seen)
        # An attribute, such as the shape, is read from a tensor and not computed from it.
        if is_loose and seen.shape in self._exported and not _is_attribute(name):
            return _rescaling_of(self._exported.pop(seen.shape), seen)
        return seen

    def _like(self, seen: Tensor) -> Tensor | None:
        """The images in the shape of a first layer's input."""
        images = self._images
        if seen.ndim == 4 and len(seen) == len(images):
            images = images if seen.shape[1] == images.shape[1] else images.mean(1, keepdim=True)
            return F.interpolate(images, seen.shape[2:], mode="bilinear").expand_as(seen)
        return images.reshape(seen.shape) if seen.numel() == images.numel() else None


def _is_attribute(name: str) -> bool:
    return name in ("size", "dim", "len", "numel") or not callable(getattr(Tensor, name, print))


def _step_slope(gap: Tensor) -> Tensor:
    """The slope of a sigmoid that stands in for a step from 0 to 1."""
    width = _STEP_WIDTH * typical_size(gap)
    step = (gap.detach() / width).sigmoid()
    return step * (1 - step) / width


def _rescaling_of(source: Tensor | None, seen: Tensor) -> Tensor:
    if source is None:
        return seen
    source = source.to(seen.device)
    # By channel, for an image, since each has its own normalisation.
    dims = (2, 3) if seen.ndim == 4 else tuple(range(1, seen.ndim))
    spread, before = (values.detach().float().std(dims, correction=0, keepdim=True) for values in (seen, source))
    return with_gradient_of(source * (spread / before).nan_to_num(1.0, 1.0).clamp_min(1e-3), seen)
