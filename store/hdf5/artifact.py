"""Reading an artifact. It may be anyone's, so it is checked before it is believed."""

import json
import os
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
import pyfive
import torch
from torch import Tensor

from traso.data.pixels import Array
from traso.errors import InputError, blame_input
from traso.store.hdf5.digest import ArrayHash, digest_of, to_json
from traso.store.hdf5.layouts import check_arrays
from traso.store.hdf5.registry import KINDS, Kind, kind_named
from traso.store.hdf5.schema import Root

FORMAT_VERSION = 1
JSON_ATTRIBUTES = ("inputs", "settings", "results", "provenance")
_PIECE_BYTES = 16 << 20
_MAX_LINKS, _MAX_ATTRIBUTE = 200_000, 32 << 20


@dataclass(frozen=True)
class Artifact:
    path: Path
    kind: str
    digest: str
    run_id: str
    inputs: dict[str, list[str]]  # digests, by kind
    settings: dict[str, Any]
    results: dict[str, Any]
    provenance: dict[str, Any]  # what the digest leaves out: time, command, library versions

    @classmethod
    def open(cls, path: Path) -> Artifact:
        """Read the root attributes. The arrays are checked on first use."""
        if not path.is_file():
            raise InputError(f"The artifact {path} does not exist. See `traso list`.")
        with _open(path) as raw, blame_input(f"{path} is not a whole traso artifact"):
            attributes = _attributes(raw)
            if (version := int(attributes["format_version"])) > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}, and this traso reads {FORMAT_VERSION}. Upgrade traso.")
            kind, digest, run_id = (attributes[key].decode() for key in ("kind", "digest", "run_id"))
            texts = {key: attributes[key] for key in JSON_ATTRIBUTES}
            if max(map(len, texts.values())) > _MAX_ATTRIBUTE:
                raise ValueError(f"an attribute is over {_MAX_ATTRIBUTE >> 20} MiB")
            # Written again, which refuses NaN and infinity.
            to_json(parts := {key: json.loads(text) for key, text in texts.items()})
            _check_attributes(kind, digest, parts)
        return cls(path.absolute(), kind, digest, run_id, **parts)

    @property
    def name(self) -> str:
        return name_of(self.kind, self.digest)

    @property
    def spec(self) -> Kind:
        return kind_named(self.kind)

    @property
    def numbers(self) -> dict[str, Any]:
        """The results that are plain values."""
        return {key: value for key, value in self.results.items() if not isinstance(value, dict)}

    @property
    def step(self) -> str:
        """The id of the run of a command that wrote it."""
        return self.provenance.get("step") or re.sub(r"\W", "", self.run_id) or self.digest

    @cached_property
    def arrays(self) -> StoredArrays:
        """Every array by its path, once they are known to lie in this file and to match the digest."""
        return StoredArrays(self)

    def verify(self) -> Artifact:
        _ = self.arrays
        return self

    def tensor(self, name: str) -> Tensor:
        with self.arrays.opened() as file:
            return self._tensor(file[name])

    def keys(self, name: str) -> Tensor:
        """Read an array of images' hashes, which is empty if it is missing."""
        return self.tensor(name) if name in self.arrays else torch.zeros(0, dtype=torch.long)

    def texts(self, name: str) -> list[str]:
        """Read an array of texts, which is empty if it is missing."""
        return [entry.decode(errors="replace") for entry in self.arrays[name][()]] if name in self.arrays else []

    def group(self, prefix: str) -> dict[str, Tensor]:
        names = [name for name in self.arrays if name.startswith(prefix)]
        with self.arrays.opened() as file:
            return {name.removeprefix(prefix): self._tensor(file[name]) for name in names}

    def _tensor(self, array: h5py.Dataset) -> Tensor:
        with blame_input(f"{self.path} is damaged"):
            return torch.from_numpy(np.asarray(array[()]))


class StoredArrays(Mapping[str, h5py.Dataset]):
    """An artifact's arrays. Its file is open only while one of them is held, since a report has thousands."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._names: dict[str, None] = {}
        self._checked: tuple[int, int] | None = None  # the inode and the size of the file that was checked
        with self.opened():
            pass

    def __getitem__(self, name: str) -> h5py.Dataset:
        with ExitStack() as stack:
            array = stack.enter_context(self.opened())[name]
            weakref.finalize(array, stack.pop_all().close)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @contextmanager
    def opened(self) -> Iterator[h5py.File]:
        """Open the file, and check it again if another has taken its place."""
        path = self._artifact.path
        with _open(path) as raw, ExitStack() as stack:
            status = os.fstat(raw.fileno())
            with blame_input(f"{path} is damaged"):
                # Given a path, HDF5 would lock the file, or share a user's own handle and refuse one of other flags.
                # Without a cache, a row costs only itself.
                file = stack.enter_context(h5py.File(raw, "r", rdcc_nbytes=0))
                if self._checked != (status.st_ino, status.st_size):
                    self._names = dict.fromkeys(self._check(file))
                    self._checked = status.st_ino, status.st_size
            yield file

    def _check(self, file: h5py.File) -> list[str]:
        own = self._artifact
        arrays = _own_arrays(file, own.path)
        described = {name: _describe(array) for name, array in arrays.items()}
        if digest_of(own.kind, described, own.inputs, own.settings, own.results) != own.digest:
            if self._checked:
                raise InputError(f"{own.path} was replaced while it was in use. Repeat the command.")
            raise InputError(f"{own.path} does not match its digest: it was edited or damaged. Make it again.")
        check_arrays(own.spec.layout(own.settings, arrays), arrays)
        return list(arrays)


def name_of(kind: str, digest: str) -> str:
    return f"{kind}-{digest[:16]}"


@dataclass(frozen=True)
class RowsOnDisk:
    """Reads an array's rows in any order. h5py wants them increasing, and is much faster with slices than lists."""

    array: h5py.Dataset

    def __getitem__(self, rows: Array) -> Array:
        wanted, places = np.unique(rows, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        pieces = [self.array[run[0] : run[-1] + 1] for run in runs]
        found = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return found if np.array_equal(wanted, rows) else found[places]


def _attributes(raw: BinaryIO) -> dict[str, Any]:
    # One wrong bit in a text attribute can make the HDF5 library loop for ever. This reader is in Python.
    # A map gives no more than the file holds, whatever length is asked of it.
    with warnings.catch_warnings(action="ignore"), mmap(raw.fileno(), 0, access=ACCESS_READ) as file:
        found = pyfive.File(file).attrs
        return {key: value.encode() if isinstance(value, str) else value for key, value in found.items()}


def _check_attributes(kind: str, digest: str, parts: dict[str, Any]) -> None:
    Root.check({"digest": digest, "inputs": parts["inputs"], "provenance": parts["provenance"]})
    if kind not in KINDS or not set(kind_named(kind).required_inputs) <= parts["inputs"].keys() <= KINDS.keys():
        raise ValueError("its kind or its inputs are not valid")
    kind_named(kind).settings.check(parts["settings"])
    kind_named(kind).results.check(parts["results"])


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error


def _own_arrays(file: h5py.File, path: Path) -> dict[str, h5py.Dataset]:
    links: dict[str, Any] = {}

    def collect(name: str, link: Any) -> bool | None:
        links[name] = link
        return len(links) > _MAX_LINKS or None

    # Links are listed and not followed, since following one may open another file.
    if file.visititems_links(collect) or not all(isinstance(link, h5py.HardLink) for link in links.values()):
        raise InputError(f"{path} holds links, or over {_MAX_LINKS:,} arrays, which traso never writes.")
    arrays = {name: item for name in links if isinstance(item := file[name], h5py.Dataset)}
    for name, array in arrays.items():
        if array.external or array.is_virtual or array.id.get_create_plist().get_nfilters():
            raise InputError(f"{path} keeps {name} in another file or behind a filter, which traso never does.")
        if array.dtype.kind not in "biufS":
            raise InputError(f"{path} holds {name} of type {array.dtype}, which traso never writes.")
    if sum(array.nbytes for array in arrays.values()) > path.stat().st_size:
        raise InputError(f"{path} declares more data than it holds.")
    return arrays


def _describe(array: h5py.Dataset) -> list[Any]:
    hashed = ArrayHash()
    if array.nbytes <= _PIECE_BYTES:
        hashed.update(np.asarray(array[()], dtype=array.dtype))
    else:
        rows = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            hashed.update(array[start : start + rows])
    return hashed.describe(array)
