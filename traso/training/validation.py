"""The images that choose checkpoints, a model's score on them, and the features that a report draws."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
from traso.training.heads import last_inputs

_SHARE, _MOST = 0.1, 1000
# To keep a floor, an accuracy must be known to about a point.
MOST_FOR_A_FLOOR = 2000
_TEST_SHARE = 0.2
# About what an image costs in `validate`, in gradient passes.
VALIDATION_PASSES = 8
# Classes count as unequal where the largest has this many times the images of the smallest.
_UNEQUAL = 1.5
# A picture can tell this many classes apart.
_CLASSES, _WIDEST = 10, 256
# Multiply-adds of one forward pass over the sample.
_WORK, _FEWEST_DRAWN, _MOST_DRAWN = 2e10, 40, 300


def training_images(
    model: nn.Module, data: Dataset | Images, held: Images | None = None, most: int | None = None
) -> tuple[Images, Images]:
    """Return the training and the validation images, which are `held` if given, and so many at `most`.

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
        return images, unseen(held, images.keys, "validation").sample(most or _MOST, seed=0)
    training, validation = hold_out(images, min(_SHARE, (most or _MOST) / len(images)))
    if len(training) < 2 or not len(validation):
        raise InputError(f"Cannot train on {len(images)} images: each class needs two at least, one for validation.")
    return training, validation


def are_unequal(labels: Tensor) -> bool:
    counts = labels.unique(return_counts=True)[1]
    return bool(counts.max() > _UNEQUAL * counts.min())


def is_near_chance(scores: Mapping[str, float], labels: Tensor, margin: float = 0.02) -> bool:
    return scores["val/balanced_clean_accuracy"] <= margin + 1 / len(labels.unique())


def ensemble_passes(pgd_accuracy: float = 0.5) -> float:
    """About what an image costs under the ensemble, in gradient passes. Nearly all go into those that survive."""
    return 20 + 350 * pgd_accuracy


def validate(runtime: Runtime, images: Images, budget: Threat) -> dict[str, float]:
    """Measure clean and PGD-10 accuracy, plain and balanced."""
    attacks = plan_attacks(["pgd-10"], budget.members)

    def right_and_robust(source: Images) -> tuple[Tensor, Tensor]:
        block = Block.of(runtime, source)
        broken = torch.stack([block.attack(one, seed=0, stop_early=True)["success"] for one in attacks]).any(0)
        return block.correct.cpu(), (block.correct & ~broken).cpu()

    clean, robust = zip(*runtime.team.share(right_and_robust, runtime.blocks(images)), strict=True)
    return accuracies("clean", torch.cat(clean), images.labels) | accuracies("robust", torch.cat(robust), images.labels)


def accuracies(name: str, hits: Tensor, labels: Tensor) -> dict[str, float]:
    return {
        f"val/{name}_accuracy": float(hits.double().mean()),
        f"val/balanced_{name}_accuracy": balanced_rate(hits, labels),
    }


def adversarial_features(runtime: Runtime, images: Images, budget: Threat) -> tuple[Tensor, Tensor]:
    """Return what the last layer sees of a sample's PGD-10 examples, and their labels."""
    commonest = images.labels.bincount().argsort(descending=True, stable=True)[:_CLASSES]
    count = int(min(max(_WORK / max(1, runtime.cost.multiply_adds), _FEWEST_DRAWN), _MOST_DRAWN))
    sample = images[torch.isin(images.labels, commonest)].sample(count, seed=0)
    (attack,) = plan_attacks(["pgd-10"], [budget])
    examples = Block.of(runtime, sample).attack(attack, seed=0, stop_early=False)["images"]
    found = torch.cat([last_inputs(runtime, examples[rows]) for rows in runtime.batches(len(examples))])
    # On the CPU, since MPS pools only to a size that divides the input's.
    found = F.adaptive_avg_pool1d(found.cpu(), min(found.shape[1], _WIDEST)).nan_to_num()
    return (found / found.abs().max().clamp_min(1e-30)).half(), sample.labels
