"""A picture gives the same pixels at any depth, or is refused until its range is given."""

import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from traso import InputError
from traso.data.decoding import decode
from traso.data.pixels import RangeError
from traso.data.sources import Hints, read_dataset

GREY = np.array([[0, 51, 102, 255], [153, 204, 255, 0]], np.uint8)
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], -1)


def spread(black, white, dtype, picture=GREY):
    return np.rint(picture / 255 * (white - black) + black).astype(dtype)


def tiff(content, bits, *, signed=False, white_is_zero=False):
    tags = {256: 4, 257: 2, 258: bits, 262: 1 - white_is_zero, 273: 8, 279: len(content), 339: 1 + signed}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(content)) + content + struct.pack("<H", len(tags)) + entries + bytes(4)


def encoded(ending, values):
    return cv2.imencode(ending, values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()


TWELVE = spread(0, 4095, "u2")
PACKED = bytes.fromhex("".join(f"{value:03x}" for value in TWELVE.flat))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tiff(PACKED, 12), GREY),
        (tiff(spread(0, 2**32 - 1, "<u4").tobytes(), 32), GREY),
        (tiff(spread(65535, 0, "<u2").tobytes(), 16, white_is_zero=True), GREY),
        (tiff((255 - GREY).tobytes(), 8, white_is_zero=True), GREY),
        (b"P5 4 2 4095\n" + (TWELVE // 17).astype(">u2").tobytes(), GREY // 17),
        (encoded(".png", spread(0, 65535, "u2", COLOUR)), COLOUR),
        (encoded(".png", (GREY // 51).astype("u2") * 257), GREY // 51),
    ],
    ids=range(7),
)
def test_a_file_is_scaled_by_its_own_depth(content, expected):
    assert np.array_equal(decode(content), expected)
    assert np.array_equal(decode(Image.open(io.BytesIO(content))), expected)


@pytest.mark.parametrize(
    ("content", "pixel_range", "expected"),
    [
        (encoded(".png", TWELVE), (0, 4095), GREY),
        (encoded(".png", spread(0, 16383, "u2")), (0, 16383), GREY),
        (encoded(".png", spread(0, 4095, "u2", COLOUR)), (0, 4095), COLOUR),
        (encoded(".tif", spread(0, 1023, "u2", COLOUR)), (0, 1023), COLOUR),
        (encoded(".ppm", spread(0, 4095, "u2", COLOUR)), (0, 4095), COLOUR),
        (encoded(".tif", GREY / np.float32(255)), (0, 1), GREY),
        (tiff(GREY.astype("<i4").tobytes(), 32, signed=True), (0, 255), GREY),
        (tiff(spread(-1024, 3071, "<i2").tobytes(), 16, signed=True), (-1024, 3071), GREY),
        (tiff(spread(-128, 127, "i1").tobytes(), 8, signed=True), (-128, 127), GREY),
        (tiff((4095 - TWELVE).astype("<u2").tobytes(), 16, white_is_zero=True), (0, 4095), GREY),
    ],
    ids=range(10),
)
def test_an_unknown_range_is_asked_for(tmp_path, content, pixel_range, expected):
    (tmp_path / "scan").write_bytes(content)
    with pytest.raises(InputError, match="scan.*--pixel-range.* such as {},{}".format(*pixel_range)):
        read_dataset(str(tmp_path))
    assert len(read_dataset(str(tmp_path), hints=Hints(pixel_range=pixel_range)).splits["test"]) == 1
    assert np.array_equal(decode(content, pixel_range=pixel_range), expected)


def test_a_range_never_clips_and_leaves_8_bits_alone():
    with pytest.raises(RangeError, match="not within"):
        decode(encoded(".png", TWELVE), pixel_range=(0, 1023))
    assert np.array_equal(decode(encoded(".png", GREY), pixel_range=(0, 4095)), GREY)


@pytest.mark.parametrize(("white", "dtype"), [(4095, "u2"), (5, "u1"), (15, "i8")])
def test_arrays_of_another_range(tmp_path, white, dtype):
    np.save(path := tmp_path / "x.npy", spread(0, white, dtype)[None])
    with pytest.raises(InputError, match="--pixel-range"):
        read_dataset(str(path))
    images = read_dataset(str(path), hints=Hints(pixel_range=(0, white))).splits["test"].images
    assert np.allclose(images[np.arange(1)], GREY / 255)


def test_a_mistyped_exif_tag_does_not_matter():
    # XResolution as text, and then the orientation.
    tags = struct.pack("<HHI4s", 282, 2, 3, b"72") + struct.pack("<HHII", 274, 3, 1, 6)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(GREY).save(file := io.BytesIO(), "JPEG", exif=exif)
    assert np.array_equal(decode(file.getvalue()), np.rot90(decode(file.getvalue(), exif=False), -1))


def test_a_drawing_in_the_alpha_channel_is_not_read_as_black():
    drawing = Image.fromarray(np.stack([GREY * 0, GREY], -1))
    with pytest.raises(ValueError, match="needs a background"):
        decode(drawing)
    flattened = Image.alpha_composite(Image.new("RGBA", drawing.size, "white"), drawing.convert("RGBA"))
    assert np.array_equal(decode(flattened).convert("L"), 255 - GREY)
