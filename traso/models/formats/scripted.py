"""TorchScript programs."""

from collections.abc import Sequence

import torch
from torch import nn

from traso.errors import suppress_failure
from traso.models.formats.free_batch import same_scores
from traso.models.probe import probe_images, usual_shapes
from traso.torch_internals.layering import with_layers
from traso.torch_internals.torchscript import unscripted


@torch.no_grad()
def scripted_network(script: nn.Module, shape: Sequence[int] | None) -> nn.Module:
    """An ordinary module that answers as the script does, which is quicker to attack; or else the script itself."""
    for own in [shape] if shape else usual_shapes():
        with suppress_failure():
            expected = script(images := probe_images(own)[:2])
            break
    else:
        return script
    with suppress_failure():
        network = with_layers(unscripted(script), images)
        if same_scores(network(images), expected, len(images)):
            return network
    return script
