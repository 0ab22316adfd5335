"""Reaching MLflow: a team's server, or the store's own database."""

import hashlib
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from traso.errors import InputError, first_line

# Read by MLflow when it is imported. A user's own values stand.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # It logs each error with its traceback, and also raises it, which is where traso reports it.
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # By default a dead server is tried for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}
_TIMEOUT, _FIRST_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT", "3"


def configure() -> None:
    for key, value in _ENVIRONMENT.items():
        os.environ.setdefault(key, value)


@contextmanager
def first_contact() -> Iterator[None]:
    """A server that is down must not hold a step up. One that has answered may take its time."""
    configure()
    usual = os.environ[_TIMEOUT]
    os.environ[_TIMEOUT] = _FIRST_TIMEOUT if usual == _ENVIRONMENT[_TIMEOUT] else usual
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = usual


def server() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def destination() -> str:
    """Tells one server from another, and from the store's database, without giving away a password."""
    return hashlib.sha256(server().encode()).hexdigest()[:16]


def database_uri(path: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path)).render_as_string()


def files_location(store_root: Path) -> str | None:
    """Where a new experiment keeps its figures. A server decides for itself."""
    return None if server() else (store_root / "mlruns").as_uri()


def open_client(store_root: Path, draft: Callable[[], Path]) -> Any:
    configure()
    from mlflow import MlflowClient

    if server():
        return MlflowClient(server())
    database = store_root / "mlflow.db"
    # MLflow takes no lock when it creates its tables, and the stages of a pipe start together.
    with FileLock(store_root / "mlflow.lock"):
        if not database.exists():
            # Nor does it create them in one transaction, so a kill would leave a database that never opens.
            MlflowClient(database_uri(new := draft())).search_experiments(max_results=1)
            new.replace(database)
        client = MlflowClient(database_uri(database))
        _follow_move(database, str(files_location(store_root)))
    return client


def cannot_track(error: BaseException, store_root: Path) -> InputError:
    where = "MLFLOW_TRACKING_URI" if server() else store_root / "mlflow.db"
    return InputError(f"Cannot track in {where}: {reason(error)}. Fix that, or use --no-track.")


def reason(error: BaseException) -> str:
    # SQLAlchemy puts advice for programmers before the database's own words.
    line = found[1] if (found := re.search(r"\(sqlite3\.\w+\) (.*)", str(error))) else first_line(error)
    return re.sub(r"//[^/\s]*@", "//", line).partition(" with exception")[0].rstrip(".")


def _follow_move(database: Path, location: str) -> None:
    """MLflow keeps absolute paths and has no call to change them, so a moved store would write to its old place."""
    ours = "(artifact_location LIKE '%/mlruns' OR experiment_id = 0) AND artifact_location != ?"
    with closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        for (moved,) in connection.execute(
            f"SELECT experiment_id FROM experiments WHERE {ours}", [location]
        ).fetchall():
            files = "? || '/' || run_uuid || '/artifacts'"
            connection.execute(f"UPDATE runs SET artifact_uri = {files} WHERE experiment_id = ?", [location, moved])
            connection.execute(
                "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", [location, moved]
            )
