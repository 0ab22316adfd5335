"""What the fused detector learns from: clean images and examples, as they are and after harmless changes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.detectors.spectra import by_size
from traso.detect.transforms.variations import VARIATIONS, vary
from traso.models.outputs import predict
from traso.seeds import derive_seed, generator

_SIZES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 6)
# For each family: its attempts for each image and in all, and its variants, each with a multiple of the budget.
# The attacks are short. Their examples look and behave like those of long ones, but for PGD's confidence.
PLANS: dict[str, tuple[int, int, list[tuple[float, dict[str, Any]]]]] = {
    "fgsm": (3, 2400, [(size, {}) for size in _SIZES]),
    "pgd": (1, 1000, [*((size, {"steps": 5}) for size in _SIZES), (1, {"steps": 15})]),
    "cw": (1, 800, [(1, {"steps": 12, "confidence": confidence}) for confidence in (0, 2)]),
    "deepfool": (1, 800, [(1, {"steps": 12, "candidates": 2, "overshoot": more}) for more in (0.02, 0.3)]),
}
# Noise is the change that is most like an attack, so it comes twice.
_KINDS = (*VARIATIONS, "noise")
_CHANGED_IMAGES, _CHANGED_SHARE = 800, 1 / 3


def training_examples(fitting: Fitting, families: Sequence[str] = ()) -> dict[str, Examples]:
    """Its own examples and the given ones, by family. `families` keeps to some."""
    own = {f"own {family}": _own_examples(fitting, family) for family in families or fitting.relevant(PLANS)}
    return own | {family: given for family, given in fitting.given.items() if family in families or not families}


def training_images(fitting: Fitting, examples: Examples, *, variation: bool) -> Iterator[tuple[bool, Examples]]:
    """Yield groups of images, and whether each is adversarial. The first is the fit part itself."""
    clean = Examples(fitting.images, torch.arange(len(fitting.images)))
    yield False, clean
    yield True, examples
    for number, kind in enumerate(_KINDS if variation else ()):
        some = clean[_rows(fitting, min(_worthwhile(fitting), _CHANGED_IMAGES), number)]
        yield False, replace(some, images=vary(some.images, kind, derive_seed(fitting.seed, number)))
    if variation and len(changed := changed_examples(fitting, examples)):
        yield True, changed


def _own_examples(fitting: Fitting, family: str) -> Examples:
    """Make a family's examples. Most are rounded to 8 bits, so that it does not learn to spot unrounded pixels."""
    each, most, variants = PLANS[family]
    rows, parts = _rows(fitting, min(each * _worthwhile(fitting), most), family), []
    runs = [(*variant, rounded) for rounded in (True, False) for variant in variants]
    shares = [*rows[len(rows) // 3 :].tensor_split(len(variants)), *rows[: len(rows) // 3].tensor_split(len(variants))]
    for (size, settings, rounded), own in zip(runs, shares, strict=True):
        budget = replace(fitting.budget.times(size), quantize=rounded and fitting.is_8_bit)
        parts.append(fitting.attack(family, budget, own, **settings))
    return Examples.join(parts)


def changed_examples(fitting: Fitting, examples: Examples) -> Examples:
    """Some of the examples after a harmless change, if they still fool the model. Else a change would hide any."""
    order = torch.randperm(len(examples), generator=generator(fitting.seed, "changed"))
    shares = order[: round(_CHANGED_SHARE * len(order))].tensor_split(len(VARIATIONS))
    images = [vary(examples.images[rows], kind, fitting.seed) for rows, kind in zip(shares, VARIATIONS, strict=True)]
    changed = Examples(torch.cat(images), examples.sources[torch.cat(shares)])
    return changed[predict(fitting.runtime.logits(changed.images)).cpu() != fitting.labels[changed.sources]]


def _worthwhile(fitting: Fitting) -> int:
    """How many images each attack and each change takes. A large one costs more, and shows its grain in more places."""
    return -(-len(fitting.images) // by_size(fitting.images, 1, 1, 3))


def _rows(fitting: Fitting, count: int, purpose: object) -> torch.Tensor:
    """So many rows of the fit part, which repeat only when all have been used."""
    order = torch.randperm(len(fitting.images), generator=generator(fitting.seed, "rows", purpose))
    return order[torch.arange(count) % len(order)]
