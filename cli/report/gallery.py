"""A few examples of each adversarial set, beside their originals."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from traso.cli.figures.of_artifacts import classes_of
from traso.cli.report.collection import Collection
from traso.data.decoding import to_image
from traso.data.pixels import Array, as_bytes
from traso.detect.detection import side_names
from traso.models.pairing import framed_images
from traso.seeds import generator
from traso.store.hdf5.artifact import Artifact, RowsOnDisk
from traso.store.kinds.budgets import decode_budget
from traso.store.kinds.dataset import read_dataset
from traso.store.kinds.detector import read_thresholds
from traso.store.kinds.model import read_card

_SHOWN, _FAILURES, _LARGEST_SIDE = 8, 2, 224


@dataclass(frozen=True)
class Example:
    pictures: list[bytes]  # PNG files: the original, the change, and the example
    label: str
    prediction: str
    fooled: bool
    verdict: str | None


@dataclass(frozen=True)
class Gallery:
    title: str
    truth: str  # what the labels are
    detector: str | None
    examples: list[Example]


def gallery_of(stored: Artifact, found: Collection) -> Gallery | None:
    """Pick a seeded sample of a set's successes, and of its failures to make up the number."""
    model, dataset = (found.input_of(stored, kind) for kind in ("model", "dataset"))
    if model is None or dataset is None:
        return None
    success, index = stored.tensor("success"), stored.tensor("source_index")
    shuffled = torch.randperm(len(index), generator=generator("gallery"))
    won, lost = (shuffled[own[shuffled]] for own in (success, stored.tensor("attempted") & ~success))
    rows = torch.cat([won[: _SHOWN - min(_FAILURES, len(lost))], lost])[:_SHOWN]
    clean = framed_images(read_card(model), read_dataset(dataset))
    if not len(rows) or index[-1] >= len(clean) or clean.shape != stored.arrays["images"].shape[1:]:
        return None
    originals, examples = clean[index[rows]].read().numpy(), RowsOnDisk(stored.arrays["images"])[rows.numpy()]
    classes, (detector, verdicts) = classes_of(stored, found.store), _verdicts(stored, found)
    labels, predictions = (stored.tensor(key).tolist() for key in ("labels", "predictions"))
    name, shown = partial(class_name, classes), []
    for row, original, example in zip(rows.tolist(), originals, examples, strict=True):
        change = 0.5 + (example - original) / (2 * np.abs(example - original).max() + 1e-12)
        pictures, verdict = list(map(as_png, (original, change, example))), verdicts.get(int(index[row]))
        shown.append(Example(pictures, name(labels[row]), name(predictions[row]), bool(success[row]), verdict))
    attack, budget = stored.settings["attack"]["name"], decode_budget(stored.settings["budget"])
    truth = "True class" if dataset.settings["classes"] else "Answer before"
    return Gallery(f"{attack}, {budget}, on {found.member(model.digest)}", truth, detector, shown)


def clean_pictures(evaluation: Artifact, found: Collection, rows: Tensor) -> list[bytes]:
    images = clean_images(evaluation, found, rows)
    return [] if images is None else list(map(as_png, images.numpy()))


def clean_images(evaluation: Artifact, found: Collection, rows: Tensor) -> Tensor | None:
    """Read some of its test images as its model got them, unless the report lacks the model or the data."""
    model, dataset = (found.input_of(evaluation, kind) for kind in ("model", "dataset"))
    if model is None or dataset is None or not len(rows):
        return None
    clean = framed_images(read_card(model), read_dataset(dataset))
    return clean[rows].read() if 0 <= rows.min() <= rows.max() < len(clean) else None


def class_name(classes: Sequence[str], number: int) -> str:
    return classes[number].partition(",")[0] if 0 <= number < len(classes) else str(number)


def _verdicts(stored: Artifact, found: Collection) -> tuple[str | None, dict[int, str]]:
    """Find the newest detector that has met this set, and what it said of each source row."""
    for artifact in reversed([a for a in found.artifacts if a.kind in ("detections", "evaluation")]):
        sets, detector = artifact.inputs.get("adversarial", []), found.input_of(artifact, "detector")
        if stored.digest not in sets or not detector or artifact.inputs.get("model") != stored.inputs["model"]:
            continue
        place, index = sets.index(stored.digest), artifact.tensor("source_index")
        if artifact.kind == "detections":
            own = artifact.tensor("set") == place + (artifact.settings["sets"][0] == "images")
            index, sides = index[own], artifact.tensor("side")[own]
        elif (key := f"columns/{len(artifact.settings['attacks']) + place}/detector_distance") in artifact.arrays:
            sides = read_thresholds(detector).side(artifact.tensor(key))
        else:
            continue
        names = side_names(detector.settings["method"])
        verdicts = {row: names[side] for row, side in zip(index.tolist(), sides.tolist(), strict=True)}
        return found.detector(detector.digest), verdicts
    return None, {}


def as_png(pixels: Array) -> bytes:
    pixels = np.nan_to_num(pixels).clip(0, 1)
    image, file = to_image(as_bytes(pixels if len(pixels) in (1, 3) else pixels.mean(0, keepdims=True))), io.BytesIO()
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    image.save(file, "PNG")
    return file.getvalue()
