"""Text files as people save them."""

import logging
from pathlib import Path

from charset_normalizer import from_bytes

from traso.errors import InputError

log = logging.getLogger(__name__)
MAX_BYTES = 512 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    """Read a file in UTF-8, UTF-16 or Windows-1252, which are what editors and spreadsheets write."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    # With a sample of one character the library guesses no language, which on a few names would misread UTF-8.
    found = from_bytes(
        content, steps=1, chunk_size=1, threshold=1e9, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if found is None or len(content) > MAX_BYTES or "\0" in (text := str(found)):
        raise InputError(f"{path} is no text in UTF-8, or is over {MAX_BYTES >> 20} MiB. Save it as UTF-8.")
    if found.encoding == "cp1252" and not text.isascii():
        log.warning("%s is not in UTF-8, and is read as Western European text.", path.name)
    return text.removeprefix("\ufeff")
