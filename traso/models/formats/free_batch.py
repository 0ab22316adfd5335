"""Letting a graph that was made for one size of batch take any."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from traso.errors import suppress_failure
from traso.models.outputs import same_logits
from traso.models.parts import parts_of, possible_scores
from traso.models.probe import probe_images


class OpenReshape(nn.Module):
    """Reshapes as `fixed` did at its first call, but leaves the first axis open."""

    def __init__(self, fixed: Callable[..., Tensor]) -> None:
        super().__init__()
        self.fixed = fixed
        self.shape: list[int] | None = None

    def forward(self, x: Tensor, *arguments: Any) -> Tensor:
        if self.shape is None:
            self.shape = [-1 if axis == 0 else side for axis, side in enumerate(self.fixed(x, *arguments).shape)]
        return x.reshape(self.shape)


class OpenCat(nn.Module):
    """Concatenates, with a constant such as a class token repeated for the batch."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, *tensors: Tensor) -> Tensor:
        return _open_cat(tensors, self.dim)


# Hidden from the tracing that finds a model's BatchNorms, which cannot follow a branch.
@fx.wrap
def _open_cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    if dim % tensors[-1].ndim:
        rows = tensors[-1].shape[0]
        tensors = [own if own.shape[0] == rows else own[:1].expand(rows, *own.shape[1:]) for own in tensors]
    return torch.cat(list(tensors), dim)


class InBatchesOf(nn.Module):
    """Runs a network on batches of its one size, of which the last is filled up."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        filled = images[torch.arange(len(images) + -len(images) % self.size).clamp_max(len(images) - 1)]
        outputs = [parts_of(self.network(batch)) for batch in filled.split(self.size)]
        return {name: torch.cat([own[name] for own in outputs])[: len(images)] for name in outputs[0]}


def for_any_batch(network: nn.Module, opened: Callable[[], nn.Module], size: int, shape: Sequence[int]) -> nn.Module:
    """The first that answers rightly for another size of batch: the network, its `opened` form, or a loop."""
    looping, images = InBatchesOf(network, size), probe_images(shape)[: 2 if size == 3 else 3]
    with torch.no_grad():
        expected = looping(images)
        for make in (lambda: network, opened):
            with suppress_failure():
                # At its own size first, which fixes each reshape.
                InBatchesOf(candidate := make(), size)(images[:1])
                if same_scores(candidate(images), expected, len(images)):
                    return candidate
    # The examination gives a model one image at a time by itself.
    return network if size == 1 else looping


def are_close(scores: Tensor, reference: Tensor) -> bool:
    # With a column of zeros, since a model may give a single score.
    return same_logits(F.pad(scores, (1, 0)), F.pad(reference, (1, 0)), 1e-3)


def same_scores(output: Any, reference: Any, count: int, agree: Callable[[Tensor, Tensor], bool] = are_close) -> bool:
    """Whether two outputs for so many images agree in every part that could be the scores."""
    found, expected = (possible_scores(parts_of(own), count).values() for own in (output, reference))
    are_alike = [own.shape for own in found] == [own.shape for own in expected]
    return are_alike and all(map(agree, found, expected, strict=True))
