import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

TRASO = [sys.executable, "-m", "traso"]


def query(store, sql):
    with closing(sqlite3.connect(store / "mlflow.db")) as database:
        return database.execute(sql).fetchall()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(command, port, **options):
    """A server of the test's own, on loopback, with all that it starts."""
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{environment['PATH']}"  # noqa: PTH120
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **options) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
