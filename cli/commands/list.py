"""`traso list`."""

from typing import Annotated

from typer import Argument

from traso.cli.framework import options, pipe
from traso.cli.framework.startup import importing
from traso.cli.output import terminal
from traso.cli.output.naming import summary_of
from traso.errors import check_choice


def command(
    kind: Annotated[str | None, Argument(help="Only this kind, such as model.", show_default=False)] = None,
    store: options.StoreFolder = options.DEFAULT_STORE,
    as_json: options.Json = False,
) -> None:
    """List the artifacts in the store, newest first.

    Example: traso list model
    """
    # Opening an artifact imports its kind.
    with importing(), terminal.reporting(quiet=True):
        from traso.cli.framework.housekeeping import tidy_store
        from traso.store.hdf5.registry import KINDS
        from traso.store.workspace.catalog import Store

        tidy_store(Store(store))
        artifacts = Store(store).newest_first(kind and check_choice(kind, KINDS, "kind"))
    entries, rows = [], []
    for artifact in artifacts:
        created, summary = artifact.provenance.get("created"), summary_of(artifact)
        facts = {"name": artifact.name, "kind": artifact.kind, "digest": artifact.digest, "path": str(artifact.path)}
        entries.append({**facts, "created": created, "summary": summary})
        rows.append([artifact.name, str(created)[:16].replace("T", " "), summary])
    table = terminal.Table(f"{len(rows)} artifacts in {store}", ["name", "made (UTC)", ""], rows)
    pipe.emit({"command": "list", "entries": entries}, [table], as_json=as_json)
