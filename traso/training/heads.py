"""A model's last layer: finding it, reading what it sees, and fitting it to new classes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.data.images import Images
from traso.models.copying import copy_model
from traso.runtime import Runtime

_MOST_IMAGES = 2000
# Scores that were fitted to ones and zeros, times this, are about as sure as they are right.
_TO_LOGITS = 5


def last_layer(model: nn.Module, sample: Tensor) -> nn.Module | None:
    """Find the last convolution or linear layer that runs."""
    trial, ran = copy_model(model).to(sample.device).eval(), list[nn.Module]()
    own = dict(zip(trial.modules(), model.modules(), strict=False))
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: ran.append(layer)), torch.no_grad():
        trial(sample.clone())
    return next((own[layer] for layer in reversed(ran) if isinstance(own.get(layer), nn.Linear | nn.Conv2d)), None)


@torch.no_grad()
def last_inputs(runtime: Runtime, images: Tensor) -> Tensor:
    """Return the last layer's inputs, or the logits where that layer is of no known kind."""
    seen: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any) -> None:
        if isinstance(module, nn.Linear | nn.Conv2d) and inputs and len(inputs[0]) == len(images):
            seen[:] = inputs[:1]

    with nn.modules.module.register_module_forward_pre_hook(keep):
        logits = runtime.module(exact=True)(images)
    return (seen[0] if seen else logits).reshape(len(images), -1).float()


@torch.no_grad()
def fit_head(head: nn.Module | None, runtime: Runtime, images: Images) -> None:
    """Set a linear head by ridge regression on what it sees of a sample, so that its first gradients are no noise."""
    if not (isinstance(head, nn.Linear) and head.out_features == runtime.classes and head.weight.requires_grad):
        return
    sample = images.sample(_MOST_IMAGES, seed=0)
    blocks = [last_inputs(runtime, block.read(runtime.device)) for block in sample.blocks(runtime.batch_size)]
    features = torch.cat(blocks).cpu().double()
    if features.shape[1] != head.in_features or not features.var(0).sum() > 0:
        return
    centred = features - features.mean(0)
    targets, ridge = F.one_hot(sample.labels, runtime.classes).double(), float(centred.square().sum(0).mean())
    # In the dual form, whose size is that of the sample, however many features there are.
    gram = centred @ centred.T + ridge * torch.eye(len(centred), dtype=centred.dtype)
    weight = _TO_LOGITS * centred.T @ torch.linalg.solve(gram, targets)
    head.weight.copy_(weight.T.float())
    if head.bias is not None:
        head.bias.copy_((-features.mean(0) @ weight).float())
