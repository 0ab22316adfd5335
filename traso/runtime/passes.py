"""One batch through a frozen model, and back."""

from collections.abc import Callable
from functools import cache

from torch import Tensor
from torch.nn import functional as F

from traso.runtime.agreement import Forward, input_gradient
from traso.runtime.graphs import Recorder, Replayed, is_recording

_SMALLEST = 16
# Recording costs about as much as this many passes, so a size that is used less often is not recorded.
_REHEARSALS = 6


class Passes:
    def __init__(self, twin: Forward) -> None:
        self._twin = twin

    def logits(self, images: Tensor) -> Tensor:
        return self._twin(images)

    def gradient(self, images: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        images = images.detach().requires_grad_()
        logits = self._twin(images)
        return logits.detach(), input_gradient(loss(logits), images)


class GpuPasses(Passes):
    """Pads batches to a few sizes, since cuDNN plans anew for each, and replays those in much use."""

    def __init__(self, twin: Forward, batch_size: int, recorder: Recorder, largest_graph: float) -> None:
        super().__init__(twin)
        self._batch_size, self._largest_graph = batch_size, largest_graph
        self._replayed = cache(lambda function, shape: Replayed(recorder, function, rehearsals=_REHEARSALS))
        self._pending: list[Tensor] = []

    def logits(self, images: Tensor) -> Tensor:
        if is_recording.get():
            return super().logits(images)
        return self._run(super().logits, self._padded(images))[: len(images)].clone()

    def gradient(self, images: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        if is_recording.get():
            return super().gradient(images, loss)
        count = len(images)
        logits = self._run(self._forward, self._padded(images)).clone().requires_grad_()
        logit_gradient = input_gradient(loss(logits[:count]), logits)
        return logits.detach()[:count], self._run(self._backward, logit_gradient)[:count]

    def _run(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        return (self._replayed(function, batch.shape) if len(batch) <= self._largest_graph else function)(batch)

    def _forward(self, images: Tensor) -> Tensor:
        images = images.detach().requires_grad_()
        self._pending = [images, self._twin(images)]
        return self._pending[1].detach()

    def _backward(self, logit_gradient: Tensor) -> Tensor:
        (images, logits), self._pending = self._pending, []
        return input_gradient(logits * logit_gradient, images)

    def _padded(self, images: Tensor) -> Tensor:
        size = min(max(1 << (len(images) - 1).bit_length(), _SMALLEST), self._batch_size)
        return F.pad(images.detach(), (0, 0, 0, 0, 0, 0, 0, size - len(images)))
