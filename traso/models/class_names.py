"""The names of a model's outputs, from a file."""

import json
from pathlib import Path

from traso.errors import InputError, blame_input
from traso.texts import read_text


def read_class_names(path: Path) -> tuple[str, ...]:
    """One a line; or in JSON a list, a `class_to_idx` or an `id2label`."""
    with blame_input(f"Cannot read class names from {path}", "Expected one a line, or a JSON list."):
        text = read_text(path)
        names = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
        if isinstance(names, dict):
            names = names.get("id2label", names)
            by_place = {int(v if isinstance(v, int) else k): k if isinstance(v, int) else v for k, v in names.items()}
            if sorted(by_place) != list(range(len(names))):
                raise ValueError("its indices do not run from 0 without a gap")
            names = [by_place[place] for place in range(len(names))]
        if not isinstance(names, list):
            raise ValueError("it is no list")
        # Keras keeps each class as its WordNet id and its name.
        names = [name for entry in names if (name := (entry[-1] if isinstance(entry, list) else entry).strip())]
    if len(names) < 2:
        raise InputError(f"{path} names {len(names)} class(es). Put each of the model's outputs on a line of its own.")
    return tuple(names)
