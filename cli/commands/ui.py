"""`traso ui`."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Annotated

from typer import Exit

from traso.cli.framework import options
from traso.cli.framework.options import option
from traso.cli.output import terminal
from traso.errors import InputError, blame_input

_HOST = "127.0.0.1"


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
        runs = [run for run in tracker.all_runs() if run.info.lifecycle_stage == "active"]
        newest = max(runs, key=lambda run: run.info.start_time, default=None)
    page = f"experiments/{newest.info.experiment_id}/runs?workflowType=machine_learning" if newest else "experiments"
    terminal.say(f"Starting MLflow at http://{_HOST}:{port}/#/{page}")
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
