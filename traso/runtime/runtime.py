"""Running a model on any number of images: in batches, in blocks, and over a team of processes."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from traso.data.images import Images
from traso.errors import InputError
from traso.models.examination import IS_RANDOM
from traso.models.opaque import opaque_part
from traso.models.outputs import Reading
from traso.runtime.devices import RuntimeOptions
from traso.runtime.masking import Gradients
from traso.runtime.model import Model
from traso.runtime.queried_model import QueriedModel
from traso.runtime.surrogate import Surrogate
from traso.runtime.torch_model import TorchModel

# A loss for each row, from a batch's logits and its place among all the rows.
RowLoss = Callable[[Tensor, slice], Tensor]


class Runtime:
    """Every attack, detector and trainer reaches its model through this. A module becomes a `Model`."""

    def __init__(
        self,
        model: nn.Module | Model,
        images: Images,
        options: RuntimeOptions | None = None,
        reading: Reading | None = None,
    ) -> None:
        self.options = options or RuntimeOptions()
        self.model = model if isinstance(model, Model) else _as_model(model, images, self.options, reading)
        self.device, self.classes, self.cost = self.model.device, self.model.classes, self.model.cost
        self.batch_size, self.block_size = self.model.batch_size, self.cost.block_size(self.device)
        self.shape, self.team = images.shape, self.options.team
        if self.model.is_random:
            raise InputError(IS_RANDOM)
        self.check_labels(images.labels)

    def check_labels(self, labels: Tensor, what: str = "labels") -> None:
        if (last := int(labels.max())) >= self.classes:
            raise InputError(f"The {what} reach {last}, but the model has {self.classes} classes, which count from 0.")

    @property
    def torch_model(self) -> TorchModel:
        """The model as a `TorchModel`, for work that needs its layers or weights."""
        if not isinstance(self.model, TorchModel):
            why = f", since {self.gradients.lacking}" if self.gradients.lacking else ""
            raise InputError(f"This needs the model's layers, and it shows none{why}. Give a torch.nn.Module.")
        return self.model

    @property
    def gradients(self) -> Gradients:
        return self.model.gradients

    def module(self, *, exact: bool) -> nn.Module:
        """The model as a module that takes one batch, for code that makes its own passes."""
        return self.model.module(exact=exact)

    def batches(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.batch_size) for start in range(0, count, self.batch_size))

    def blocks(self, images: Images) -> list[Images]:
        """The pieces of a job, small enough that each process of the team gets one."""
        return list(images.blocks(min(self.block_size, math.ceil(len(images) / self.team.size))))

    @torch.no_grad()
    def logits(self, images: Tensor, *, exact: bool = True) -> Tensor:
        parts = [self.model.logits(images[rows], exact=exact) for rows in self.batches(len(images))]
        return torch.cat(parts) if parts else images.new_zeros(0, self.classes)

    @torch.enable_grad()
    def gradient(
        self, images: Tensor, loss: RowLoss, *, exact: bool = False, surrogate: Surrogate | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and each image's gradient of its own loss."""

        def of_batch(rows: slice) -> tuple[Tensor, Tensor]:
            return self.model.gradient(images[rows], lambda own: loss(own, rows), exact=exact, surrogate=surrogate)

        if images.is_cpu and 0 < len(images) <= self.batch_size:
            return of_batch(slice(None))
        logits, gradient = images.new_empty(len(images), self.classes), torch.empty_like(images)
        for rows in self.batches(len(images)):
            logits[rows], gradient[rows] = of_batch(rows)
        return logits, gradient

    def expect(self, gradients: float, batch_size: int | None = None) -> None:
        """Say how many images' gradients a job will take, so that a long job gets a compiled model."""
        self.model.expect(gradients, min(batch_size or self.batch_size, self.batch_size))


def _as_model(module: nn.Module, images: Images, options: RuntimeOptions, reading: Reading | None) -> Model:
    if part := opaque_part(module):
        return QueriedModel(module, part, images, options, reading)
    return TorchModel(module, images, options, reading)
