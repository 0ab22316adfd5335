"""TorchScript programs."""

from collections.abc import Sequence

import torch
from torch import nn

from traso.errors import is_out_of_memory, suppress_failure
from traso.models.formats.free_batch import same_scores
from traso.models.probe import probe_images, usual_shapes
from traso.torch_internals.layering import TrainingModeError, with_layers
from traso.torch_internals.torchscript import unscripted


@torch.no_grad()
def scripted_network(script: nn.Module, shape: Sequence[int] | None) -> nn.Module:
    """An ordinary module that answers as the script does, which is quicker to attack; or else the script itself."""
    # A resize says nothing of the channels.
    for own in [shape, (1, *shape[1:])] if shape else usual_shapes():
        with suppress_failure():
            expected = script(images := probe_images(own)[:2])
            break
    else:
        return script
    try:
        network = with_layers(unscripted(script), images)
        return network if same_scores(network(images), expected, len(images)) else script
    except Exception as error:
        if isinstance(error, TrainingModeError) or is_out_of_memory(error):
            raise
        return script
