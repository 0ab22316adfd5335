"""Whether a faster copy of a model still computes the same thing."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.errors import suppress_failure
from traso.models.outputs import same_logits

Forward = Callable[[Tensor], Tensor]
_FLOAT32_ERROR, _BFLOAT16_ERROR = 1e-4, 0.05
_LEAST_COSINE = 0.9


def input_gradient(values: Tensor, images: Tensor, *, retain_graph: bool = False) -> Tensor:
    """Zero where the model gives no gradient, or none that is finite."""
    if not values.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(values.sum(), images, retain_graph=retain_graph, materialize_grads=True)
    return gradient.nan_to_num(0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Response:
    """A model's logits on a few images, and the gradient of the gap between two of them."""

    images: Tensor
    logits: Tensor
    pair: Tensor
    gradient: Tensor

    @classmethod
    def of(cls, model: Forward, images: Tensor, pair: Tensor | None = None) -> Response:
        with torch.enable_grad():
            images = images.detach().clone().requires_grad_()
            logits = model(images)
            pair = logits.topk(2).indices if pair is None else pair
            gradient = input_gradient(logits.gather(1, pair).diff(), images)
        return cls(images.detach(), logits.detach(), pair, gradient.flatten(1))

    def is_matched_by(self, model: Forward, *, bfloat16: bool) -> bool:
        with suppress_failure(), warnings.catch_warnings(action="ignore"):
            other = Response.of(model, self.images, self.pair)
            cosine = F.cosine_similarity(other.gradient, self.gradient, eps=1e-20)[self.gradient.any(1)]
            close = same_logits(other.logits, self.logits, _BFLOAT16_ERROR if bfloat16 else _FLOAT32_ERROR)
            return close and (len(cosine) == 0 or float(cosine.mean()) >= _LEAST_COSINE)
        return False
