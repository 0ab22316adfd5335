"""What a detector sees of a batch of images."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from traso.attacks.losses import margin
from traso.detect.detectors.distance import kl_divergence
from traso.detect.detectors.layers import run_with_features
from traso.detect.transforms.table import logits_under
from traso.runtime import Runtime
from traso.torch_internals.settings import true_float32


class View:
    """What `score` is given. Results are float64 on the CPU, from float32 passes, with gradients if the images have."""

    def __init__(
        self, runtime: Runtime, images: Tensor, layers: Sequence[str] = (), logits: Tensor | None = None
    ) -> None:
        self.runtime, self.images, self._layers, self._known = runtime, images, layers, logits

    def model(self, images: Tensor) -> Tensor:
        """The logits of other images, such as transformed ones."""
        return _exact(self.runtime.module(exact=True)(images) if images.requires_grad else self.runtime.logits(images))

    @cached_property
    def logits(self) -> Tensor:
        if self._known is not None:
            return _exact(self._known)
        return _exact(self._hooked[0]) if self._layers else self.model(self.images)

    @cached_property
    def cells(self) -> list[Tensor]:
        """For each of the detector's layers: (images, channels, cells), pooled to 2×2 cells at most."""
        return [_exact(output) for output in self._hooked[1]] if self._layers else []

    @property
    def features(self) -> list[Tensor]:
        """For each of the detector's layers: (images, channels)."""
        return [output.mean(2) for output in self.cells]

    @property
    def predictions(self) -> Tensor:
        return self.logits.argmax(1)

    def margin(self, logits: Tensor) -> Tensor:
        """The margin, in these logits, of the class that was predicted for the image."""
        return -margin(logits, self.predictions)

    def distance(self, transform: Callable[[Tensor], Tensor]) -> Tensor:
        return kl_divergence(self.logits, logits_under(transform, self.model, self.images))

    @cached_property
    def _hooked(self) -> tuple[Tensor, list[Tensor]]:
        return run_with_features(self.runtime, self.images, self._layers)


@torch.no_grad()
def measure(
    runtime: Runtime,
    function: Callable[[View], Tensor],
    images: Tensor,
    layers: Sequence[str] = (),
    logits: Tensor | None = None,
) -> Tensor:
    """Apply a function of a view, batch by batch. `logits` are the images' own, if they are known."""
    views = (
        View(runtime, images[rows], layers, None if logits is None else logits[rows])
        for rows in runtime.batches(len(images))
    )
    with true_float32(images.device):
        return torch.cat([function(view) for view in views])


def _exact(values: Tensor) -> Tensor:
    return values.cpu().double()
