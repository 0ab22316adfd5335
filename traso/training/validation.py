"""The images that choose checkpoints, and a model's score on them."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from traso.attacks.methods import plan_attacks
from traso.attacks.verify import Block
from traso.data.dataset import Dataset
from traso.data.images import Images
from traso.data.splits import hold_out, unseen
from traso.errors import InputError
from traso.models.classifier import Classifier
from traso.models.pairing import images_for
from traso.rates import balanced_rate
from traso.runtime import Runtime
from traso.threats import Threat

_SHARE, _MOST = 0.1, 1000
_TEST_SHARE = 0.2
# Classes count as unequal where the largest has this many times the images of the smallest.
_UNEQUAL = 1.5
_COLLAPSE = 0.15


def training_images(model: nn.Module, data: Dataset | Images, held: Images | None = None) -> tuple[Images, Images]:
    """Return the training and the validation images, which are `held` if given.

    Otherwise the cut is stratified, and the same for every seed. A data set with no split also gives up a test part.
    """
    if isinstance(data, Images):
        images = data
    elif "train" not in data.splits:
        images = images_for(cast(Classifier, model), data)
    else:
        images = images_for(cast(Classifier, model), data, "train")
        held = images_for(cast(Classifier, model), data, "validation") if "validation" in data.splits else held
    if not images.are_labelled or (held and not held.are_labelled):
        raise InputError("This step needs labelled images: class folders, a CSV file, or arrays with labels.")
    if isinstance(data, Dataset) and "train" not in data.splits:
        images = hold_out(images, _TEST_SHARE)[0]
    if held is not None:
        return images, unseen(held, images.keys, "validation").sample(_MOST, seed=0)
    training, validation = hold_out(images, min(_SHARE, _MOST / len(images)))
    if len(training) < 2 or not len(validation):
        raise InputError(f"Cannot train on {len(images)} images: each class needs two at least, one for validation.")
    return training, validation


def are_unequal(labels: Tensor) -> bool:
    counts = labels.unique(return_counts=True)[1]
    return bool(counts.max() > _UNEQUAL * counts.min())


def validate(runtime: Runtime, images: Images, budget: Threat) -> dict[str, float]:
    """Measure clean and PGD-10 accuracy, plain and balanced."""
    (attack,) = plan_attacks(["pgd-10"], [budget])

    def right_and_robust(source: Images) -> tuple[Tensor, Tensor]:
        block = Block.of(runtime, source)
        broken = block.attack(attack, seed=0, stop_early=True)["success"]
        return block.correct.cpu(), (block.correct & ~broken).cpu()

    clean, robust = zip(*runtime.team.share(right_and_robust, runtime.blocks(images)), strict=True)
    return accuracies("clean", torch.cat(clean), images.labels) | accuracies("robust", torch.cat(robust), images.labels)


def accuracies(name: str, hits: Tensor, labels: Tensor) -> dict[str, float]:
    return {
        f"val/{name}_accuracy": float(hits.double().mean()),
        f"val/balanced_{name}_accuracy": balanced_rate(hits, labels),
    }


def collapses(history: Sequence[Mapping[str, float]]) -> list[int]:
    """List the epochs in which PGD-10 accuracy fell by half and by 15 points from its best since the last one."""
    epochs, best = [], 0.0
    for figures in history:
        robust = figures["val/robust_accuracy"]
        if robust < min(best / 2, best - _COLLAPSE):
            epochs.append(int(figures["epoch"]))
            best = robust
        best = max(best, robust)
    return epochs
