"""The split and the class of each image in a folder."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from traso.data.decoding import image_format
from traso.data.files import Listing, Parts, as_text, is_image_name, report_passed_over, walk
from traso.data.names import AS_WRITTEN, class_key, one_spelling, some, split_named, splits_mentioned, words
from traso.errors import InputError

log = logging.getLogger(__name__)
_OF_IMAGES = ("images", "image", "imgs", "img", "jpegimages")
# A folder of such a name that stands alone only holds the data, and is no class.
_WRAPPERS = (*_OF_IMAGES, "data", "dataset", "files", "photos", "pictures", "jpg", "png", "unlabeled", "unlabelled")
_IF_CLASSES = f"If they are the classes, give {AS_WRITTEN}."


def list_folder(root: Path, *, exact: bool = False) -> Listing:
    """List `root/CLASS/…`, `root/SPLIT/CLASS/…`, `root/CLASS/SPLIT/…`, or the first two without the classes.

    With `exact`, the folders in the root, or in its splits, are the classes whatever their names.
    """
    images, others = walk(root)
    if any(len(parts) > 1 for parts in images):
        # Beside the folders, a file without an ending is far likelier a note than a broken image.
        notes = {p for p in images if len(p) == 1 and not is_image_name(p[0]) and not image_format(root / p[0])}
        images, others = [parts for parts in images if parts not in notes], [*others, *sorted(notes)]
    if not images:
        raise InputError(f"{root} has no images in it. Expected {root}/CLASS/IMAGE.png.")
    depth = 0 if exact else _unwrapped(root, images, 0)
    by_split = _by_split(root, images, depth, exact)
    splits = {split: _by_class(root, own, start, exact) for split, (own, start) in by_split.items()}
    if not exact:
        names = one_spelling(label for entries in splits.values() for _, label in entries)
        splits = {split: [(parts, names[label]) for parts, label in entries] for split, entries in splits.items()}
    _check_same_classes(root, {split: {label for _, label in entries} for split, entries in splits.items()})
    taken = {parts for entries in splits.values() for parts, _ in entries}
    report_passed_over(root, others)
    report_passed_over(root, [parts for parts in images if parts not in taken], "images of no class or no split")
    listing = Listing(root, {split: [("/".join(p), label) for p, label in own] for split, own in splits.items()})
    if not listing.classes and (table := next(root.glob("*.csv"), None)):
        log.warning("The images in %s have no labels. If %s holds them, give that file.", root, table.name)
    return listing


def list_unlabelled(path: Path) -> Listing:
    """One image, or every image under a folder."""
    images, others = ([(path.name,)], []) if path.is_file() else walk(path) if path.is_dir() else ([], [])
    if not images:
        raise InputError(f"Found no images at {path}.")
    report_passed_over(path, others)
    return Listing(path.parent if path.is_file() else path, {"test": [("/".join(parts), "") for parts in images]})


def _folders(images: Iterable[Parts], depth: int) -> dict[str, list[Parts]]:
    """The folders so far below the root, each with its images."""
    found: dict[str, list[Parts]] = {}
    for parts in images:
        if len(parts) > depth + 1:
            found.setdefault(parts[depth], []).append(parts)
    return found


def _unwrapped(root: Path, images: Sequence[Parts], depth: int) -> int:
    """The depth past any folders that only wrap the data, as an unpacked archive has them."""
    while len(folders := _folders(images, depth)) == 1:
        ((name, own),) = folders.items()
        above, inner = root.joinpath(*own[0][:depth]), _folders(own, depth + 1)
        doubled = name == above.name and (inner or split_named(name))
        wraps = doubled or "".join(words(name)) in _WRAPPERS or (inner and all(map(split_named, inner)))
        if len(images) > 2 * len(own):
            break
        if not wraps:
            if len(inner) > 1 and not split_named(name):
                raise InputError(
                    f"{above} has only the folder {name}, which could be one class or hold the classes "
                    f"({some(inner)}). Give {above / name}, or for one class {AS_WRITTEN}."
                )
            break
        depth += 1
    return depth


def _by_split(root: Path, images: list[Parts], depth: int, exact: bool) -> dict[str, tuple[list[Parts], int]]:
    """For each split its images, and the depth at which their classes are looked for."""
    folders, place = _folders(images, depth), root.joinpath(*max(images, key=len)[:depth])
    named = {name: split for name in folders if (split := split_named(name))}
    nested = any(_folders(folders[name], depth + 1) for name in named)
    # "train" is also a class of vehicle: a split holds class folders, or has only other splits beside it.
    if exact and (not nested or len(named) == 1 < len(folders)):
        return {"test": (images, depth)}
    if not nested and (not named or len(named) < len(folders)):
        _check_no_splits(place, folders, depth)
        inner = _folders(images, depth + 1)
        holds_all = sum(map(len, inner.values())) == sum(map(len, folders.values()))
        if not (inner and holds_all and all(map(split_named, inner))):
            return {"test": (images, depth)}
        return {split: (inner[name], depth) for split, name in _one_each(place / next(iter(folders)), inner).items()}
    chosen = _one_each(place, named)
    classes = {inner for name in named for inner in _folders(folders[name], depth + 1)}
    for name, own in folders.items():
        like_a_split = splits_mentioned(name) or not classes.isdisjoint(_folders(own, depth + 1))
        if name not in named and (like_a_split or chosen.keys() == {"train"}):
            raise InputError(
                f"{place} has the split(s) {some(named)}, and images in {name}, which is none that traso knows. "
                "Name the splits train, val and test and move the rest elsewhere, or give one folder."
                + (f" {_IF_CLASSES}" if len(named) == 1 else "")
            )
    return {
        split: (folders[name], depth + 1 if exact else _unwrapped(root, folders[name], depth + 1))
        for split, name in chosen.items()
    }


def _one_each(place: Path, names: Iterable[str]) -> dict[str, str]:
    """The folder of each split."""
    found: dict[str, str] = {}
    for name in names:
        if (first := found.setdefault(split := str(split_named(name)), name)) != name:
            raise InputError(f"Both {first} and {name} in {place} could be the {split} split. Move one elsewhere.")
    return found


def _check_no_splits(place: Path, folders: dict[str, list[Parts]], depth: int) -> None:
    """Refuse folders that would become classes, though their names say that they are splits."""
    mentions = {name: found for name in folders if (found := splits_mentioned(name))}
    likely = [
        name
        for name in mentions
        if split_named(name) or len(mentions) == len(folders) or len(_folders(folders[name], depth + 1)) > 1
    ]
    if len({split for name in likely for split in mentions[name]}) > 1:
        raise InputError(
            f"{some(likely)} in {place} look like splits and no classes. "
            f"Give one of them, or name the splits train, val and test and move the rest elsewhere. {_IF_CLASSES}"
        )


def _by_class(root: Path, images: Sequence[Parts], depth: int, exact: bool) -> list[tuple[Parts, str]]:
    folders, place = _folders(images, depth), root.joinpath(*max(images, key=len)[:depth])
    if not folders:
        return [(parts, "") for parts in images]
    labels = {name: as_text(name) for name in folders}
    in_classes = [(parts, labels[name]) for name, own in folders.items() for parts in own]
    if (loose := len(images) - len(in_classes)) > len(in_classes):
        raise InputError(
            f"{place} has {loose} images of its own, and {len(in_classes)} in folders that could be classes. "
            "Move one or the other elsewhere."
        )
    if not exact:
        _check_classes(place, folders, depth)
    return in_classes


def _check_classes(place: Path, folders: dict[str, list[Parts]], depth: int) -> None:
    """Refuse folders that are unlikely to be one class each."""
    spellings, holders = dict[str, str](), dict[Parts, str]()
    for name, own in folders.items():
        if "".join(words(name)) in _OF_IMAGES and name.isalpha():
            raise InputError(f"{some(folders)} in {place} do not look like classes. Give {place / name}. {_IF_CLASSES}")
        if (twin := spellings.setdefault(class_key(name), name)) != name and len(name) > 1:
            raise InputError(f"{twin} and {name} in {place} could be one class or two. Merge them. {_IF_CLASSES}")
        inner = sorted({parts[depth + 1 : -1] for parts in own} - {()})
        shared = [path for path in inner if holders.setdefault(path, name) != name]
        if len(shared) > 1:
            raise InputError(
                f"{holders[shared[0]]} and {name} in {place} hold the same folders ({some(map('/'.join, shared), 3)}), "
                f"as splits do. Give one of them, or name them train, val and test. {_IF_CLASSES}"
            )
        if len(splits := {split_named(path[0]) for path in inner} - {None}) > 1:
            raise InputError(
                f"{place / name} has {len(splits)} splits, and not every image in {place} is in one. "
                "Arrange them as SPLIT/CLASS/IMAGE."
            )


def _check_same_classes(root: Path, labels: dict[str, set[str]]) -> None:
    names = set().union(*labels.values())
    if "" in names and len(names) > 1:
        bare = next(split for split, own in labels.items() if "" in own)
        raise InputError(
            f"The {bare} split of {root} has no class folders, and another has. "
            "Move it elsewhere, or give one split's folder or its table of labels."
        )
    if "train" in labels and (unseen := names - labels["train"]):
        raise InputError(
            f"{root} has a class folder {min(unseen)!r} that its training split lacks. "
            "Every split needs the same class folders; move any images without labels elsewhere."
        )
