"""A model's hidden layers: which to look at, and what they hold."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.errors import InputError, check_choice, look_up
from traso.models.pooling import pool_to_cells
from traso.runtime import Runtime

_MOST_LAYERS = 5
# A flattened map can be so wide that its covariance would not fit in memory.
_WIDEST = 2048
# A part that holds more of the model's weighted layers than this is looked into.
_LARGEST_PART = 0.4


def find_layers(runtime: Runtime, sample: Tensor, named: Sequence[str] = ()) -> list[str]:
    """The layers that were `named`, or else the outputs of the stem and of the stages, five at most, in order."""
    (twin, modules), ran = runtime.torch_model.with_layers(), list[str]()
    sample = sample[:1] if runtime.torch_model.reading.batches == "one" else sample

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.is_floating_point() and output.shape[:1] == sample.shape[:1]:
            ran.append(name)

    with ExitStack() as hooks, torch.no_grad():
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        twin(sample)
    order = {name: ran.index(name) for name, calls in Counter(ran).items() if calls == 1 and name}
    if unusable := [name for name in named if name in modules and name not in order]:
        raise InputError(f"The layer {unusable[0]} does not run just once and return one tensor. Name another.")
    if named:
        return sorted({check_choice(name, order, "layer") for name in named}, key=order.__getitem__)
    weighted = [name for name in ran if isinstance(modules[name], nn.Conv2d | nn.Linear)]

    def held_by(part: str) -> int:
        return sum(f"{name}.".startswith(f"{part}.") for name in weighted)

    def parts_of(prefix: str) -> list[str]:
        found = []
        for child, _ in modules[prefix].named_children():
            name = f"{prefix}.{child}".lstrip(".")
            too_large = held_by(name) > max(1, _LARGEST_PART * len(weighted)) or weighted[-1].startswith(f"{name}.")
            found += parts_of(name) if name in modules and (too_large or name not in order) else [name]
        return [name for name in found if name in order]

    parts = sorted(parts_of("") if weighted else [], key=order.__getitem__)
    first = next((place for place, name in enumerate(parts) if held_by(name)), len(parts))
    # What goes into a part with weights has been through the normalisation and activation of the one before.
    stages = [name for name, after in zip(parts[first:], parts[first + 1 :], strict=False) if held_by(after)]
    spread = torch.linspace(0, len(stages) - 1, _MOST_LAYERS).round()
    return [name for place, name in enumerate(stages) if place in spread]


def run_with_features(runtime: Runtime, images: Tensor, layers: Sequence[str]) -> tuple[Tensor, list[Tensor]]:
    """The float32 logits, and each layer's output as (images, channels, cells), pooled to 2×2 cells at most."""
    (twin, modules), found = runtime.torch_model.with_layers(layers), {name: list[Tensor]() for name in layers}

    def keep(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        # The model may go on to change its output in place.
        own = output.clone() if output.requires_grad or output.ndim == 2 else output
        found[name].append(_pooled(own, images.shape[2] / images.shape[3]))

    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(look_up(name, modules, "layer").register_forward_hook(partial(keep, name)))
        # The model may get its images one at a time, or a lone one twice.
        logits, features = twin(images), [torch.cat(found[name])[: len(images)] for name in layers]
    # A conversion lends its layers, and its original gives the verdict.
    return runtime.logits(images) if runtime.torch_model.original and not images.requires_grad else logits, features


def _pooled(output: Tensor, aspect: float) -> Tensor:
    if output.ndim == 4:
        # Some models put the channels last. The two axes of space are those with the image's proportions.
        first, last = (abs(math.log(output.shape[axis] / output.shape[axis + 1] / aspect)) for axis in (1, 2))
        maps = output.permute(0, 3, 1, 2) if first + 0.1 < last else output
        return pool_to_cells(maps, min(2, maps.shape[2]), min(2, maps.shape[3])).flatten(2)
    flat = output.mean(1) if output.ndim == 3 else output.reshape(len(output), -1)
    # On the CPU, since MPS pools only to a size that divides the input's.
    return (F.adaptive_avg_pool1d(flat.cpu(), _WIDEST) if flat.shape[1] > _WIDEST else flat)[:, :, None]
