"""Gradients from before the sigmoid, tanh or softmax that ends a model, and saturates where it is confident."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from traso.runtime.softening import Operation, operation_name

# This also allows for the floor that models put under their probabilities.
_ROUNDING = 1e-4


class Squashing(TorchFunctionMode):
    """Notes what goes into each such function during a forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: list[Tensor] = []

    def __torch_function__(
        self, function: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if operation_name(function) in ("sigmoid", "tanh", "softmax") and args and args[0].shape[2:].numel() == 1:
            self._inputs.append(args[0].clone())
        return function(*args, **(kwargs or {}))

    def scores(self, logits: Tensor) -> Tensor | None:
        """The scores before the last one. Where several have that shape, they are an ensemble's members."""
        found = [own.reshape(len(logits), -1).float() for own in self._inputs if own.shape[:1] == logits.shape[:1]]
        found = [F.pad(own, (1, 0)) if own.shape[1] == 1 else own for own in found]
        found = [own for own in found if own.shape == logits.shape and own.requires_grad]
        return found[0] if len(found) == 1 else None

    def explains(self, logits: Tensor) -> bool:
        """Whether the model ends in that function, as its output is read, and does not just have one as a gate."""
        if (scores := self.scores(logits)) is None:
            return False
        endings = [(own, scores.sigmoid()) for own in (logits, logits.sigmoid())]
        endings += [(logits, scores.tanh()), (logits.exp(), scores.softmax(1))]
        return any(torch.allclose(*pair, rtol=0, atol=_ROUNDING) for pair in endings)

    def skipped(self, logits: Tensor) -> Tensor:
        """The same logits, with the gradient that a loss would have had on the scores."""
        scores = self.scores(logits)
        return logits if scores is None else _FromScores.apply(scores, logits.detach())


class _FromScores(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, logits: Tensor) -> Tensor:
        context.scores = scores.detach()
        return logits.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Squashed, all rivals look alike to a loss. So what it raises, and what it lowers, is shared by the scores."""
        parts = [
            context.scores.masked_fill(part == 0, -torch.inf).softmax(1).nan_to_num() * part.sum(1, keepdim=True)
            for part in (gradient.clamp_min(0), gradient.clamp_max(0))
        ]
        return parts[0] + parts[1], None
