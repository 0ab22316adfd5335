"""A verdict for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.detect.detector import Detector
from traso.detect.distance import measure
from traso.detect.transforms import Transform
from traso.errors import InputError
from traso.models.outputs import predict
from traso.runtime import Runtime

SIDES = {-1: "too robust", 0: "benign", 1: "too fragile"}


@dataclass(frozen=True)
class Verdicts:
    source_index: Tensor
    distance: Tensor
    prediction: Tensor
    side: Tensor  # a key of SIDES

    @property
    def flagged(self) -> Tensor:
        return self.side != 0


def score_images(
    runtime: Runtime, transform: Transform, images: Images, job: str, progress: Progress
) -> tuple[Tensor, Tensor]:
    """Each image's distance and predicted class."""
    distances, predictions, done = [], [], 0
    for block in images.blocks(runtime.block_size):
        pixels = block.read(runtime.device)
        logits = runtime.logits(pixels)
        distances.append(measure(runtime, transform, pixels, logits))
        predictions.append(predict(logits).cpu())
        progress(job, done := done + len(block), len(images))
    return torch.cat(distances), torch.cat(predictions)


def check_shape(detector: Detector, images: Images) -> None:
    if (shape := tuple(images[:1].read().shape[1:])) != detector.shape:
        raise InputError(
            f"The detector was calibrated on images of shape {detector.shape}, but these are {shape}. "
            "Calibrate one for them."
        )


def detect(runtime: Runtime, detector: Detector, images: Images, progress: Progress = no_progress) -> Verdicts:
    check_shape(detector, images)
    distance, prediction = score_images(runtime, detector.transform, images, "detecting", progress)
    return Verdicts(images.index, distance, prediction, detector.thresholds.side(distance))
