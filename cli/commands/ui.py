"""`traso ui`."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Exit

from traso.cli.framework import options
from traso.cli.framework.options import option
from traso.cli.output import terminal
from traso.errors import InputError, blame_input

if TYPE_CHECKING:
    from traso.store.tracking.tracker import Tracker

_HOST, _MOST_EXPERIMENTS = "127.0.0.1", 5


def command(
    port: Annotated[int, option("On this machine alone.", "Server", min=1, max=65535)] = 5000,
    store: options.StoreFolder = options.DEFAULT_STORE,
) -> None:
    """Show the store's runs in MLflow's web interface, until Ctrl-C.

    Example: traso ui --port 5050
    """
    from traso.cli.framework.housekeeping import tracking
    from traso.store.tracking import mlflow_link
    from traso.store.tracking.mlflow_database import database_uri

    if os.environ.pop("MLFLOW_TRACKING_URI", None):
        terminal.say("MLFLOW_TRACKING_URI is set, and the runs that went there are not among these.")
    with blame_input(f"Cannot listen on port {port}", "Give another --port."), socket.create_server((_HOST, port)):
        pass
    with tracking(store) as (found, tracker, _):
        if not (database := found.root / "mlflow.db").exists():
            raise InputError(f"{found.root} has no runs. `traso sync` makes them from its artifacts.")
        pages = list(_pages(tracker))
    terminal.say("Starting MLflow. In a few seconds, open:")
    for what, page in pages or [("The experiments", "#/experiments")]:
        terminal.say(f"{what}: http://{_HOST}:{port}/{page}")
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", database_uri(database), "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(mlflow_link.files_location(found.root))]
    # Its job runners are for language models, and would be several more processes.
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment |= {"PYTHONWARNINGS": "ignore", "MLFLOW_LOGGING_LEVEL": "ERROR"}
    # Not exec, which on Windows returns to the shell at once and splits a path at its spaces.
    with subprocess.Popen(command, env=environment) as server:
        with suppress(KeyboardInterrupt):
            raise Exit(1 if server.wait() else 0)
        server.terminate()


def _pages(tracker: Tracker) -> Iterator[tuple[str, str]]:
    """Yield the accuracies of the experiments that were evaluated last, and then all runs of the newest one."""
    from traso.store.tracking.accuracy_view import page_of

    runs = [run for run in tracker.all_runs() if run.info.lifecycle_stage == "active"]
    runs.sort(key=lambda run: run.info.start_time, reverse=True)
    names = {own: tracker.prepare_interface(own) for own in {run.info.experiment_id for run in runs}}
    evaluated = dict.fromkeys(run.info.experiment_id for run in runs if "clean_accuracy" in run.data.metrics)
    for own in list(evaluated)[:_MOST_EXPERIMENTS]:
        yield f"Accuracies in {names[own]}", page_of(own, with_view=True)
    if runs:
        newest = runs[0].info.experiment_id
        yield f"All runs of {names[newest]}", page_of(newest, with_view=False)
