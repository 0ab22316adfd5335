"""Parquet files of images, as Hugging Face's `datasets` stores them."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from traso.callbacks import Progress
from traso.data.arrays import index_labels
from traso.data.dataset import NO_LABEL, Dataset, Files, Hints
from traso.data.files import as_text, read_files
from traso.data.names import is_blank, some, split_named, splits_mentioned
from traso.data.ondisk import stacked
from traso.data.pixels import Array
from traso.data.table_columns import Column, as_labels, labels_and_splits
from traso.errors import InputError, blame_input

log = logging.getLogger(__name__)
_ROWS_AT_ONCE, _BUFFER_BYTES = 32, 1 << 20
_OF_IMAGES = ("image", "img")


@dataclass(frozen=True)
class _Shard:
    """The rows of one file."""

    path: Path
    image_column: str
    labels: list[str] | None
    classes: tuple[str, ...]  # that the labels are indices of, if the file names them
    splits: list[str]


def read_parquet(root: Path, paths: Sequence[Path], hints: Hints, progress: Progress) -> Dataset:
    """Read a file, or those of the folder `root`, whose names give their splits."""
    shards = [_shard(path, split, hints) for path, split in _splits_of(root, paths).items()]
    named = max(shard.classes for shard in shards)
    if other := next((shard for shard in shards if shard.labels and shard.classes != named), None):
        raise InputError(f"{other.path} has other classes than the files beside it. Give one data set's files.")
    labels: dict[str, list[str]] = {}
    for shard in shards:
        for row, split in enumerate(shard.splits):
            labels.setdefault(split, []).append(shard.labels[row] if shard.labels else "")
    if not labels:
        raise InputError(f"{root} has no rows.")
    indices, classes = _indexed(root, labels, named, hints)
    splits = {split: (_images(shards, split, hints), own) for split, own in indices.items()}
    return read_files(splits, classes, progress, {}, skip=hints.skip_broken)


def _splits_of(root: Path, paths: Sequence[Path]) -> dict[Path, str | None]:
    """Each file's split, or None where no name gives one."""
    if root.is_file():
        return {root: None}
    found = {path: splits_mentioned(path.stem) or splits_mentioned(path.parent.name) for path in paths}
    named = {path: min(splits) for path, splits in found.items() if len(splits) == 1}
    folders = {path.parent.parent if split_named(path.parent.name) else path.parent for path in named or paths}
    if len(folders) > 1:
        raise InputError(
            f"{root} has Parquet files in {some(sorted(map(str, folders)), 3)}. Give one of those folders."
        )
    if named and len(named) < len(paths):
        log.warning("Passed over %s, of no split that traso knows.", some(p.name for p in paths if p not in named))
    return dict(named) if named else dict.fromkeys(paths)


def _shard(path: Path, split: str | None, hints: Hints) -> _Shard:
    with blame_input(f"Cannot read {path} as Parquet", "It may be cut off, or a Git LFS pointer."), _open(path) as file:
        schema = file.schema_arrow
        image_column, features = _image_column(path, schema), _features(schema)
        plain = [field.name for field in schema if not (pa.types.is_nested(field.type) or _holds_bytes(field.type))]
        table, count = file.read(plain), file.metadata.num_rows
        names = {name: tuple(map(str, own["names"])) for name, own in features.items() if own.get("names")}
    columns = [
        Column(schema.names.index(name) + 1, name, ["" if cell is None else str(cell) for cell in cells.to_pylist()])
        for name, cells in zip(plain, table.columns, strict=True)
    ]
    lists = [name for name in ("label", "labels") if name in schema.names and name not in plain]
    if lists and hints.label_column is None:
        raise InputError(f"The column {lists[0]} of {path} has lists, and traso takes one class for each image.")
    if hints.label_column is None and len(classed := [name for name in plain if name in names]) == 1:
        hints = replace(hints, label_column=classed[0])
    label, splits = labels_and_splits(path, columns, range(1, count + 1), hints) if count else (None, None)
    classes = names.get(label.heading or "", ()) if label else ()
    return _Shard(
        path, image_column, list(label.cells) if label else None, classes, splits or [split or "test"] * count
    )


def _open(path: Path) -> ParquetFile:
    # With a buffer, a row group of any size is read in pieces.
    return ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {name: own for name, own in features.items() if isinstance(own, dict)}


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _image_column(path: Path, schema: pa.Schema) -> str:
    found = [field.name for field in schema if _holds_bytes(field.type)]
    found = [name for name in found if name.lower() in _OF_IMAGES] or found
    if len(found) != 1:
        problem = f"images in {some(found)}" if found else f"no column of image files, only {some(schema.names)}"
        raise InputError(f"{path} has {problem}. Save it with the files' bytes in one column named image.")
    return str(found[0])


def _indexed(
    root: Path, labels: dict[str, list[str]], classes: Sequence[str], hints: Hints
) -> tuple[dict[str, Array], Sequence[str]]:
    """Number the labels. A split whose labels are withheld, as −1, is left out if another has some."""
    known = {split: own for split, own in labels.items() if not all(map(_is_withheld, set(own)))}
    if not known:
        return {split: np.full(len(own), NO_LABEL) for split, own in labels.items()}, ()
    for split in labels.keys() - known.keys():
        log.warning("The %s split of %s has no labels, and is left out.", split, root)
    return index_labels(as_labels(root, known), classes, hints.exact_classes)


def _is_withheld(label: str) -> bool:
    return is_blank(label) or label == "-1"


def _images(shards: Sequence[_Shard], split: str, hints: Hints) -> Files:
    """Copy a split's image files, end to end, to where any of them can be read."""
    names, ends = list[str](), [0]

    def contents() -> Iterator[Array]:
        for shard, row, cell in _cells_of(shards, split):
            content, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
            if name and content is None:
                raise InputError(f"{shard.path} only names {name}, and lacks its bytes. Give the folder of the images.")
            names.append(as_text(f"{shard.path.name}:{row}" + (f" {name}" if name else "")))
            ends.append(ends[-1] + len(content or b""))
            yield np.frombuffer(content or b"", np.uint8)

    joined = stacked(contents())
    return Files(
        lambda row: joined[ends[row] : ends[row + 1]].tobytes(),
        names,
        lambda row: ends[row + 1] - ends[row],
        hints.pixel_range,
    )


def _cells_of(shards: Sequence[_Shard], split: str) -> Iterator[tuple[_Shard, int, Any]]:
    """Yield each image cell of a split, with its file and row. A file that has none is not opened."""
    for shard in (shard for shard in shards if split in shard.splits):
        for row, (own, cell) in enumerate(zip(shard.splits, _cells(shard), strict=False)):
            if own == split:
                yield shard, row, cell


def _cells(shard: _Shard) -> Iterator[Any]:
    with blame_input(f"Cannot read the images of {shard.path}"), _open(shard.path) as file:
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[shard.image_column], use_threads=False):
            yield from batch.column(0).to_pylist()
