"""Feature squeezing (Xu, Evans and Qi, 2018)."""

import os
from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.view import View
from traso.detect.transforms.table import Transform, straight_through
from traso.errors import blame_input

_SMALL = 64
_LIBRARY_PATH = "LD_LIBRARY_PATH"


class FeatureSqueezing:
    """The largest L1 change in the softmax under fewer bits, a median filter and, in colour, non-local means."""

    def fit(self, fitting: Fitting) -> None:
        """Learn nothing. The settings are the authors' for whichever of MNIST, CIFAR-10 and ImageNet is nearest."""

    def score(self, view: View) -> Tensor:
        images, grey = view.images, view.images.shape[1] == 1
        squeezed = [Transform.parse(spec)(images) for spec in (f"bit-depth:{1 if grey else 5}", "smooth:median:2")]
        if images.shape[1] == 3:
            squeezed.append(straight_through(non_local_means(images), images))
        changes = [(view.logits.softmax(1) - view.model(other).softmax(1)).abs().sum(1) for other in squeezed]
        return torch.stack(changes).amax(0)


def non_local_means(images: Tensor) -> Tensor:
    cv2 = _opencv()
    search, strength = (13, 2) if min(images.shape[2:]) <= _SMALL else (11, 4)
    pixels = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy(force=True)
    smoothed = [cv2.fastNlMeansDenoisingColored(image, None, strength, strength, 3, search) for image in pixels]
    return torch.from_numpy(np.stack(smoothed)).permute(0, 3, 1, 2).to(images) / 255


@cache
def _opencv() -> ModuleType:
    """Import OpenCV, and undo its change to the library path of every program that the caller starts."""
    before = os.environ.get(_LIBRARY_PATH)
    with blame_input("The method fs needs OpenCV for colour images", "Run: pip install opencv-python-headless"):
        import cv2

    os.environ.pop(_LIBRARY_PATH, None)
    if before is not None:
        os.environ[_LIBRARY_PATH] = before
    return cv2
