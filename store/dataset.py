"""The `dataset` artifact."""

import numpy as np

from traso.data.dataset import Dataset, Files, Split
from traso.store.artifact import Artifact, RowsOnDisk
from traso.store.writer import Writer

_PIECE_BYTES = 16 << 20
_FILES_AT_ONCE = 32


def write_dataset(writer: Writer, dataset: Dataset) -> None:
    for name, split in dataset.splits.items():
        writer.put_all(f"{name}/", {"labels": split.labels, "keys": split.keys})
        if isinstance(split.images, Files):
            _write_files(writer, name, split.images)
            continue
        count = max(1, _PIECE_BYTES // split.images[np.arange(1)].nbytes)
        for start in range(0, len(split), count):
            writer.append(f"{name}/images", split.images[np.arange(start, min(start + count, len(split)))])
    writer.settings |= {key: getattr(dataset, key) for key in ("classes", "channels", "size", "flips")}
    writer.results |= {f"n/{name}": len(split) for name, split in dataset.splits.items()}


def read_dataset(artifact: Artifact) -> Dataset:
    names = [name.removesuffix("/labels") for name in artifact.arrays if name.endswith("/labels")]
    splits = {name: _read_split(artifact, name) for name in names}
    settings = artifact.settings
    size = (settings["size"][0], settings["size"][1]) if settings["size"] else None
    return Dataset(splits, tuple(settings["classes"]), settings["channels"], size, settings["flips"])


def _write_files(writer: Writer, split: str, files: Files) -> None:
    sizes = [0]
    for start in range(0, len(files.names), _FILES_AT_ONCE):
        contents = [files.read(row) for row in range(start, min(start + _FILES_AT_ONCE, len(files.names)))]
        sizes += map(len, contents)
        writer.append(f"{split}/files", np.frombuffer(b"".join(contents), np.uint8))
    writer.put(f"{split}/offsets", np.cumsum(sizes))
    writer.put_texts(f"{split}/names", files.names)


def _read_split(artifact: Artifact, name: str) -> Split:
    arrays = artifact.arrays
    labels, keys = arrays[f"{name}/labels"][()], arrays[f"{name}/keys"][()]
    if f"{name}/images" in arrays:
        return Split(RowsOnDisk(arrays[f"{name}/images"]), labels, keys)
    content, offsets = arrays[f"{name}/files"], arrays[f"{name}/offsets"][()]
    files = Files(lambda row: content[offsets[row] : offsets[row + 1]].tobytes(), artifact.texts(f"{name}/names"))
    return Split(files, labels, keys)
