"""What a pass costs, counted and not timed, so that every choice made from it is the same in every run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Values in a batch's largest activation. Past this a CPU leaves its cache; below it a GPU idles.
_BATCH_VALUES = {"cpu": 1 << 20, "cuda": 1 << 26, "mps": 1 << 24}
# A weight that is used fewer times than this for each image costs much to lay out.
_HEAVY = 100
# Images from which on the fixed cost of a layer no longer matters.
_ENOUGH = 64
# Multiply-adds in a batch, below which a tiny model spends much of its time between layers.
_BUSY = 2e8
_MAX_BATCH = {"cpu": 512, "cuda": 2048, "mps": 512}
# Multiply-adds in one forward pass over a block, which is the work that a kill can lose.
_BLOCK_WORK = {"cpu": 4e10, "cuda": 4e12, "mps": 4e11}
_BLOCK_VALUES = {"cpu": 1 << 22, "cuda": 1 << 24, "mps": 1 << 22}


@dataclass(frozen=True)
class Cost:
    """The work and the sizes in a pass over one image."""

    multiply_adds: int
    largest_activation: int
    mean_activation: int
    pixels: int
    weights: int

    def batch_size(self, device: torch.device) -> int:
        fitting = _BATCH_VALUES[device.type] / self.largest_activation
        # A small batch loses more to the fixed cost of each layer than it gains from the cache. That cost grows with
        # the weights, which oneDNN lays out anew at each call.
        heavy = device.type == "cpu" and self.weights * _HEAVY > self.multiply_adds
        fitting *= 1 if fitting >= 32 else 4 if heavy else 2
        # In a model of many thin layers, such as a DenseNet, the largest says little about the rest.
        thin = min(2 * _BATCH_VALUES["cpu"] / self.mean_activation, _ENOUGH) if device.type == "cpu" else 0
        busy = min(_BUSY / max(1, self.multiply_adds), 4 * _BATCH_VALUES["cpu"] / self.largest_activation)
        return _power_of_two(max(fitting, thin, busy), 4, _MAX_BATCH[device.type])

    def block_size(self, device: torch.device) -> int:
        """How many images are in work at once: enough to keep batches full as broken ones leave."""
        by_work = max(_BLOCK_WORK[device.type] / max(1, self.multiply_adds), 2 * self.batch_size(device))
        return _power_of_two(min(by_work, _BLOCK_VALUES[device.type] / self.pixels), 8, 4096)


def measure_cost(model: nn.Module, sample: Tensor) -> Cost:
    work, sizes = [0], [sample.numel()]

    def count(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(module, nn.Conv2d | nn.Linear) and torch.is_tensor(output):
            work.append(output.numel() * module.weight[0].numel())
        if torch.is_tensor(output):
            sizes.append(output.numel())

    with nn.modules.module.register_module_forward_hook(count), torch.no_grad():
        model(sample.clone())
    weights = sum(weight.numel() for weight in model.parameters())
    each = [amount // len(sample) for amount in (sum(work), max(sizes), sum(sizes) // len(sizes))]
    return Cost(each[0], each[1], max(1, each[2]), sample[0].numel(), weights)


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(max(1 << max(0, int(value).bit_length() - 1), least), most)
