"""A model's BatchNorm layers: moving them to other images, and giving them a second set."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from traso.data.images import Images
from traso.models.copying import copy_model
from traso.runtime import Runtime

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm
_IMAGES = 256
# Of the logits' length. Rounding on a GPU stays well under it.
_TOLERANCE = 0.02


def with_own_batchnorm[M: nn.Module](model: M) -> M:
    """A copy that shares every weight with the model, but for those of BatchNorm, and has its own statistics."""
    copy = copy_model(model)
    for own, shared in zip(copy.modules(), model.modules(), strict=True):
        if not isinstance(own, BatchNorm):
            for name, weight in shared.named_parameters(recurse=False):
                setattr(own, name, weight)
    return copy


@torch.no_grad()
def adopt_statistics(model: nn.Module, images: Images, runtime: Runtime) -> None:
    """Give each BatchNorm layer the statistics of these images, and the scale and shift that keep what it computes.

    Training normalises by each batch, which would otherwise change every feature of the model at its first step.
    """
    if not any(map(_can_adopt, model.modules())):
        return
    trial, moments = copy_model(model).eval(), defaultdict[nn.Module, list[Tensor]](list)
    for layer in filter(_can_adopt, trial.modules()):
        layer.register_forward_pre_hook(lambda own, inputs: moments[own].extend(map(_moments, inputs)))
    for block in images.sample(_IMAGES, seed=0).blocks(runtime.batch_size):
        before = trial(pixels := block.read(runtime.device))
    for layer, found in moments.items():
        if found:
            count, total, squares = torch.stack(found).sum(0)
            _restate(layer, total / count, (squares / count - (total / count) ** 2).clamp_min(0))
    # A subclass may use its weights in another way.
    if (trial(pixels) - before).norm() <= _TOLERANCE * before.norm():
        model.load_state_dict(trial.state_dict())


def _can_adopt(layer: nn.Module) -> bool:
    learning = [weight for weight in layer.parameters(recurse=False) if weight.requires_grad]
    return isinstance(layer, BatchNorm) and layer.track_running_stats and len(learning) == 2


def _moments(features: Tensor) -> Tensor:
    """Each channel's count, sum, and sum of squares."""
    channels = features.transpose(0, 1).flatten(1)
    variance, mean = (own.cpu().double() for own in torch.var_mean(channels, 1, correction=0))
    return channels.shape[1] * torch.stack([torch.ones_like(mean), mean, variance + mean**2])


def _restate(layer: Any, mean: Tensor, variance: Tensor) -> None:
    mean, variance = (own.float().to(layer.weight) for own in (mean, variance))
    slope = layer.weight / (layer.running_var + layer.eps).sqrt()
    layer.bias += slope * (mean - layer.running_mean)
    layer.weight.copy_(slope * (variance + layer.eps).sqrt())
    layer.running_mean.copy_(mean)
    layer.running_var.copy_(variance)
