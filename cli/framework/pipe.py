"""The line of JSON that one step hands to the next."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from traso.cli.output.terminal import Table, show
from traso.errors import InputError

_MAX_RECORD = 4 << 20


@dataclass(frozen=True)
class Record:
    artifacts: dict[str, list[Path]] = field(default_factory=dict)  # by kind
    experiment: str | None = None
    tags: dict[str, str] = field(default_factory=dict)


class NotDeliveredError(Exception):
    """The work is done, and stdout did not take the result."""


def read_record() -> Record:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("'-' reads the step before, but nothing is piped in. Pipe a step in, or leave '-' out.")
    return parse_record(sys.stdin.buffer.read(_MAX_RECORD))


def parse_record(content: bytes) -> Record:
    if not content.strip():
        raise InputError("The pipe is empty: the step before this one failed, or printed nothing.")
    try:
        record = json.loads(content)
        artifacts = {
            kind: [Path(path) for path in ([paths] if isinstance(paths, str) else paths)]
            for kind, paths in record["artifacts"].items()
        }
        tags = {key: value.strip() for key, value in record.get("tags", {}).items()}
        return Record(artifacts, record.get("experiment", "").strip() or None, tags)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError("The pipe holds no traso record. Expected the one line of JSON that a step prints.") from error


def artifact_paths(artifacts: Mapping[str, Sequence[Path]]) -> dict[str, str | list[str]]:
    from traso.store.hdf5.registry import kind_named

    return {
        kind: list(map(str, paths)) if kind_named(kind).several else str(paths[-1])
        for kind, paths in artifacts.items()
        if paths
    }


def emit(record: Mapping[str, Any], tables: Sequence[Table], *, as_json: bool) -> None:
    try:
        if as_json or not (sys.stdout and sys.stdout.isatty()):
            print(json.dumps(record, allow_nan=False), flush=True)
        else:
            show(tables)
    except OSError as error:
        # Or Python would fail again as it exits, over what is still in the buffer.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        cause = "the pipe is closed" if isinstance(error, BrokenPipeError) else error.strerror
        kept = f" The work is kept: {', '.join(record['outputs'])}" if record.get("outputs") else ""
        raise NotDeliveredError(f"Cannot print the result: {cause}.{kept}") from error
