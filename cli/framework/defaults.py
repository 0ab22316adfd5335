"""`traso.toml`: defaults for the commands run in its folder."""

import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from traso.disk import home_path
from traso.errors import InputError, blame_input, check_choice

FILE = Path("traso.toml")
# These name the inputs or the result of one run, and a default would stand in the way of a pipe.
_NEVER = {"model", "strategy", "detector", "adversarial", "baseline"}
_NEVER |= {"out", "trust", "delete", "dry-run", "overwrite", "help"}
# Nor may a file that came with someone's project send the user's images away.
_NEVER.add("upload")
_OF_MODELS = ("arch", "label-model")
# Options that mean something else to these commands: more images, a setting of the loss, or a single budget.
_ONLY_IN_SECTION = {"detect": ["data"], "export": ["data"], "train": ["param"], "calibrate": ["eps", "norm"]}
_SAME_SECTION = {"calibrate-thresholds": "calibrate"}


def read_defaults(commands: Mapping[str, Any], command: str) -> dict[str, Any]:
    """Read a command's defaults, by its parameters' names. The whole file is checked."""
    if not FILE.is_file():
        return {}
    from traso.texts import read_text

    with blame_input(f"Cannot read {FILE}"):
        content = tomllib.loads(read_text(FILE))
    known = {name: _options(each) for name, each in commands.items()}
    anywhere = {key for options in known.values() for key in options}
    shared, own = dict[str, Any](), dict[str, Any]()
    for key, value in content.items():
        if not isinstance(value, dict):
            shared[_checked(key, value, anywhere)] = value
            continue
        section = check_choice(key, known, f"section of {FILE}:")
        entries = {_checked(inner, entry, known[section]): entry for inner, entry in value.items()}
        own |= entries if _SAME_SECTION.get(section, section) == _SAME_SECTION.get(command, command) else {}
    for key in _ONLY_IN_SECTION.get(_SAME_SECTION.get(command, command), ()):
        shared.pop(key, None)
    options = known[command]
    return {options[key].name: _as_given(options[key], key, v) for key, v in (shared | own).items() if key in options}


def _options(command: Any) -> dict[str, Any]:
    names = ((name, p) for p in command.params for name in (*p.opts, *p.secondary_opts) if name.startswith("--"))
    return {name.removeprefix("--"): parameter for name, parameter in names}


def _checked(key: str, value: Any, known: Any) -> str:
    key = check_choice(key.replace("_", "-"), sorted(known), f"option in {FILE}:")
    # The file may have come with someone else's project.
    is_program = key in _OF_MODELS and zipfile.is_zipfile(home_path(str(value)))
    if key in _NEVER or ".py:" in str(value) or is_program:
        what = f"--{key}" if key in _NEVER else "a program" if is_program else "a Python file"
        raise InputError(f"{FILE} cannot set {what}. Give that on the command line.")
    return key


def _as_given(option: Any, key: str, value: Any) -> Any:
    if isinstance(value, bool) != option.is_flag:
        raise InputError(f"{key} in {FILE} must {'' if option.is_flag else 'not '}be true or false.")
    if option.is_flag:
        return value != (f"--{key}" in option.secondary_opts)
    words = [str(word) for word in (value if isinstance(value, list) else [value])]
    return words if option.multiple else ",".join(words)
