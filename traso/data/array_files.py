"""Data sets in `.npz`, `.npy` and IDX files. An array's name says what it holds."""

import logging
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from traso.callbacks import Progress
from traso.data.arrays import from_arrays
from traso.data.dataset import Dataset, Hints
from traso.data.names import SPLIT_NAMES, some
from traso.data.ondisk import ArrayOnDisk, npy_header, read_array_file, unpacked
from traso.data.pixels import Array, Stack
from traso.errors import InputError, blame_input

log = logging.getLogger(__name__)
_ROLES = dict.fromkeys(("x", "images", "image", "imgs", "data"), "images")
_ROLES |= dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels")
_SPLITS = SPLIT_NAMES | {"t10k": "test"}
# What np.savez calls arrays that were given without names.
_BY_POSITION = {"arr_0": "x", "arr_1": "y"}
_ENDING = re.compile(r"(\.npy|[-._]idx\d[-._]\w+|\.idx)(\.gz)?$", re.IGNORECASE)


def is_array_file(path: Path) -> bool:
    return bool(_ENDING.search(path.name)) and not path.name.startswith(".") and path.is_file()


def read_npz(path: Path, hints: Hints, progress: Progress) -> Dataset:
    with blame_input(f"Cannot read {path} as a .npz file"), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}

        def read(key: str) -> ArrayOnDisk:
            with archive.open(members[key]) as stream:
                return unpacked(stream, npy_header(stream))

        def shape_of(key: str) -> tuple[int, ...]:
            with suppress(ValueError), archive.open(members[key]) as stream:
                return npy_header(stream)[0]
            return ()

        meanings = {key: _meaning(key if members.keys() - _BY_POSITION else _BY_POSITION[key]) for key in members}
        known = {key: (role, split) for key, (role, split, rest) in meanings.items() if role and not rest}
        # An array that could be the labels under another name must not be passed over in silence.
        if not (pairs := _paired(known.items(), path)) or (len(known) == len(pairs) < len(members)):
            raise InputError(
                f"{path} holds {', '.join(list(members)[:12]) or 'nothing'}. "
                "Expected x and y, or x_train, y_train, x_test and y_test."
            )
        unused = sorted(members.keys() - known.keys() - {"classes"})
        if "test" not in pairs and (stacks := [key for key in unused if len(shape_of(key)) > 2]):
            raise InputError(
                f"{path} has no test split, and {stacks[0]} in it could be one. "
                "Name the test images x_test and their labels y_test, or save the file without that array."
            )
        _report_unused(path, unused)
        splits = {name: (read(x), read(y)[:] if y else None) for name, (x, y) in pairs.items()}
        classes = read("classes")[:].astype(str).ravel().tolist() if "classes" in members else []
    return from_arrays(splits, classes, hints, progress)


def read_array_files(path: Path, hints: Hints, progress: Progress) -> Dataset:
    """Read a folder of arrays, or a file of images. Its labels are in the file whose name differs only by saying so."""
    folder, labels = path if path.is_dir() else path.parent, hints.labels
    # Downloads often leave a file both packed and unpacked. The second comes later here, and stands.
    files = {_ENDING.sub("", file.name): file for file in sorted(folder.iterdir(), reverse=True) if is_array_file(file)}
    meanings = {name: _meaning(name) for name in files}
    if path.is_dir():
        pairs = _paired([(name, (role, split)) for name, (role, split, _) in meanings.items() if role], path)
        chosen = {split: (files[x], files[y] if y else None) for split, (x, y) in pairs.items()}
        if not chosen or (len(files) > len(chosen) and not any(y for _, y in chosen.values())):
            raise InputError(f"Cannot tell which files in {path} hold the images. Give one, with --labels FILE.")
        _report_unused(path, sorted(files.keys() - {name for pair in pairs.values() for name in pair}))
    else:
        wanted = ("labels", *_meaning(_ENDING.sub("", path.name))[1:])
        beside = [file for name, file in files.items() if meanings[name] == wanted]
        # One file of labels may serve many of images, as in CIFAR-10-C.
        beside = beside or [file for name, file in files.items() if meanings[name] == (*wanted[:2], [])]
        if len(beside) > 1 and not labels:
            raise InputError(f"{beside[0].name} or {beside[1].name} could be the labels. Say which, with --labels.")
        if not (labels or beside) and len(files) > 1:
            log.warning("%s has no labels. If another file holds them, name it with import-data --labels.", path.name)
        chosen = {"test": (path, labels or next(iter(beside), None))}
    splits: dict[str, tuple[Stack, Array | None]] = {
        split: (read_array_file(x), read_array_file(y)[:] if y else None) for split, (x, y) in chosen.items()
    }
    dataset = from_arrays(splits, (), hints, progress)
    # IDX files nearly always hold digits or letters.
    return replace(dataset, flips=all(".npy" in x.name.lower() for x, _ in chosen.values()))


def _report_unused(path: Path, names: list[str]) -> None:
    if marks := [name for name in names if re.search("split|is_?(train|test|val)", name.lower())]:
        raise InputError(f"{marks[0]} of {path} marks a split. Save the two parts as x_train and x_test instead.")
    if names:
        log.warning("The array(s) %s of %s are not used.", some(names), path.name)


def _meaning(name: str) -> tuple[str | None, str, list[str]]:
    """The role and the split that a name gives, and its other words."""
    words = re.split(r"[_\-/ .]", name.lower())
    roles, splits = ({table[word] for word in words if word in table} for table in (_ROLES, _SPLITS))
    rest = [word for word in words if word not in _ROLES and word not in _SPLITS]
    return (roles.pop() if len(roles) == 1 else None), min(splits, default=""), rest


def _paired(arrays: Iterable[tuple[str, tuple[str, str]]], where: Path) -> dict[str, tuple[str, str | None]]:
    """For each split, the name of its images and of its labels. Empty if they do not pair up."""
    found: dict[str, dict[str, str]] = {}
    for name, (role, split) in arrays:
        if (first := found.setdefault(split, {}).setdefault(role, name)) != name:
            raise InputError(f"{where} has more than one array that could be {name}: also {first}. Keep one of them.")
    if "" in found and "train" not in found:
        found["train"] = found.pop("")
    if "" in found or not all("images" in roles for roles in found.values()):
        return {}
    return {split: (roles["images"], roles.get("labels")) for split, roles in found.items()}
