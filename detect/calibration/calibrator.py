"""The one calibrator: from a method and clean images to a detector whose false-positive rate is known."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.data.splits import split_size_for
from traso.detect.calibration.fitting import Fitting
from traso.detect.calibration.guarantee import images_needed, tail_count
from traso.detect.calibration.thresholds import Thresholds, best_share, cuts_by_score
from traso.detect.detector import Detector, Fitted
from traso.detect.detectors.methods import DetectionMethod
from traso.detect.detectors.scorer import Scorer, allows_variation, is_two_sided, restore, split_state
from traso.detect.detectors.selection import CLEAN_IMAGES, EXAMPLES, LOWER_SHARES
from traso.detect.transforms.variations import VARIATIONS, vary
from traso.errors import InputError, blame_input, check_choice
from traso.models.examination import Examination
from traso.runtime import Runtime
from traso.runtime.collecting import Collected
from traso.seeds import seeded

CRITERIA = ("fpr", "score")
_CHECKED = 8
# Pixel values under each harmless change. Fewer images cost no part of the guarantee: the threshold is only higher.
_VARIED_VALUES, _FEWEST_VARIED, _MOST_VARIED = 1 << 24, 300, 3000
_VARIED_TAIL = 8  # the scores that a tail should hold at least, however low the rate


@dataclass(frozen=True)
class Calibration:
    """A fitted method's scores of clean images, from which thresholds for any false-positive rate follow."""

    fitted: Fitted
    source_index: Tensor  # of the calibration images
    scores: Tensor  # theirs, in the same order
    shape: tuple[int, ...]
    seen_keys: Tensor
    examination: Examination | None = None
    kept_out: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))  # see `Parts`
    varied: Mapping[str, Tensor] = field(default_factory=dict)  # scores of a sample, after each harmless change

    def detector(self, fpr: float = 0.05, criterion: str = "fpr") -> Detector:
        two_sided, clean = is_two_sided(self.fitted.scorer), self.fitted.fit_scores.get("clean")
        families = {name: scores for name, scores in self.fitted.fit_scores.items() if name != "clean"}
        if check_choice(criterion, CRITERIA, "criterion") == "score":
            assert clean is not None
            thresholds = Thresholds.at(self.scores, *cuts_by_score(clean, families, two_sided=two_sided))
            thresholds = replace(thresholds, varied=self.varied)
        else:
            count = checked_tail_count(len(self.scores), fpr, two_sided, len(self.seen_keys) > 0)
            share = 0.5 if two_sided else 0.0
            if two_sided and clean is not None:
                share = best_share(clean, list(families.values()), LOWER_SHARES, count / len(self.scores))[0]
            thresholds = Thresholds.place(self.scores, count, share).widened(self._under_changes(fpr, share))
        if not max(thresholds.lower, float(thresholds.reference[0])) < thresholds.upper < math.inf:
            raise InputError(
                f"With {self.fitted}, the scores of clean images are all alike or not finite. "
                "Try another `transform` or `method`, and check the model."
            )
        return self.with_thresholds(thresholds)

    def _under_changes(self, fpr: float, lower_share: float) -> dict[str, Thresholds]:
        found = {}
        for kind, scores in self.varied.items():
            if (count := tail_count(len(scores), fpr)) < 1 + bool(lower_share):
                raise InputError(
                    f"This detector scored {len(scores)} images under each harmless change, too few for a "
                    f"false-positive rate of {fpr:g}. Name its `method` in place of the detector."
                )
            found[kind] = Thresholds.place(scores, count, lower_share)
        return found

    def with_thresholds(self, thresholds: Thresholds) -> Detector:
        seen = torch.cat([self.seen_keys, self.kept_out]).unique()
        return Detector(self.fitted, thresholds, self.shape, seen, self.examination)


def checked_tail_count(images: int, fpr: float, two_sided: bool, all_given: bool = False) -> int:
    """How many scores the tails may take. `all_given`: the images are the user's, and no part of a test split."""
    count, tails = tail_count(images, fpr), 1 + two_sided
    if count < tails:
        needed = images_needed(tails, fpr)
        in_all = f"They are a part of the test images, so give about {split_size_for(needed, 'calibration')} of those"
        fix = "Give more" if all_given else in_all
        raise InputError(
            f"A false-positive rate of {fpr:g} needs {needed} calibration images, and there are {images}, "
            f"with near-copies counted once. {fix}, or raise `fpr`."
        )
    return count


def fit(
    method: DetectionMethod, fitting: Fitting, settings: Mapping[str, Any] | None = None, criterion: str = "fpr"
) -> Fitted:
    """Fit a method. One that can be stored goes through its stored form, so it scores as it will once loaded."""
    scorer = method.new(settings)
    if any(map(callable, (settings or {}).values())):
        # With a user's function in it, even a built-in method is the user's object.
        method = replace(method, given=scorer)
    with blame_input(f"Cannot fit {method.name}"), seeded(fitting.seed, "fit"):
        scorer.fit(fitting)
    fitted = Fitted(method, restore(method.new(), *split_state(vars(scorer))) if method.given is None else scorer)
    scores = _fit_scores(fitted, fitting, criterion)
    return replace(fitted, keys=fitting.keys_used, attacks=list(fitting.attacks_used), fit_scores=scores)


def _fit_scores(fitted: Fitted, fitting: Fitting, criterion: str) -> dict[str, Tensor]:
    """Score the fit part, if there are two tails and examples at hand to split them by, or the criterion needs it."""
    if criterion == "fpr" and not (is_two_sided(fitted.scorer) and fitting.has_examples):
        return {}
    groups = {name: family.images[:EXAMPLES] for name, family in fitting.examples.items()}
    groups = {"clean": fitting.images[:CLEAN_IMAGES], **groups}
    return {name: fitted.scores(fitting.runtime, images) for name, images in groups.items()}


def varied_count(scorer: Scorer, images: Images, fpr: float) -> int:
    """How many calibration images are also scored under each harmless change. Large ones are costly."""
    if not allows_variation(scorer):
        return 0
    affordable = min(max(_VARIED_VALUES // math.prod(images.shape), _FEWEST_VARIED), _MOST_VARIED)
    return min(max(affordable, images_needed(_VARIED_TAIL, fpr)), len(images))


def calibrate(
    runtime: Runtime,
    fitted: Fitted,
    images: Images,
    fpr: float = 0.05,
    *,
    from_outside: bool = False,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Calibration:
    """Score clean images that nothing was fitted on, and of which no two are near-copies."""
    sample = images.sample(varied_count(fitted.scorer, images, fpr), seed)
    found, changed, done = Collected(len(images)), Collected(len(sample)), 0
    total = len(images) + len(VARIATIONS) * len(sample)
    for block in images.blocks(runtime.block_size):
        found.add({"scores": fitted.scores(runtime, block.read(runtime.device))})
        progress("calibrating", done := done + len(block), total)
    for block in sample.blocks(runtime.block_size):
        pixels = block.read(runtime.device)
        changed.add({kind: fitted.scores(runtime, vary(pixels, kind, seed)) for kind in VARIATIONS})
        progress("calibrating", done := done + len(VARIATIONS) * len(block), total)
    if fitted.method.source or fitted.method.given is not None:
        _check_independence(runtime, fitted, images, found["scores"])
    seen = images.keys if from_outside else images.keys[:0]
    examination = runtime.model.examination
    return Calibration(fitted, images.index, found["scores"], images.shape, seen, examination, varied=dict(changed))


def _check_independence(runtime: Runtime, fitted: Fitted, images: Images, scores: Tensor) -> None:
    """Refuse a score that depends on its batch or on chance, since it has no guaranteed rate."""
    alone = torch.cat([fitted.scores(runtime, image.read(runtime.device)) for image in images[:_CHECKED].blocks(1)])
    spread = float(scores.nan_to_num(0, 0, 0).std())
    if not torch.allclose(alone, scores[:_CHECKED], 1e-2, 1e-2 * spread, equal_nan=True):
        raise InputError(f"{fitted} gives an image another score alone than in a batch. Score each image by itself.")
