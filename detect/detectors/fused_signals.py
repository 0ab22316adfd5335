"""What the fused detector measures, in two groups."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.attacks.losses import pick
from traso.detect.detectors.distance import kl_divergence
from traso.detect.detectors.nss import luma, scene_statistics
from traso.detect.detectors.view import View
from traso.detect.transforms.table import Transform

# The most useful first, so that a limit on passes drops the others.
TRANSFORMS = (
    "flip:horizontal", "smooth:median:2", "translate:down:1", "rotate:-5", "translate:right:1", "bit-depth:4",
    "scale:1.1", "shear:horizontal:0.1", "scale:1.3", "noise:gaussian:0.02", "smooth:median:3", "compress:0.3",
    "bit-depth:7", "smooth:gaussian:3", "translate:up:4",
)  # fmt: skip
_LEVEL = 1 / 255


def behaviour(view: View, transforms: Sequence[str]) -> Tensor:
    """Measure how confident the model is, and what each transformation does to that."""
    logits = _finite(view.logits)
    margin = view.margin(logits)
    top, runner_up = logits.topk(2).indices.T
    signals = [margin, (margin + 1e-3).log(), *(pick(logits, own) - logits.mean(1) for own in (top, runner_up))]
    moved = [_finite(view.model(Transform.parse(spec)(view.images))) for spec in transforms]
    for other in moved:
        shift = (other - logits).square().mean(1)
        signals += [(kl_divergence(logits, other) + 1e-30).log(), view.margin(other) - margin, (shift + 1e-6).log()]
    if moved:
        mean = torch.stack(moved).mean(0)
        signals += [view.margin(mean), pick(mean - logits, runner_up), pick(mean - logits, top)]
    return torch.stack(signals, 1)


def appearance(view: View) -> Tensor:
    """Measure scene statistics, and the fine grain in brightness and in colour. Photographs have little."""
    images = view.images.cpu().double()
    if min(images.shape[2:]) <= 2:
        return scene_statistics(images)
    planes = [luma(images), images - luma(images)] if images.shape[1] > 1 else [images]
    signals = []
    for plane in planes:
        for grain in (plane.diff(dim=2).diff(dim=3), plane.diff(2, dim=2).diff(2, dim=3)):
            local = F.avg_pool2d(grain.square().mean(1, keepdim=True), min(3, *grain.shape[2:]), 1)
            # Rounding to 8 bits leaves this much grain in any file.
            levels = (local + _LEVEL**2).log().flatten(1)
            signals += [levels.mean(1), -(-levels).logsumexp(1), levels.logsumexp(1)]
    return torch.cat([scene_statistics(images), *(signal[:, None] for signal in signals)], 1)


def _finite(logits: Tensor) -> Tensor:
    """Replace the −∞ with which a model may rule a class out."""
    return torch.where(logits.isneginf(), logits.amax(1, keepdim=True) - 100, logits)
