"""A fitted method with its thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from traso.detect.scorers.methods import Method
from traso.detect.scorers.scorer import Scorer, layers_of
from traso.detect.thresholds import Thresholds
from traso.detect.view import View, measure
from traso.errors import InputError, blame_input
from traso.runtime import Runtime


@dataclass(frozen=True)
class Fitted:
    method: Method
    scorer: Scorer
    keys: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))  # of the images that it learnt from
    attacks: Sequence[str] = ()  # that it learnt from
    # Of "clean" images of the fit part, then of each attack family. Empty where no threshold needs them.
    fit_scores: dict[str, Tensor] = field(default_factory=dict)

    @property
    def layers(self) -> list[str]:
        return layers_of(self.scorer)

    def score(self, view: View) -> Tensor:
        """NaN where the model's logits are, whatever the method says: such an image is never benign."""
        with blame_input(f"The detector {self.method.name} failed"):
            scores = self.scorer.score(view)
        if not torch.is_tensor(scores) or scores.shape != view.images.shape[:1]:
            raise InputError(f"score() of {self.method.name} must return a tensor with one value for each image.")
        return scores.cpu().double().masked_fill(view.logits.isnan().any(1), torch.nan)

    def scores(self, runtime: Runtime, images: Tensor, logits: Tensor | None = None) -> Tensor:
        return measure(runtime, self.score, images, self.layers, logits)

    def __str__(self) -> str:
        details = [getattr(self.scorer, key, None) for key in ("transform", "variant")]
        return ", ".join([self.method.name, *(detail for detail in details if isinstance(detail, str))])


@dataclass(frozen=True)
class Detector:
    fitted: Fitted
    thresholds: Thresholds
    shape: tuple[int, ...]  # of the images that it was calibrated on
    seen_keys: Tensor  # of calibration images from outside the test split

    def scores(self, runtime: Runtime, images: Tensor, logits: Tensor | None = None) -> Tensor:
        return self.settled(runtime, images, self.fitted.scores(runtime, images, logits))

    def settled(self, runtime: Runtime, images: Tensor, scores: Tensor) -> Tensor:
        """Float32 rounds differently in each size of batch, so a close call is made on the image alone."""
        for row in self.thresholds.is_close_call(scores).nonzero().flatten().tolist():
            scores[row] = self.fitted.scores(runtime, images[row : row + 1])[0]
        return scores
