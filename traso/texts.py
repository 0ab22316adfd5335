"""Text files as people save them."""

import logging
from pathlib import Path

from charset_normalizer import from_bytes

from traso.errors import InputError

log = logging.getLogger(__name__)
MAX_BYTES = 512 << 20


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or Windows' Western encoding, which are what editors and spreadsheets write."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    found = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1e9, preemptive_behaviour=False)
    best = min(found, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if best is None or len(content) > MAX_BYTES or "\0" in (text := str(best)):
        raise InputError(f"{path} is no text in UTF-8, or is over {MAX_BYTES >> 20} MiB. Save it as UTF-8.")
    if best.encoding == "cp1252" and not text.isascii():
        log.warning("%s is not in UTF-8, and is read as Western European text.", path.name)
    return text.removeprefix("\ufeff")
