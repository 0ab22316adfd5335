"""`traso inspect`."""

from typing import Annotated

from typer import Argument

from traso.cli.framework import options, pipe
from traso.cli.output.terminal import Table

_MOST_ARRAYS, _MOST_CHARACTERS = 24, 300


def command(
    artifact: Annotated[str, Argument(help="A file, a name from `traso list`, or the start of a digest.")],
    store: options.StoreFolder = options.DEFAULT_STORE,
    as_json: options.Json = False,
) -> None:
    """Check an artifact against its digest, and show what it holds and came from.

    Example: traso inspect model-3f9c12
    """
    from traso.cli.framework.housekeeping import tidy_store
    from traso.store.hdf5.artifact import JSON_ATTRIBUTES, name_of
    from traso.store.hdf5.digest import flattened
    from traso.store.workspace.catalog import Store

    tidy_store(Store(store))
    found = Store(store).get(artifact)
    arrays = {name: {"shape": array.shape, "dtype": str(array.dtype)} for name, array in found.arrays.items()}
    facts = {"kind": found.kind, "digest": found.digest, "path": str(found.path), "run_id": found.run_id or None}
    parts = {key: getattr(found, key) for key in JSON_ATTRIBUTES}
    inputs = [[kind, name_of(kind, digest)] for kind, digests in found.inputs.items() for digest in digests]
    listed = [[name, array["shape"], array["dtype"]] for name, array in list(arrays.items())[:_MOST_ARRAYS]]
    more = f"And {len(arrays) - len(listed)} more; --json lists them." if len(arrays) > len(listed) else ""
    tables = [Table(found.name, ["", ""], list(facts.items())), Table("Inputs", ["", ""], inputs)]
    tables += [
        Table(key.title(), ["", ""], [(name, _short(value)) for name, value in flattened(parts[key])])
        for key in ("settings", "results", "provenance")
    ]
    tables.append(Table("Arrays", ["", "", ""], listed, more))
    record = {"command": "inspect", **facts, **parts, "arrays": arrays}
    pipe.emit(record, [table for table in tables if table.rows], as_json=as_json)


def _short(value: object) -> object:
    return value if len(str(value)) <= _MOST_CHARACTERS else f"{str(value)[:_MOST_CHARACTERS]}…"
