"""Arrays that stay in their files: `.npy`, the members of a `.npz`, and MNIST's IDX."""

import gzip
import math
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from traso.data.pixels import Array
from traso.disk import check_space
from traso.errors import blame_input

_PIECE_BYTES = 4 << 20
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
Header = tuple[tuple[int, ...], bool, np.dtype[Any]]  # the shape, whether it is in Fortran order, and the type


@dataclass(frozen=True, eq=False)
class ArrayOnDisk:
    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    def __post_init__(self) -> None:
        weakref.finalize(self, self.file.close)

    def __getitem__(self, rows: Any) -> Array:
        # Mapped anew each time, since the pages of a lasting map would add up to the whole file.
        return np.array(np.memmap(self.file, self.dtype, "r", self.offset, self.shape, self.order)[rows])


def read_array_file(path: Path) -> ArrayOnDisk:
    """A `.npy` or an IDX file, perhaps gzipped."""
    is_npy, is_packed = ".npy" in path.name.lower(), path.suffix.lower() == ".gz"
    with blame_input(f"Cannot read {path} as {'a .npy' if is_npy else 'an IDX'} file"):
        read_header = npy_header if is_npy else _idx_header
        if is_packed:
            with gzip.open(path) as stream:
                return unpacked(stream, read_header(stream))  # type: ignore[arg-type]
        with path.open("rb") as stream:
            header, offset = read_header(stream), stream.tell()
        _check_size(header, path.stat().st_size - offset)
        return _array(path.open("rb"), offset, header)


def npy_header(stream: IO[bytes]) -> Header:
    first = np.lib.format.read_magic(stream)[0] == 1
    header = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)
    if header[2].hasobject:
        raise ValueError("it holds Python objects; save it with .astype(str), or as numbers")
    return header


def unpacked(stream: IO[bytes], header: Header) -> ArrayOnDisk:
    """Copy what follows the header out of a compressed stream, so that any row can be read."""
    size = _bytes_of(header)
    pieces = (stream.read(min(_PIECE_BYTES, size - start)) for start in range(0, size, _PIECE_BYTES))
    # The first piece comes before the check of the disk, so that a false header is called false.
    first = next(pieces, b"")
    _check_size(header, len(first) if len(first) < _PIECE_BYTES else size)
    check_space((Path(tempfile.gettempdir()), size))
    file = spooled([first])
    for piece in pieces:
        if not file.write(piece):
            break
    file.flush()
    _check_size(header, file.tell())
    return _array(file, 0, header)


def stacked(pieces: Iterable[Array]) -> ArrayOnDisk:
    """Join arrays along their first axis, in a file. There must be one at least."""
    file, count, like = spooled([]), 0, None
    for piece in pieces:
        like = piece[:0] if like is None else like
        if piece.shape[1:] != like.shape[1:]:
            raise ValueError(f"row {count + 1} or one after it has another length than those before")
        count += len(piece)
        file.write(piece.tobytes())
    # An empty file cannot be mapped.
    file.write(b"\0")
    file.flush()
    assert like is not None
    return ArrayOnDisk(file, 0, (count, *like.shape[1:]), like.dtype)


def spooled(pieces: Iterable[bytes]) -> IO[bytes]:
    """A file without a name, which not even a kill leaves behind."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.writelines(pieces)
    file.flush()
    return file


def _idx_header(stream: IO[bytes]) -> Header:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError("it does not start as one")
    return tuple(np.frombuffer(stream.read(4 * magic[3]), ">u4").tolist()), False, np.dtype(_IDX_TYPES[magic[2]])


def _bytes_of(header: Header) -> int:
    return math.prod(header[0]) * header[2].itemsize


def _check_size(header: Header, held: int) -> None:
    if not header[0] or min(*header[0], header[2].itemsize) < 1:
        raise ValueError(f"an array of shape {header[0]} holds no images or labels")
    if held < _bytes_of(header):
        raise ValueError(f"it is cut off, and holds less than its shape, {header[0]}")


def _array(file: IO[bytes], offset: int, header: Header) -> ArrayOnDisk:
    return ArrayOnDisk(file, offset, header[0], header[2], "F" if header[1] else "C")
