"""A new model that suits a data set."""

from dataclasses import replace

from traso.data.dataset import Dataset
from traso.errors import InputError
from traso.models.building import build, describe
from traso.models.classifier import Classifier, ModelCard
from traso.training.validation import training_images
from traso.usercode import SourceFile

_STATISTICS_IMAGES = 1000


def default_architecture(dataset: Dataset) -> str:
    side = min(dataset.size) if dataset.size else 224
    return "small-cnn" if side < 32 else "resnet18" if side <= 64 or dataset.channels != 3 else "torchvision:resnet18"


def fresh_model(
    spec: str, dataset: Dataset, size: tuple[int, int, int] | None, seed: int
) -> tuple[Classifier, SourceFile | None]:
    """Random weights, the data's classes, and its mean and standard deviation."""
    if len(dataset.classes) < 2:
        raise InputError("Training needs images of two classes or more.")
    known, source = describe(spec)
    # A photograph of many megapixels is no input size; the architecture's own is.
    large = dataset.shape is None or (known.input_size and min(dataset.shape[1:]) > min(known.input_size[1:]))
    size = size or (known.input_size if large else dataset.shape)
    if size is None:
        raise InputError("The images differ in size. Say which to train at, with --input-size C,H,W.")
    arguments = {"num_classes": len(dataset.classes), "in_chans": size[0]}
    resize = None if size == dataset.shape else min(size[1:])
    card = ModelCard(
        known.architecture, arguments, known.source, input_size=size, resize=resize, classes=dataset.classes
    )
    network = build(card, source, seed=seed)
    count = max(16, min(_STATISTICS_IMAGES, (1 << 24) // (size[0] * size[1] * size[2])))
    pixels = training_images(Classifier(network, card), dataset)[0].sample(count, seed=0).read()
    mean, std = pixels.mean((0, 2, 3)), pixels.std((0, 2, 3)).clamp_min(1e-2)
    return Classifier(network, replace(card, mean=tuple(mean.tolist()), std=tuple(std.tolist()))), source
