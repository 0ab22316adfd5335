"""Changes to a backward pass that are made on its graph, once the forward pass has run."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from traso.torch_internals import operators_allowed

_Gradients = tuple[Tensor | None, ...]


def keep_finite(logits: Tensor) -> None:
    """Have each node pass on zero for what is not finite, which spares the other paths."""

    def finite(gradients: _Gradients, _: _Gradients) -> _Gradients:
        return tuple(None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0) for gradient in gradients)

    for node in _nodes(logits):
        node.register_hook(finite)


def has_custom_backward(logits: Tensor) -> bool:
    """Whether the model has an autograd.Function, whose backward pass can be anything."""
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in _nodes(logits))


def leaves_of(logits: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from the logits would give a gradient."""
    return {node.variable for node in _nodes(logits) if hasattr(node, "variable")}


def with_soft_scripted_relus(
    model: Callable[[Tensor], Tensor], slope_at: Callable[[Tensor], Tensor], images: Tensor
) -> Tensor:
    """Run TorchScript with softened ReLUs, by the dispatcher. It runs no Python, so `Softening` misses them."""
    if not operators_allowed():
        raise RuntimeError("softening TorchScript takes private operators")
    slopes: dict[int, tuple[Tensor, Tensor]] = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            if function not in (torch.ops.aten.relu.default, torch.ops.aten.relu_.default):
                return function(*args, **(kwargs or {}))
            slope, result = slope_at(args[0]), function(*args)
            # Holding the result keeps its address its own.
            slopes[result.data_ptr()] = result.detach(), slope
            return result

    def soft(slope: Tensor, _: _Gradients, incoming: tuple[Tensor]) -> _Gradients:
        return (incoming[0] * slope,)

    # Optimised, a whole scripted function can become one node.
    with torch.jit.optimized_execution(False), Watch():
        logits = model(images)
    for node in _nodes(logits):
        if node.name() == "ReluBackward0" and (found := slopes.get(node._saved_result.data_ptr())):
            node.register_hook(partial(soft, found[1]))
    return logits


def _nodes(logits: Tensor) -> Iterator[Any]:
    """The nodes of the graph behind the logits."""
    waiting: list[Any] = [logits.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
