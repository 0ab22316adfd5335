"""A model with its detector in front, to deploy."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from traso.data.dataset import NO_LABEL, Files
from traso.data.decoding import read_file
from traso.data.framing import Framing
from traso.data.images import Images
from traso.data.loaders import Source, as_images
from traso.data.pixels import Array, PixelRange, Pixels, as_array
from traso.detect.detection import detect, side_names
from traso.detect.detector import Detector
from traso.detect.drift import FEWEST, Drift, Seen, keeping_thumbnails, seen_drift
from traso.errors import InputError, check_choice
from traso.models.classifier import Classifier
from traso.models.copying import copy_model
from traso.models.pairing import unread_images
from traso.models.probe import probe_images
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.isolation import torch_defaults

File = str | Path | bytes | Image
# A pass sets torch's precision and hangs hooks on the model, so a server's threads take turns.
_ONE_AT_A_TIME = threading.RLock()
# A lock of its own, so that a look at drift waits for no pass.
_ONE_AT_THE_WINDOW = threading.Lock()


@dataclass(frozen=True)
class Answers:
    """One entry an image, on the CPU."""

    prediction: Tensor
    flagged: Tensor
    p_value: Tensor
    distance: Tensor
    verdict: list[str]
    error: list[str]  # "" for an image that could be read
    _drift: Callable[[], Drift] = field(repr=False, compare=False)

    @property
    @torch_defaults()
    def drift(self) -> Drift:
        """How these images differ from the calibration images."""
        return self._drift()


class Guard(nn.Module):
    """Takes NCHW images, a DataLoader or image files, and gives the verdicts of `traso detect`.

    Args:
        model: The model that the detector was calibrated for. The guard keeps a frozen copy.
        detector: The `detector` of another guard.
        on_error: "stop" raises at a file that cannot be read, and "skip" flags it.
        pixel_range: Black and white, for files of more than 8 bits.

    Attributes:
        window: How many of the latest images `drift` looks at.
    """

    window = 1000
    _recent: deque[Seen] | None = None

    @torch_defaults()
    def __init__(
        self, model: nn.Module, detector: Detector, *, on_error: str = "stop", pixel_range: PixelRange | None = None
    ) -> None:
        super().__init__()
        # A copy, since the guarantee holds for these weights alone.
        self.model, self.detector = copy_model(model).float().requires_grad_(False), detector
        self.model.eval()
        self.on_error = check_choice(on_error, ("stop", "skip"), "on_error")
        self.pixel_range = pixel_range
        self.register_buffer("_place", next(self.model.parameters(), torch.zeros(0)).new_zeros(0), persistent=False)
        self.register_load_state_dict_pre_hook(_refuse_other_weights)
        self._runtimes: dict[torch.device, Runtime] = {}

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.card.classes if isinstance(self.model, Classifier) else ()

    @property
    def fpr_bound(self) -> float:
        return self.detector.thresholds.fpr_bound

    @torch_defaults()
    def forward(self, images: Source | File | Sequence[File]) -> Answers:
        errors: dict[int, str] = {}
        if isinstance(images, File | Sequence):
            source = self._of_files([images] if isinstance(images, File) else images, errors)
        else:
            source = _of_pixels(images) if isinstance(images, Tensor | np.ndarray) else as_images(images)
        source, thumbnails = keeping_thumbnails(source)
        with _ONE_AT_A_TIME:
            found = detect(self._runtime(), self.detector, source)
        rows, names = range(len(found.side)), side_names(self.detector.fitted.method.name)
        pairs = zip(found.distance.tolist(), source.index.tolist(), strict=True)
        seen = [Seen(score, thumbnails[row]) for score, row in pairs if row not in errors]
        with self._latest() as latest:
            latest.extend(seen)
        found = found.with_unread(torch.tensor([row in errors for row in rows])) if errors else found
        verdicts, reasons = [names[side] for side in found.side.tolist()], [errors.get(row, "") for row in rows]
        drift = partial(seen_drift, self.detector.thresholds.reference, seen)
        return Answers(found.prediction, found.flagged, found.p_value, found.distance, verdicts, reasons, drift)

    @torch_defaults()
    def drift(self) -> Drift:
        """Compare the latest `window` images with the calibration images."""
        with self._latest() as latest:
            seen = list(latest)
        return seen_drift(self.detector.thresholds.reference, seen)

    def reset_drift(self) -> None:
        """Forget the images so far."""
        with self._latest() as latest:
            latest.clear()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runtimes": {}, "_recent": None}

    @contextmanager
    def _latest(self) -> Iterator[deque[Seen]]:
        if not isinstance(self.window, Integral) or self.window < FEWEST:
            raise InputError(f"A guard's window must be a count of {FEWEST} images or more; got {self.window!r}.")
        with _ONE_AT_THE_WINDOW:
            if self._recent is None or self._recent.maxlen != self.window:
                self._recent = deque(self._recent or (), int(self.window))
            yield self._recent

    def _of_files(self, files: Sequence[Any], errors: dict[int, str]) -> Images:
        if not files or not all(isinstance(file, File) for file in files):
            raise InputError("Expected a tensor, or one or more paths, files' bytes or PIL images.")
        channels, height, width = self.detector.shape
        framing = Framing((channels, height, width))
        if isinstance(self.model, Classifier):
            framing = self.model.card.framing(self.detector.shape)
        names = [str(file) if isinstance(file, str | Path) else f"number {row}" for row, file in enumerate(files)]

        def read(row: int) -> Any:
            return read_file(Path(files[row])) if isinstance(files[row], str | Path) else files[row]

        source = Files(read, names, pixel_range=self.pixel_range)
        return unread_images(source, framing, errors if self.on_error == "skip" else None)

    def _runtime(self) -> Runtime:
        device = self.get_buffer("_place").device
        if any(weight.is_floating_point() and weight.itemsize < 4 for weight in self.parameters()):
            raise InputError("A guard judges in float32, and its weights have been rounded. Load it again.")
        if device not in self._runtimes:
            sample, reading = Images.of(probe_images(self.detector.shape)), self.detector.reading_of(self.model)
            self._runtimes[device] = Runtime(self.model, sample, RuntimeOptions(str(device)), reading)
        return self._runtimes[device]


def _of_pixels(images: Tensor | Array) -> Images:
    """Wrap pixels without hashing them, since a verdict needs no keys."""
    if len(images.shape) != 4:
        raise InputError(f"Expected images of shape (N, C, H, W), got {tuple(images.shape)}.")
    rows = torch.arange(len(images))
    return Images(Pixels(as_array(images)).__getitem__, rows, torch.full_like(rows, NO_LABEL), rows)


def _refuse_other_weights(guard: Guard, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    for name, own in guard.state_dict(prefix=prefix).items():
        if name in state and not torch.equal(state[name].to(own), own):
            raise InputError("A guard's thresholds hold for its own weights alone. Calibrate one for these.")
