"""`traso sync`."""

import typer

from traso.cli.framework import options, pipe
from traso.cli.output import terminal


def command(
    store: options.StoreFolder = options.DEFAULT_STORE,
    experiment: options.Experiment = None,
    as_json: options.Json = False,
) -> None:
    """Fill MLflow from the store's artifacts, for steps that ran with --no-track or lost their server.

    Example: traso sync --store /shared/traso-store
    """
    from traso.cli.framework.housekeeping import tracking
    from traso.cli.framework.syncing import sync_store

    with terminal.reporting(quiet=False) as progress, tracking(store) as (found, tracker, workspace):
        filled, failed = sync_store(found, tracker, workspace, experiment, progress)
    record = {"command": "sync", "run_ids": list(filled), "metrics": {"runs": len(filled), "failed": failed}}
    table = terminal.Table(f"{len(filled)} runs filled in", ["run", "step"], list(filled.items()))
    pipe.emit(record, [table], as_json=as_json)
    if failed:
        terminal.say(f"error: {failed} step(s) could not be recorded whole, for the reasons above.")
        raise typer.Exit(1)
