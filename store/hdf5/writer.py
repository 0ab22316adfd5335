"""Writing an artifact, piece by piece, hashing as it goes."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from traso.data.pixels import Array
from traso.store.hdf5.artifact import FORMAT_VERSION, Artifact
from traso.store.hdf5.digest import ArrayHash, digest_of, to_json

_CHUNK_BYTES = 128 << 10


class Writer:
    """Fills a draft file. A kind's module gives it the arrays, `settings` and `results`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings: dict[str, Any] = {}
        self.results: dict[str, Any] = {}
        self.provenance: dict[str, Any] = {}  # what the digest leaves out
        self.inherited: dict[str, list[str]] = {}  # lineage that is known only by its digests
        self._file = h5py.File(path, "x", locking=False, rdcc_nbytes=0)
        self._hashes: dict[str, ArrayHash] = {}

    def put(self, name: str, values: Array | Tensor) -> None:
        self._file.create_dataset(name, data=self._hashed(name, values))

    def put_all(self, prefix: str, arrays: Mapping[str, Array | Tensor]) -> None:
        for name, values in arrays.items():
            self.put(prefix + name, values)

    def put_texts(self, name: str, texts: Sequence[str]) -> None:
        self.put(name, np.array([text.encode(errors="backslashreplace") for text in texts], dtype=bytes))

    def append(self, name: str, rows: Array | Tensor) -> None:
        rows = self._hashed(name, rows)
        if name not in self._file:
            row, chunk = rows.shape[1:], max(1, min(_CHUNK_BYTES // rows[:1].nbytes, len(rows) * 8))
            self._file.create_dataset(name, (0, *row), rows.dtype, maxshape=(None, *row), chunks=(chunk, *row))
        array = self._file[name]
        array.resize(len(array) + len(rows), axis=0)
        array[-len(rows) :] = rows

    def finish(self, kind: str, inputs: Sequence[Artifact], run_id: str, provenance: Mapping[str, Any]) -> str:
        """Close the file, safely on disk, and return its digest."""
        lineage = dict(self.inherited)
        for source in inputs:
            lineage.setdefault(source.kind, []).append(source.digest)
        arrays = {name: hashed.describe(self._file[name]) for name, hashed in self._hashes.items()}
        digest = digest_of(kind, arrays, lineage, self.settings, self.results)
        provenance = {**provenance, **self.provenance}
        parts = {"inputs": lineage, "settings": self.settings, "results": self.results, "provenance": provenance}
        self._file.attrs.update({key: to_json(value) for key, value in parts.items()})
        self._file.attrs.update(kind=kind, format_version=FORMAT_VERSION, digest=digest, run_id=run_id)
        self._file.close()
        with self.path.open("rb+") as written:
            os.fsync(written.fileno())
        return digest

    def abandon(self) -> None:
        # On a full disk, closing fails too.
        with suppress(OSError, RuntimeError):
            self._file.close()

    def _hashed(self, name: str, values: Array | Tensor) -> Array:
        array = values.numpy(force=True) if torch.is_tensor(values) else np.asarray(values)
        self._hashes.setdefault(name, ArrayHash()).update(array)
        return array
