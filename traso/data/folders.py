"""Which images a folder holds, and of which split and class."""

import logging
import os
from pathlib import Path

from traso.data.dataset import SPLIT_NAMES
from traso.data.decoding import SUFFIXES, UNREAD_SUFFIXES
from traso.data.files import Listing, as_text
from traso.errors import InputError

log = logging.getLogger(__name__)


def list_folder(root: Path) -> Listing:
    """`root/CLASS/…`, `root/SPLIT/CLASS/…`, or either without the classes."""
    folders = subfolders(root)
    split_folders = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    # "train" is also a class of vehicle: a split holds class folders, or has only other splits beside it.
    if split_folders != folders and not any(subfolders(folder) for folder in split_folders):
        split_folders = []
    elif others := [folder.name for folder in folders if folder not in split_folders]:
        log.warning("Left out of %s, since they are no split: %s.", root, ", ".join(others))
    splits: dict[str, list[tuple[str, str]]] = {}
    for top in split_folders or [root]:
        found = _by_class(top)
        entries = [(f"{top.name}/{name}", label) for name, label in found] if split_folders else found
        splits.setdefault(SPLIT_NAMES[top.name.lower()] if split_folders else "test", []).extend(entries)
    labels = {split: {label for _, label in entries} for split, entries in splits.items()}
    names = set().union(*labels.values())
    if "" in names and len(names) > 1:
        bare = next(split for split, own in labels.items() if "" in own)
        raise InputError(f"The {bare} split of {root} has no class folders, and another has. Move it elsewhere.")
    if "train" in labels and (unseen := names - labels["train"]):
        raise InputError(
            f"{root} has a class folder {min(unseen)!r} that its training split lacks. "
            "Every split needs the same class folders; move any images without labels elsewhere."
        )
    if len(names) > 1 and all(name.lower().startswith(("train", "test", "val")) for name in names):
        raise InputError(f"{', '.join(sorted(names))} in {root} look like splits and no classes. Give one of them.")
    if names == {""} and (table := next(root.glob("*.csv"), None)):
        log.warning("The images in %s have no labels. If %s holds them, give that file.", root, table.name)
    return Listing(root, splits)


def list_unlabelled(path: Path) -> Listing:
    """One image, or every image under a folder."""
    names = [path.name] if path.is_file() else image_files(path) if path.is_dir() else []
    if not names:
        raise InputError(f"Found no images at {path}.")
    return Listing(path.parent if path.is_file() else path, {"test": [(name, "") for name in names]})


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if _is_visible(entry.name) and entry.is_dir())


def image_files(folder: Path) -> list[str]:
    """Their paths from the folder."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot look into {error.filename}: {error.strerror}.")

    found = []
    for parent, children, names in os.walk(folder, followlinks=True, onerror=refuse):
        here, above = Path(parent).resolve(), Path(parent).relative_to(folder).parts
        # A link back to a folder above would repeat its images.
        children[:] = [c for c in children if _is_visible(c) and not here.is_relative_to((here / c).resolve())]
        found += [(*above, name) for name in names if is_image_name(name) and _is_visible(name)]
    return ["/".join(parts) for parts in sorted(found)]


def is_image_name(name: str) -> bool:
    """Also of a format that traso cannot read, so that such a photograph is never passed over in silence."""
    return name.lower().endswith(SUFFIXES + UNREAD_SUFFIXES)


def _by_class(top: Path) -> list[tuple[str, str]]:
    names = image_files(top)
    if not names:
        raise InputError(f"{top} has no images in it. Expected {top}/CLASS/IMAGE.png.")
    in_classes = [(name, as_text(name.partition("/")[0])) for name in names if "/" in name]
    if not in_classes:
        return [(name, "") for name in names]
    if (loose := len(names) - len(in_classes)) > len(in_classes):
        raise InputError(
            f"{top} has {loose} images of its own, and {len(in_classes)} in folders that could be classes. "
            "Move one or the other elsewhere."
        )
    if loose:
        log.warning("Left out %d image(s) directly in %s, since they have no class.", loose, top)
    return in_classes


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "__pycache__")
