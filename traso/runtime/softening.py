"""A softened backward pass: units that are dead, saturated or outvoted in a maximum still pass some gradient.

The forward pass stays exact. Operations are met as they run, so a model need not be traceable or built from modules.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

Operation = Callable[..., Any]
_RECTIFIERS = {"relu", "celu", "elu", "gelu", "hardswish", "mish", "silu", "softplus"}
_ELEMENTWISE = {"abs", "clamp", "clamp_max", "clamp_min", "clip", "erf", "hardshrink", "hardsigmoid", "hardtanh"}
_ELEMENTWISE |= {"leaky_relu", "maximum", "minimum", "prelu", "relu6", "selu", "sigmoid", "softshrink", "softsign"}
_ELEMENTWISE |= {"tanh", "threshold"}
# Below this temperature only ReLUs are softened: the rest would hardly differ, and cost more.
_WARM = 0.05
# exp() of minus this is still a normal number in float32 and bfloat16.
_EXPONENT_RANGE = 60


def operation_name(function: Operation) -> str:
    """One name for a function, a method, an operator, an attribute and their in-place forms."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
    return name.partition(".")[0].strip("_")


def with_slope(z: Tensor, slope: Tensor | float, exact: Callable[[], Tensor]) -> Tensor:
    """What `exact` makes of z, in place or not, with `slope` as its derivative."""
    return _WithSlope.apply(z, slope, exact)


def with_gradient_of(soft: Tensor, exact: Tensor) -> Tensor:
    return exact.detach() + (soft - soft.detach()).to(exact.dtype)


def typical_size(z: Tensor) -> Tensor:
    """The mean absolute value for each image."""
    return z.detach().abs().mean(tuple(range(1, z.ndim)), keepdim=True).clamp_min(1e-30)


def rectifier_slope(z: Tensor, temperature: float) -> Tensor:
    return (z.detach() / (temperature * typical_size(z))).sigmoid_()


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, z: Tensor, slope: Tensor | float, exact: Callable[[], Tensor]) -> Tensor:
        context.slope, result = slope, exact()
        if result is z:
            context.mark_dirty(z)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.slope, None, None


class Rewriting(TorchFunctionMode):
    """Changes the backward pass of operations as they run."""

    def __torch_function__(
        self, function: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Activations are kept, since gradient checkpointing would compute them again without these changes.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return self.run(operation_name(function), function, args, kwargs or {})

    def run(self, name: str, function: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Softening(Rewriting):
    """Each derivative is smoothed over `temperature` times the typical size of that operation's input."""

    def __init__(self, temperature: float, *, softmax_only: bool = False) -> None:
        super().__init__()
        self._temperature, self._rules = temperature, _SOFTMAX_RULES if softmax_only else _RULES

    def run(self, name: str, function: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rule = self._rules.get(name) if name == "relu" or self._temperature > _WARM else None
        if rule is None or not torch.is_grad_enabled() or not _has_one_variable(args, kwargs):
            return function(*args, **kwargs)
        return rule(_Call(function, args[1:], kwargs), args[0], self._temperature)


class _Call:
    """An operation with all its arguments but the first."""

    def __init__(self, function: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def __call__(self, z: Tensor) -> Any:
        return self.function(z, *self.args, **self.kwargs)

    def arguments(self, *names: str) -> dict[str, Any]:
        """Its arguments by name, given the names of the positional ones."""
        return dict(zip(names, self.args, strict=False)) | self.kwargs


def _has_one_variable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    variable = [getattr(value, "requires_grad", False) for value in (*args, *kwargs.values())]
    return bool(args) and variable[0] and not any(variable[1:])


def _rectifier(call: _Call, z: Tensor, temperature: float) -> Tensor:
    return with_slope(z, rectifier_slope(z, temperature), partial(call, z))


def _secant(call: _Call, z: Tensor, temperature: float) -> Tensor:
    centre, width = z.detach().float(), 2 * temperature * typical_size(z).float()
    slope = (call(centre + width) - call(centre - width)) / (2 * width)
    return with_slope(z, slope.to(z.dtype), partial(call, z))


def _log(call: _Call, z: Tensor, temperature: float) -> Tensor:
    """Keeps one tiny probability from drowning the gradients of all others."""
    return with_slope(z, 1 / (z.detach() + temperature * typical_size(z)), partial(call, z))


def _heated(call: _Call, z: Tensor, temperature: float) -> Tensor:
    """Soften softmax and its kin. The members of an averaged ensemble then count alike, however sure each is."""
    heat = 1 + temperature * typical_size(z.detach().nan_to_num(neginf=0.0))
    return with_gradient_of(call(with_slope(z, 1.0, lambda: z / heat)), call(z.detach()))


def _max_pool(call: _Call, z: Tensor, temperature: float) -> Any:
    given = call.arguments("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    if given.get("dilation", 1) not in (1, (1, 1), [1, 1]) or given.get("return_indices"):
        return call(z)
    window = {key: given[key] for key in ("kernel_size", "stride", "padding", "ceil_mode") if key in given}
    return _soft_maximum(partial(F.avg_pool2d, **window), call, z, temperature)


def _adaptive_max_pool(call: _Call, z: Tensor, temperature: float) -> Any:
    size = call.arguments("output_size")["output_size"]
    return _soft_maximum(partial(F.adaptive_avg_pool2d, output_size=size), call, z, temperature)


def _soft_maximum(average: Callable[[Tensor], Tensor], call: _Call, z: Tensor, temperature: float) -> Tensor:
    top = z.detach().amax(tuple(range(1, z.ndim)), keepdim=True)
    width = (temperature * typical_size(z)).maximum(top.abs() / _EXPONENT_RANGE)
    weights = ((z.detach() - top) / width).clamp_min_(-_EXPONENT_RANGE).exp_()
    return with_gradient_of(average(z * weights) / average(weights), call(z.detach()))


def _maximum_along(call: _Call, z: Tensor, temperature: float) -> Any:
    given = call.arguments("dim", "keepdim")
    if torch.is_tensor(given.get("dim")):
        return _secant(call, z, temperature)
    if "dim" not in given:
        return call(z)
    exact, heat = call(z.detach()), temperature * typical_size(z)
    soft = with_slope(z, 1.0, lambda: z / heat).logsumexp(given["dim"], given.get("keepdim", False))
    if torch.is_tensor(exact):
        return with_gradient_of(soft, exact)
    return type(exact)((with_gradient_of(soft, exact.values), exact.indices))


_Rules = dict[str, Callable[[_Call, Tensor, float], Any]]
_SOFTMAX_RULES: _Rules = {"log": _log, **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _heated)}
_RULES: _Rules = {
    **_SOFTMAX_RULES,
    **dict.fromkeys(_RECTIFIERS, _rectifier),
    **dict.fromkeys(_ELEMENTWISE, _secant),
    "max_pool2d": _max_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    **dict.fromkeys(("amax", "max"), _maximum_along),
}
