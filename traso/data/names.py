"""What the names of splits and classes mean, however people spell them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from traso.errors import InputError

log = logging.getLogger(__name__)
SPLIT_NAMES = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation")
    | dict.fromkeys(("test", "testing", "holdout"), "test")
)
_FILLER = "(?:final|seg|data|set|split|images?|imgs?)*"
_SPLIT = re.compile(f"{_FILLER}({'|'.join(SPLIT_NAMES)}){_FILLER}")
_NO_VALUE = re.compile(r"[\W_]*|#?n[/.]?a\.?|<na>|nan|null|\\n|tbd|todo|unlabell?ed|\(blank\)|#[\w/]+[!?]")
# Each of these is a class in some data sets, and marks a gap among class indices.
_NO_INDEX = ("none", "unknown", "missing")
_FEWEST_CASE_PAIRS = 5
AS_WRITTEN = "import-data --exact-classes"


def words(name: str) -> list[str]:
    """Its runs of letters in lower case. A capital may start one, as in TrueLabel."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_named(name: str) -> str | None:
    """The split that a name such as val, Final_Test or train2017 stands for."""
    found = _SPLIT.fullmatch("".join(words(name)))
    return SPLIT_NAMES[found[1]] if found else None


def splits_mentioned(name: str) -> set[str]:
    """The splits that any word of a name stands for, as in pets_test, though it may mean otherwise, as in test_tube."""
    return {split for word in words(name) if (split := split_named(word))}


def is_blank(cell: str) -> bool:
    """Whether it is empty, or one of the marks that people and spreadsheets put for no value."""
    return bool(_NO_VALUE.fullmatch(cell.strip().lower()))


def missing_labels(labels: Iterable[str]) -> set[str]:
    """Those that stand for no label."""
    distinct = set(labels)
    missing = set(filter(is_blank, distinct))
    gaps = {label for label in distinct if label.lower() in _NO_INDEX or re.fullmatch(r"-\d+", label)}
    indices = distinct - missing - gaps
    # −1 and 1 are two classes.
    are_indices = all(map(str.isdecimal, indices)) and ("0" in indices or len(indices) > 1)
    return missing | gaps if are_indices else missing


def whole_number(cell: str) -> str:
    """3 for the "3.0", "3,0" or "3.000e+00" that a spreadsheet or NumPy makes of it. Any other cell as it is."""
    if re.fullmatch(r"-?\d{1,15}([.,]0+|(\.\d+)?[eE][-+]\d\d)", cell):
        number = float(cell.replace(",", "."))
        return str(int(number)) if number.is_integer() else cell
    return cell


def class_key(label: str) -> str:
    """A key that is the same for Cat, cat and "cat.", and for 3, 03 and 3.0."""
    key = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold())
    key = key.strip(" '\"“”‘’\u200b\ufeff").rstrip(" .,;:!")
    key = re.sub(r"(?<=[^\W\d])-(?=[^\W\d])", " ", key)
    return re.sub(r"^0+(?=\d+$)", "", whole_number(key)) or label


def one_spelling(labels: Iterable[str]) -> dict[str, str]:
    """For each label, the name of its class."""
    counts, groups = Counter(labels), dict[str, list[str]]()
    styles: Counter[tuple[bool, bool]] = Counter()
    for label, count in counts.items():
        groups.setdefault(class_key(label), []).append(label)
        styles[_style(label)] += count
    letters = [key for key, group in groups.items() if len(key) == 1 and len({key, key.upper()} & {*group}) == 2]
    if 0 < len(letters) < _FEWEST_CASE_PAIRS:
        raise InputError(
            f"The labels {letters[0].upper()!r} and {letters[0]!r} could be one class or two. "
            f"Spell them alike, or keep them apart with {AS_WRITTEN}."
        )
    names: dict[str, str] = {}
    for key, group in groups.items():
        # One style for all classes, since capitals sort first and would change their order.
        best = min(group, key=lambda n: (not n[-1:].isalnum(), -styles[_style(n)], -counts[n], len(n), n))
        # An alphabet in both cases has a class for each.
        names |= {label: label if key in letters else best for label in group}
    if merged := [f"{label!r} as {name!r}" for label, name in names.items() if label != name]:
        log.warning("Read %s. To keep such classes apart, give %s.", some(merged), AS_WRITTEN)
    return names


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few, for a message."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def _style(label: str) -> tuple[bool, bool]:
    return label[:1].isupper(), label.isupper()
