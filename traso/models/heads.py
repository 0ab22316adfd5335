"""A model's last layer, replaced for other classes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from traso.data.images import Images
from traso.errors import InputError
from traso.models.classifier import Classifier
from traso.models.copying import copy_model
from traso.models.pairing import count_outputs
from traso.seeds import seeded


def replace_head(network: nn.Module, name: str, outputs: int) -> None:
    old = network.get_submodule(name)
    new: nn.Module
    if isinstance(old, nn.Linear):
        new = nn.Linear(old.in_features, outputs, old.bias is not None)
    elif isinstance(old, nn.Conv2d):
        sizes: Any = (old.kernel_size, old.stride, old.padding, old.dilation)
        new = nn.Conv2d(old.in_channels, outputs, *sizes, bias=old.bias is not None)  # type: ignore[misc]
    else:
        raise InputError(f"The model's head, {name}, is neither a linear layer nor a convolution.")
    network.set_submodule(name, new)


def with_new_head(model: Classifier, classes: tuple[str, ...], sample: Tensor, seed: int) -> Classifier:
    """A copy in which the last layer that runs has an output for each of `classes`, and random weights."""
    network, ran = copy_model(model.network), list[nn.Module]()
    names = {layer: name for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: ran.append(layer)), torch.no_grad():
        Classifier(network, model.card)(sample.clone())
    head = next((names[layer] for layer in reversed(ran) if layer in names), "")
    if head:
        with seeded(seed, "head"):
            replace_head(network, head, len(classes))
    adapted = Classifier(network, replace(model.card, classes=classes, head=head, class_order=None, reading=None))
    try:
        fits = count_outputs(adapted, Images.of(sample), len(classes)) == len(classes)
    except InputError:
        fits = False
    if not (head and fits):
        raise InputError(
            f"Cannot give this model {len(classes)} outputs, since they do not come from one last layer. "
            "Import it with a head of that size."
        )
    return adapted
