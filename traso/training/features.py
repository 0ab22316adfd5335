"""What the last layer sees of adversarial examples, kept at three epochs so that a report can draw it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.attacks.methods import plan_attacks
from traso.attacks.verify import Block
from traso.data.images import Images
from traso.runtime import Runtime
from traso.threats import Threat

# A picture can tell this many classes apart.
_CLASSES, _WIDEST = 10, 256
# Multiply-adds of one forward pass over the sample.
_WORK, _FEWEST, _MOST = 2e10, 40, 300


def feature_epochs(epochs: int) -> set[int]:
    """The epochs whose features are kept: one early, one midway and the last."""
    return {max(1, epochs // 10), (epochs + 1) // 2, epochs}


def adversarial_features(runtime: Runtime, images: Images, budget: Threat) -> tuple[Tensor, Tensor]:
    """A row for each of a sample's PGD-10 examples, and their labels."""
    commonest = images.labels.bincount().argsort(descending=True, stable=True)[:_CLASSES]
    count = int(min(max(_WORK / max(1, runtime.cost.multiply_adds), _FEWEST), _MOST))
    sample = images[torch.isin(images.labels, commonest)].sample(count, seed=0)
    (attack,) = plan_attacks(["pgd-10"], [budget])
    examples = Block.of(runtime, sample).attack(attack, seed=0, stop_early=False)["images"]
    found = torch.cat([_last_inputs(runtime, examples[rows]) for rows in runtime.batches(len(examples))])
    # On the CPU, since MPS pools only to a size that divides the input's.
    found = F.adaptive_avg_pool1d(found.cpu(), min(found.shape[1], _WIDEST)).nan_to_num()
    return (found / found.abs().max().clamp_min(1e-30)).half(), sample.labels


@torch.no_grad()
def _last_inputs(runtime: Runtime, images: Tensor) -> Tensor:
    """The last layer's inputs, or the logits where that layer is of no known kind."""
    seen: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any) -> None:
        if isinstance(module, nn.Linear | nn.Conv2d) and inputs and len(inputs[0]) == len(images):
            seen[:] = inputs[:1]

    with nn.modules.module.register_module_forward_pre_hook(keep):
        logits = runtime.module(exact=True)(images)
    return (seen[0] if seen else logits).reshape(len(images), -1).float()
