"""What the fused detector measures of the model: how its answer moves under transformations."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from traso.attacks.losses import margin, pick
from traso.detect.detectors.distance import kl_divergence
from traso.detect.detectors.view import View
from traso.detect.detectors.whitening import whitened_step
from traso.detect.transforms.table import Transform, logits_under

WHITENED, DITHER = "whitened-step", "dither:0.002"
# The most useful first, so that a limit on passes drops the others.
TRANSFORMS = (
    WHITENED, "flip:horizontal", "smooth:median:2", "translate:down:1", "rotate:-5", "translate:right:1",
    "bit-depth:4", "scale:1.1", "shear:horizontal:0.1", "scale:1.3", "noise:gaussian:0.02", "smooth:median:3",
    "compress:0.3", "bit-depth:7", "smooth:gaussian:3", "translate:up:4",
)  # fmt: skip


def moved_logits(
    view: View, images: Tensor, transforms: Sequence[str], whitening: Tensor | None = None
) -> list[Tensor]:
    """The logits of some of a view's images after each transformation. The whitened step needs its filters."""
    fitted = {} if whitening is None else {WHITENED: partial(whitened_step, filters=whitening)}
    return [logits_under(fitted.get(spec) or Transform.parse(spec), view.model, images) for spec in transforms]


def behaviour(logits: Tensor, moved: Sequence[Tensor], least: float = 0) -> Tensor:
    """Measure how confident the model is, and what each transformation does to that.

    A squared shift under `least` hardly moves the KL distance, whose logarithm rounding would otherwise decide.
    """
    predictions, logits, moved = logits.argmax(1), _finite(logits), [_finite(other) for other in moved]

    def lead(values: Tensor) -> Tensor:
        return -margin(values, predictions)

    own, (top, runner_up) = lead(logits), logits.topk(2).indices.T
    signals = [own, (own + 1e-3).log(), *(pick(logits, rank) - logits.mean(1) for rank in (top, runner_up))]
    floor = least * pick(logits.softmax(1), runner_up) + 1e-30
    for other in moved:
        shift = (other - logits).square().mean(1)
        signals += [(kl_divergence(logits, other) + floor).log(), lead(other) - own, (shift + 1e-6).log()]
    if moved:
        mean = torch.stack(moved).mean(0)
        signals += [lead(mean), pick(mean - logits, runner_up), pick(mean - logits, top)]
    return torch.stack(signals, 1)


def _finite(logits: Tensor) -> Tensor:
    """Replace the −∞ with which a model may rule a class out."""
    return torch.where(logits.isneginf(), logits.amax(1, keepdim=True) - 100, logits)
