"""Between a transformers image processor and a model's card."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from traso.data.decoding import to_image
from traso.data.pixels import as_bytes
from traso.errors import InputError
from traso.models.classifier import Classifier, ModelCard
from traso.models.probe import probe_images

# Odd margins show how a crop is rounded.
_TRIED_SIDES = ((307, 413), (130, 97))
# Several processors have this margin in their code, and not among their settings.
_USUAL_CROP = 224 / 256


def with_processor(card: ModelCard, processor: Any, *, grey: bool) -> ModelCard:
    """Add the preprocessing that gives this processor's pixels. One that none does is refused."""
    plain = (Image.new("L" if grey else "RGB", (64, 64), colour) for colour in ("black", "white", "red"))
    black, white, red = (_processed(processor, image) for image in plain)
    low, high, of_red = (own.flatten(1).median(1).values.double() for own in (black, white, red))
    mean, std = (tuple(own.round(decimals=6).add(0.0).tolist()) for own in (low / (low - high), 1 / (high - low)))
    channels, height, width = black.shape
    card = replace(card, mean=mean, std=std, input_size=(channels, height, width), like_transformers=True)
    interpolation = Image.Resampling(int(processor.resample or 0)).name.lower()
    card = replace(card, interpolation=interpolation, bgr=bool(channels == 3 and of_red[-1] > low[-1] + 1e-3))
    for resize, squash in _resizes(processor, min(height, width)):
        # Without a margin, an image of the input's size comes out as it went in.
        facts = {"resize": resize, "squash": squash, "resize_all": True if resize > min(height, width) else None}
        if _gives_pixels_of(tried := card.told(**facts), processor):
            return tried
    raise InputError(
        f"traso cannot repeat what {type(processor).__name__} does to an image. "
        "Give a Python file that builds the model, with its --resize, --crop, --mean and --std."
    )


def processor_for(card: ModelCard) -> Any:
    """A processor that gives the card's pixels."""
    channels, height, width = card.input_size or (3, 0, 0)
    shorter, crop = card.resize or min(height, width), {"height": height, "width": width}
    squashed = {name: side * shorter // max(1, min(height, width)) for name, side in crop.items()}
    kind = transformers.MobileViTImageProcessor if card.bgr else transformers.BitImageProcessor
    mean, std = (list(own) * (channels if len(own) == 1 else 1) for own in (card.mean, card.std))
    processor = kind(
        size=squashed if card.squash else {"shortest_edge": shorter}, crop_size=crop, do_center_crop=bool(height),
        do_resize=bool(height), resample=Image.Resampling[card.interpolation.upper()], image_mean=mean, image_std=std,
        do_convert_rgb=channels == 3,
    )  # fmt: skip
    if card.input_size and not _gives_pixels_of(card, processor):
        raise InputError("No processor of transformers gives this model's pixels. Export it as ONNX or safetensors.")
    return processor


def _resizes(processor: Any, side: int) -> Iterator[tuple[int, bool]]:
    stated = min((own for own in dict(processor.size).values() if own), default=side)
    margins = [int(stated / share) for share in (getattr(processor, "crop_pct", None), _USUAL_CROP) if share]
    return ((resize, squash) for resize in dict.fromkeys([stated, *margins, side]) for squash in (False, True))


def _gives_pixels_of(card: ModelCard, processor: Any) -> bool:
    shape: Sequence[int] = card.input_size or ()
    normalise, frame = Classifier(torch.nn.Identity(), card), card.framing(shape)
    for sides in _TRIED_SIDES:
        image = to_image(as_bytes(probe_images((shape[0], *sides))[-1].numpy()))
        own, expected = normalise(torch.from_numpy(np.array(frame(image)))[None] / 255)[0], _processed(processor, image)
        # Within a tenth of a grey level.
        if own.shape != expected.shape or ((own - expected).abs() * normalise.std).max() > 0.1 / 255:
            return False
    return True


def _processed(processor: Any, image: Image.Image) -> torch.Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0].float()
