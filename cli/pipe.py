"""The line of JSON that one step hands to the next."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from traso.cli.terminal import Table, show
from traso.errors import InputError

_MAX_RECORD = 4 << 20
_SEVERAL = "adversarial"


def read_record() -> dict[str, list[Path]]:
    """The artifacts of the step before, by kind."""
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("'-' reads the step before, but nothing is piped in. Pipe a step in, or leave '-' out.")
    content = sys.stdin.buffer.read(_MAX_RECORD)
    if not content.strip():
        raise InputError("The pipe is empty: the step before this one failed, or printed nothing.")
    try:
        artifacts = json.loads(content)["artifacts"]
        return {
            kind: [Path(p) for p in ([paths] if isinstance(paths, str) else paths)] for kind, paths in artifacts.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError("The pipe holds no traso record. Expected the one line of JSON that a step prints.") from error


def artifact_paths(artifacts: Mapping[str, Sequence[Path]]) -> dict[str, str | list[str]]:
    return {
        kind: list(map(str, paths)) if kind == _SEVERAL else str(paths[-1])
        for kind, paths in artifacts.items()
        if paths
    }


def emit(record: Mapping[str, Any], tables: Sequence[Table], *, as_json: bool) -> None:
    if as_json or not sys.stdout.isatty():
        print(json.dumps(record, allow_nan=False), flush=True)
    else:
        show(tables)
