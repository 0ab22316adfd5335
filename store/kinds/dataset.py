"""The `dataset` artifact."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from traso.callbacks import Progress, no_progress
from traso.data.dataset import MAX_CLASSES, NO_LABEL, Dataset, Files, Split
from traso.errors import blame_input
from traso.store.hdf5 import Arrays, Kind, Layouts, Writer, each, require, require_within
from traso.store.hdf5.artifact import Artifact, RowsOnDisk
from traso.store.hdf5.schema import Count, Number, Pair, Schema, Side

_PIECE_BYTES = 4 << 20
_FIRST = np.arange(1)


class _Settings(Schema):
    classes: Annotated[list[str], Field(max_length=MAX_CLASSES)]
    channels: Side
    size: Annotated[list[Count], Pair] | None
    flips: bool
    pixel_range: Annotated[list[Number], Pair] | None = None


def _layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    for split in {"test", *(name.rpartition("/")[0] for name in arrays if name.endswith("/labels"))}:
        require(split in ("train", "validation", "test"), split)
        yield from each(f"int {split}", f"{split}/labels", f"{split}/keys")
        require_within(arrays, f"{split}/labels", 0 if settings["classes"] else NO_LABEL, len(settings["classes"]))
        if f"{split}/targets" in arrays:
            yield f"{split}/targets", f"int {split}"
            require_within(arrays, f"{split}/targets", 0, len(settings["classes"]))
        if f"{split}/images" in arrays:
            height, width = settings["size"] or (0, 0)
            yield f"{split}/images", f"pixel {split} {settings['channels']} {height} {width}"
            continue
        yield f"{split}/files", "byte _"
        yield f"{split}/names", f"text {split}"
        yield f"{split}/offsets", f"int {len(arrays[f'{split}/names']) + 1}"
        require_within(arrays, f"{split}/offsets", 0, len(arrays[f"{split}/files"]) + 1, rising=True)
        if any(name.startswith(f"{split}/skipped") for name in arrays):
            yield from each(f"text skipped-{split}", f"{split}/skipped/names", f"{split}/skipped/errors")


def stored_size(dataset: Dataset) -> int:
    def size(split: Split) -> int:
        images = split.images
        return (
            sum(map(images.size, range(len(split))))
            if isinstance(images, Files)
            else len(split) * images[_FIRST].nbytes
        )

    return sum(map(size, dataset.splits.values()))


def write_dataset(writer: Writer, dataset: Dataset, progress: Progress = no_progress) -> None:
    for name, split in dataset.splits.items():
        writer.put_all(f"{name}/", {"labels": split.labels, "keys": split.keys})
        if split.targets is not None:
            writer.put(f"{name}/targets", split.targets)
        if split.skipped:
            writer.put_texts(f"{name}/skipped/names", list(split.skipped))
            writer.put_texts(f"{name}/skipped/errors", list(split.skipped.values()))
        if isinstance(split.images, Files):
            _write_files(writer, name, split.images, progress)
            continue
        count = max(1, _PIECE_BYTES // split.images[_FIRST].nbytes)
        for start in range(0, len(split), count):
            writer.append(f"{name}/images", split.images[np.arange(start, min(start + count, len(split)))])
            progress(f"storing {name} images", min(start + count, len(split)), len(split))
    writer.settings |= {key: getattr(dataset, key) for key in ("classes", "channels", "size", "flips")}
    if isinstance(files := dataset.splits["test"].images, Files) and files.pixel_range:
        writer.settings["pixel_range"] = files.pixel_range
    writer.results |= {f"n/{name}": len(split) for name, split in dataset.splits.items()}


def read_dataset(artifact: Artifact) -> Dataset:
    names = [name.removesuffix("/labels") for name in artifact.arrays if name.endswith("/labels")]
    splits = {name: _read_split(artifact, name) for name in names}
    settings = artifact.settings
    size = (settings["size"][0], settings["size"][1]) if settings["size"] else None
    return Dataset(splits, tuple(settings["classes"]), settings["channels"], size, settings["flips"])


def _write_files(writer: Writer, split: str, files: Files, progress: Progress) -> None:
    sizes, waiting = [0], bytearray()
    for row, name in enumerate(files.names):
        with blame_input(f"Cannot read the image {name}"):
            waiting += (content := files.read(row))
        sizes.append(len(content))
        if len(waiting) > _PIECE_BYTES or row + 1 == len(files.names):
            writer.append(f"{split}/files", np.frombuffer(waiting, np.uint8))
            progress(f"storing {split} images", row + 1, len(files.names))
            waiting = bytearray()
    writer.put(f"{split}/offsets", np.cumsum(sizes))
    writer.put_texts(f"{split}/names", files.names)


def _read_split(artifact: Artifact, name: str) -> Split:
    arrays = artifact.arrays
    labels, keys = arrays[f"{name}/labels"][()], arrays[f"{name}/keys"][()]
    if f"{name}/images" in arrays:
        return Split(RowsOnDisk(arrays[f"{name}/images"]), labels, keys)
    content, offsets = arrays[f"{name}/files"], arrays[f"{name}/offsets"][()]
    names, levels = artifact.texts(f"{name}/names"), artifact.settings.get("pixel_range")
    files = Files(lambda row: content[offsets[row] : offsets[row + 1]].tobytes(), names, pixel_range=levels)
    skipped = zip(artifact.texts(f"{name}/skipped/names"), artifact.texts(f"{name}/skipped/errors"), strict=True)
    targets = arrays[f"{name}/targets"][()] if f"{name}/targets" in arrays else None
    return Split(files, labels, keys, dict(skipped), targets)


KIND = Kind(_layout, _Settings, outdated_by=(), adopted=True, summary=("from", "n/train", "n/test", "size"))
