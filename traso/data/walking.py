"""Which of the files under a folder are images."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from traso.data.decoding import image_format
from traso.data.files import as_text
from traso.data.names import some
from traso.errors import InputError

log = logging.getLogger(__name__)
Parts = tuple[str, ...]  # of a path from the folder
# Also of formats that traso cannot read, so that such a photograph is an error and is never passed over.
IMAGE_ENDING = (
    r"\.(?:avif|bmp|gif|jfif|jpe?g|p[bgnp]m|png|tiff?|webp|hei[cf]|jp2|jxl|dcm|dicom|exr|svg|dng|cr[23]|nef|arw)"
)
_IMAGE_NAME = re.compile(rf"{IMAGE_ENDING}$", re.IGNORECASE)
_UNFINISHED = re.compile(rf"{IMAGE_ENDING}(\.(part|crdownload|download|tmp)|\?.*)$", re.IGNORECASE)
_DOCUMENT = re.compile(
    r".*\.[a-z][\w-]{0,15}~?|.*\.7z|(readme|licen[cs]e|copying|notice|citation|authors|changelog|makefile|icon\r).*"
    r"|\w+sums|notes|_success",
    re.IGNORECASE | re.DOTALL,
)


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name))


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if _is_visible(entry.name) and entry.is_dir())


def walk(folder: Path) -> tuple[list[Parts], list[Parts]]:
    """The files that are or should be images, and all else: documents, and hidden files and folders."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot look into {error.filename}: {error.strerror}.")

    images, others = list[Parts](), list[Parts]()
    for parent, children, names in os.walk(folder, followlinks=True, onerror=refuse):
        here, above = Path(parent).resolve(), Path(parent).relative_to(folder).parts
        others += [(*above, child) for child in children if not _is_visible(child)]
        # A link back to a folder above would repeat its images.
        children[:] = [c for c in children if _is_visible(c) and not here.is_relative_to((here / c).resolve())]
        for name in names:
            (images if _is_visible(name) and _should_be_image(here, name) else others).append((*above, name))
    return sorted(images), sorted(others)


def report_passed_over(folder: Path, others: Sequence[Parts], why: str = "hidden or no images") -> None:
    if others:
        names = some(as_text("/".join(parts)) for parts in others)
        log.warning("Passed over %d file(s) in %s, which are %s: %s.", len(others), folder, why, names)


def _should_be_image(folder: Path, name: str) -> bool:
    """Pillow decides. What it cannot open is a broken image, unless its name says that it is something else."""
    if is_image_name(name) or _UNFINISHED.search(name) or not _DOCUMENT.fullmatch(name):
        return True
    return image_format(folder / name) is not None if (folder / name).is_file() else False


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "__pycache__")
