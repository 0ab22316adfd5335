"""The device for a model, which may use something that a GPU lacks."""

import logging

import torch
from torch import nn

from traso.data.images import Images
from traso.errors import InputError, first_line, is_out_of_memory
from traso.models.examination import output_widths
from traso.runtime.devices import choose_device

log = logging.getLogger(__name__)


def device_for(model: nn.Module, images: Images, name: str) -> torch.device:
    """The device of that name. For "auto" it is the CPU, if the model runs only there."""
    device, cpu = choose_device(name), torch.device("cpu")
    # A model that fails everywhere is no matter of devices, and is refused when it is examined.
    if device == cpu or not (problem := _failure(model, images, device)) or _failure(model, images, cpu):
        return device
    if name != "auto":
        raise InputError(f"The model runs on the CPU, but fails on {name}: {problem}. Use `device` cpu.")
    log.warning("The model runs on the CPU, since it fails on %s: %s.", device.type, problem)
    return cpu


def _failure(model: nn.Module, images: Images, device: torch.device) -> str | None:
    try:
        output_widths(model, images[:2].read(device))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return first_line(error).partition(". ")[0].rstrip(".!")
    return None
