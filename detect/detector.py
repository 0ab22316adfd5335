"""A fitted method with its thresholds."""

from contextlib import nullcontext
from dataclasses import dataclass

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

    @property
    def layers(self) -> list[str]:
        return layers_of(self.scorer)

    def score(self, view: View) -> Tensor:
        """NaN where the model's logits are, whatever the method says: such an image is never benign."""
        with blame_input(f"{self.method.name} failed") if self.method.source else nullcontext():
            scores = self.scorer.score(view)
        if not torch.is_tensor(scores) or scores.shape != view.images.shape[:1]:
            raise InputError(f"score() of {self.method.name} must return a tensor with one value for each image.")
        return scores.cpu().double().masked_fill(view.logits.isnan().any(1), torch.nan)

    def scores(self, runtime: Runtime, images: Tensor, logits: Tensor | None = None) -> Tensor:
        return measure(runtime, self.score, images, self.layers, logits)

    def __str__(self) -> str:
        transform = None if self.method.source else getattr(self.scorer, "transform", None)
        return self.method.name + (f", {transform}" if transform else "")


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
