"""A fitted method with its thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from traso.data.images import Images
from traso.detect.calibration.thresholds import Thresholds
from traso.detect.detectors.methods import OF_ONE_TRANSFORM, DetectionMethod
from traso.detect.detectors.scorer import Scorer
from traso.detect.detectors.view import View, measure
from traso.errors import InputError, blame_input
from traso.models.examination import Examination, examine
from traso.models.outputs import Reading
from traso.models.probe import probe_images
from traso.runtime import Runtime


@dataclass(frozen=True)
class Fitted:
    method: DetectionMethod
    scorer: Scorer
    keys: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))  # of the images that it learnt from
    attacks: Sequence[str] = ()  # that it learnt from
    # Of "clean" images of the fit part, then of each attack family. Empty where no threshold needs them.
    fit_scores: dict[str, Tensor] = field(default_factory=dict)

    @property
    def layers(self) -> list[str]:
        return list(getattr(self.scorer, "layers", ()))

    def score(self, view: View) -> Tensor:
        """Score each image. Where the logits are NaN so is the score, since such an image is never benign."""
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
    seen_keys: Tensor  # of calibration images from outside the test split, and near-copies of any that it has seen
    examination: Examination | None = None  # of its model. One from before 0.4.0 has none

    def reading_of(self, model: nn.Module) -> Reading:
        """How the model was read for the thresholds. It is refused if it no longer answers as it did then."""
        if self.examination is None:
            return self._unrecorded_reading(model)
        if not self.examination.holds_for(model):
            raise InputError(
                "The model does not answer as it did when the detector was calibrated, so the guarantee would not "
                "hold. Calibrate a detector for this model."
            )
        return self.examination.reading

    def _unrecorded_reading(self, model: nn.Module) -> Reading:
        """Infer the reading of a detector that recorded none. It took the first part of the output, in batches."""
        reading = examine(model, Images.of(probe_images(self.shape)), output="0").reading
        if reading.batches == "one":
            raise InputError(
                "The model's answer for an image depends on its batch, and this detector was calibrated in batches. "
                "Calibrate it again."
            )
        # Between logits that lie in [0, 1], the KL divergence is at most a half.
        took_logs = self.fitted.method.name in OF_ONE_TRANSFORM and bool(self.thresholds.reference.max() > 0.5)
        if reading.scale == "sigmoids":
            return replace(reading, scale="probabilities" if took_logs else "logits")
        return reading

    def scores(self, runtime: Runtime, images: Tensor, logits: Tensor | None = None) -> Tensor:
        return self.settled(runtime, images, self.fitted.scores(runtime, images, logits))

    def settled(self, runtime: Runtime, images: Tensor, scores: Tensor) -> Tensor:
        """Score each close call again alone, since float32 rounds differently in each size of batch."""
        for row in self.thresholds.is_close_call(scores).nonzero().flatten().tolist():
            scores[row] = self.fitted.scores(runtime, images[row : row + 1])[0]
        return scores
