"""Texts without the folders of this machine, for what goes to other people."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from traso.disk import home_path

_FRACTION = re.compile(r"(?<![^\s,:=(])([\d.]*\d)/(\d[\d.]*)(?![^\s,)])")
_ABSOLUTE = re.compile(r"(?<![^\s,:=(])(?:~\w*|\.{0,2}|[A-Za-z]:)[/\\](?:.*[/\\])?", re.DOTALL)
_ANY = re.compile(r"\A.*[/\\](?=[^/\\])|[/\\]+$", re.DOTALL)


def file_names(value: Any) -> Any:
    """Cut each text in an option's value or a setting down to its last name, since any may be a path. 8/255 stays."""
    if isinstance(value, Mapping):
        # traso makes the labels, in which a slash parts an attack from its budget.
        return {file_names(key): own if key == "label" else file_names(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [file_names(item) for item in value]
    return _cut(_ANY, value) if isinstance(value, str) else value


def without_folders(text: str) -> str:
    """Cut the folders out of a sentence, in which a path is known by how it starts."""
    return _cut(_ABSOLUTE, text)


def _cut(folders: re.Pattern[str], text: str) -> str:
    # The home folder's last name is the user's own.
    text = "~" if Path(text) == home_path("~") else text
    return folders.sub("", _FRACTION.sub("\\1\0\\2", text)).replace("\0", "/")
