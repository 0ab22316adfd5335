"""An image as it comes back from a lossy file."""

import io

import numpy as np
from PIL import Image

from traso.data.decoding import to_image
from traso.data.pixels import Array

_LONGEST_SIDE = 16383  # of a WebP file


def compressed(image: Array, codec: str, quality: float) -> Array:
    """Encode and decode a CHW image of bytes. One that no file can hold is saved in pieces."""
    if len(image) not in (1, 3):
        return np.concatenate([compressed(plane[None], codec, quality) for plane in image])
    if max(image.shape) > _LONGEST_SIDE:
        axis = int(np.argmax(image.shape))
        return np.concatenate([compressed(half, codec, quality) for half in np.array_split(image, 2, axis)], axis)
    file, picture = io.BytesIO(), to_image(image)
    picture.save(file, codec, quality=round(quality))
    decoded = np.asarray(Image.open(file, formats=[codec]).convert(picture.mode))
    return np.atleast_3d(decoded).transpose(2, 0, 1)
