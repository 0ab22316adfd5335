"""A verdict for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.detect.detector import Detector, Fitted
from traso.detect.view import View, measure
from traso.errors import InputError
from traso.models.outputs import predict
from traso.runtime import Runtime

# These methods' scores say how fragile an image is. Any other's says only how suspect.
_OF_FRAGILITY = ("dual", "single", "margin")


@dataclass(frozen=True)
class Verdicts:
    source_index: Tensor
    distance: Tensor  # the method's score
    prediction: Tensor
    side: Tensor  # a key of `side_names`
    p_value: Tensor

    @property
    def flagged(self) -> Tensor:
        return self.side != 0


def side_names(detector: Detector) -> dict[int, str]:
    if detector.fitted.method.name in _OF_FRAGILITY:
        return {-1: "too robust", 0: "benign", 1: "too fragile"}
    return {-1: "score too low", 0: "benign", 1: "suspect"}


def score_and_predict(runtime: Runtime, fitted: Fitted, pixels: Tensor) -> tuple[Tensor, Tensor]:
    def both(view: View) -> Tensor:
        return torch.stack([fitted.score(view), predict(view.logits).double()], 1)

    scores, predictions = measure(runtime, both, pixels, fitted.layers).T.contiguous()
    return scores, predictions.long()


def check_shape(detector: Detector, images: Images) -> None:
    if (shape := tuple(images[:1].read().shape[1:])) != detector.shape:
        raise InputError(
            f"The detector was calibrated on images of shape {detector.shape}, but these are {shape}. "
            "Calibrate one for them."
        )


def detect(runtime: Runtime, detector: Detector, images: Images, progress: Progress = no_progress) -> Verdicts:
    check_shape(detector, images)
    scores, predictions, done = [], [], 0
    for block in images.blocks(runtime.block_size):
        pixels = block.read(runtime.device)
        score, prediction = score_and_predict(runtime, detector.fitted, pixels)
        scores.append(detector.settled(runtime, pixels, score))
        predictions.append(prediction)
        progress("detecting", done := done + len(block), len(images))
    found, thresholds = torch.cat(scores), detector.thresholds
    return Verdicts(images.index, found, torch.cat(predictions), thresholds.side(found), thresholds.p_values(found))
