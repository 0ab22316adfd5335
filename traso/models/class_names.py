"""The names of a model's outputs, from a file."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from traso.errors import InputError, blame_input
from traso.texts import read_text

# Keys under which a larger JSON file keeps them.
_HOLDERS = ("id2label", "idx_to_class", "label2id", "class_to_idx", "classes", "class_names", "labels", "names")
_NUMBERED = re.compile(r"(\d+)(\s*[:,;\t]\s*|\s+)([^\W\d].*)")


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read names: one a line, perhaps after its index; or in JSON a list, a `class_to_idx` or an `id2label`."""
    with blame_input(f"Cannot read class names from {path}", "Expected one a line, or a JSON list."):
        text = read_text(path).strip()
        is_json = path.suffix.lower() == ".json" or text[:1] + text[-1:] == "{}" or re.match(r'\[\s*"', text)
        names = _from_json(json.loads(text, object_pairs_hook=_without_repeats)) if is_json else _from_lines(text)
        if "" in names:
            raise ValueError(f"class {names.index('')} has no name")
    if len(names) < 2:
        raise InputError(f"{path} names {len(names)} class(es). Put each of the model's outputs on a line of its own.")
    return tuple(names)


def _from_lines(text: str) -> list[str]:
    lines = [line for line in map(_name, text.splitlines()) if line and not line.startswith("# ")]
    numbered = [found for line in lines if (found := _NUMBERED.fullmatch(line))]
    # "1 euro" and "2 euro" are names.
    if len(numbered) == len(lines) == len({found[3] for found in numbered}):
        return _in_order([(found[1], found[3]) for found in numbered]) or lines
    return lines


def _from_json(content: Any) -> list[str]:
    if isinstance(content, dict):
        content = next((content[key] for key in _HOLDERS if isinstance(content.get(key), dict | list)), content)
    if isinstance(content, list):
        return list(map(_name, content))
    if not isinstance(content, dict):
        raise ValueError("it is no list")
    pairs = [(_name(key), _name(value)) for key, value in content.items()]
    by_value = _in_order([(value, key) for key, value in pairs])
    # A JSON key is always text, so a value that is a number is the index.
    by_key = None if by_value and not any(isinstance(v, str) for v in content.values()) else _in_order(pairs)
    if by_key and by_value and by_key != by_value:
        raise ValueError("both its keys and its values could be the indices")
    if not (names := by_key or by_value):
        raise ValueError("its indices do not run from 0 without a gap")
    return names


def _in_order(pairs: Sequence[tuple[str, str]]) -> list[str] | None:
    """The names of (index, name) pairs, or None if those are not the indices from 0."""
    by_index = {int(index): name for index, name in pairs if index.isdecimal()}
    return [by_index[n] for n in range(len(pairs))] if by_index.keys() == set(range(len(pairs))) else None


def _name(entry: Any) -> str:
    # Keras keeps each class as its WordNet id and its name.
    entry = entry[-1] if isinstance(entry, list) and entry else entry
    if isinstance(entry, bool) or not isinstance(entry, str | int | float):
        raise ValueError(f"{json.dumps(entry)[:40]} is no name and no index")
    name = str(int(entry) if isinstance(entry, float) and entry.is_integer() else entry)
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has the key {repeated[0]!r} twice")
    return dict(pairs)
