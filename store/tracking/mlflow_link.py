"""Reaching MLflow: a team's server, or the store's own database."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from traso.errors import InputError, first_line
from traso.store.tracking.mlflow_database import database_uri, prepare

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
    # A pool would keep the database open, and Windows renames no file that is.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
}
_OF_DAMAGE = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR", "SQLITE_CONSTRAINT")
_TIMEOUT, _FIRST_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT", "3"


def configure() -> None:
    for key, value in _ENVIRONMENT.items():
        os.environ.setdefault(key, value)


@contextmanager
def first_contact() -> Iterator[None]:
    """Shorten the timeout, so that a server that is down holds no step up. One that has answered may be slow."""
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
    """A hash of where runs go, which tells servers apart without giving away a password."""
    return hashlib.sha256(server().encode()).hexdigest()[:16]


def files_location(store_root: Path) -> str | None:
    """Where a new experiment keeps its figures. A server decides for itself."""
    return None if server() else (store_root / "mlruns").as_uri()


def is_left_behind(location: str, store_root: Path) -> bool:
    """Whether an experiment's or a run's files would go to where the store lay before it was moved or copied."""
    parts = urlsplit(location)
    path = Path(url2pathname(parts.path))
    is_local = not server() and parts.scheme in ("", "file") and "mlruns" in path.parts
    return is_local and not path.resolve().is_relative_to((store_root / "mlruns").resolve())


def open_client(store_root: Path, draft: Callable[[], Path]) -> Any:
    configure()
    from mlflow import MlflowClient

    # Some releases of MLflow have it print every migration.
    logging.getLogger("alembic").setLevel(logging.WARNING)
    if server():
        return MlflowClient(server())
    database = store_root / "mlflow.db"
    # MLflow takes no lock when it creates its tables, and the stages of a pipe start together.
    with FileLock(store_root / "mlflow.lock"):
        try:
            prepare(database, draft)
        except Exception as error:
            if "Can't locate revision" in str(error):
                cause = "a newer MLflow wrote it. Upgrade MLflow, or"
            elif getattr(getattr(error, "orig", error), "sqlite_errorname", "").startswith(_OF_DAMAGE):
                cause = f"{reason(error)}. To start anew,"
            else:
                raise
            raise InputError(
                f"Cannot track in {database}: {cause} move that file away, "
                "and `traso sync` makes its runs again from the artifacts."
            ) from error
        return MlflowClient(database_uri(database))


@contextmanager
def blame_tracking(store_root: Path) -> Iterator[None]:
    """Turn MLflow's errors into a message that says where tracking failed."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        where = "MLFLOW_TRACKING_URI" if server() else store_root / "mlflow.db"
        raise InputError(f"Cannot track in {where}: {reason(error)}. Fix that, or use --no-track.") from error


def reason(error: BaseException) -> str:
    # SQLAlchemy puts advice for programmers before the database's own words.
    line = found[1] if (found := re.search(r"\(sqlite3\.\w+\) (.*)", str(error))) else first_line(error)
    return re.sub(r"//[^/\s]*@", "//", line).partition(" with exception")[0].rstrip(".")
