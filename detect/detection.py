"""A verdict for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.detect.detector import Detector
from traso.detect.detectors.view import View, measure
from traso.errors import InputError
from traso.models.outputs import predict
from traso.runtime import Runtime
from traso.runtime.collecting import Collected

# These methods' scores say how fragile an image is. Any other's says only how suspect.
_OF_FRAGILITY = ("dual", "single", "margin")
UNREAD = 2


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

    def with_unread(self, unread: Tensor) -> Verdicts:
        """Flag the images that could not be read. `unread` may go on, for images that have no row yet."""
        more = (0, len(unread) - len(self.side))
        blanks = {"distance": torch.nan, "prediction": -1, "side": UNREAD, "p_value": 0.0}
        filled = {key: F.pad(getattr(self, key), more).masked_fill(unread, blank) for key, blank in blanks.items()}
        return Verdicts(F.pad(self.source_index, more, value=-1), **filled)


def side_names(method: str) -> dict[int, str]:
    low, high = ("too robust", "too fragile") if method in _OF_FRAGILITY else ("score too low", "suspect")
    return {-1: low, 0: "benign", 1: high, UNREAD: "error"}


def check_shape(detector: Detector, images: Images) -> None:
    if (shape := images.shape) != detector.shape:
        raise InputError(
            f"The detector was calibrated on images of shape {detector.shape}, but these are {shape}. "
            "Calibrate one for them."
        )


def detect(runtime: Runtime, detector: Detector, images: Images, progress: Progress = no_progress) -> Verdicts:
    """Give each image a verdict. This is the step behind `traso detect` and `Guard`."""
    check_shape(detector, images)
    fitted, thresholds, found, done = detector.fitted, detector.thresholds, Collected(len(images)), 0

    def score_and_predict(view: View) -> Tensor:
        return torch.stack([fitted.score(view), predict(view.logits).double()], 1)

    for block in images.blocks(runtime.block_size):
        pixels = block.read(runtime.device)
        scores, predictions = measure(runtime, score_and_predict, pixels, fitted.layers).T.contiguous()
        scores = detector.settled(runtime, pixels, scores)
        sides, p_values = thresholds.side(scores), thresholds.p_values(scores)
        found.add(vars(Verdicts(block.index, scores, predictions.long(), sides, p_values)))
        progress("detecting", done := done + len(block), len(images))
    return Verdicts(**found)
