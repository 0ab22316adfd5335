"""The store's own MLflow database: making it and migrating it."""

import shutil
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path


def database_uri(path: Path) -> str:
    # SQLAlchemy 2.1 decodes a % in the path, and 2.0 does not, so only it can write the URI.
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path)).render_as_string()


def prepare(database: Path, draft: Callable[[], Path]) -> None:
    """Give the database the schema of the MLflow that is installed.

    MLflow changes a schema in place and in many transactions, so that a kill leaves a database that never opens.
    Here it works on a copy, which is then renamed. SQLite's `user_version` says for which MLflow that was done.
    """
    from mlflow import MlflowClient
    from mlflow.db import upgrade

    schema, stamp = _state(database) if database.exists() else ([], None)
    if stamp == _stamp(schema):
        return
    copy = draft()
    if schema:
        with closing(_connect(database)) as original, closing(_connect(copy)) as target:
            original.backup(target)
        shutil.copymode(database, copy)
        upgrade.callback(database_uri(copy))  # type: ignore[misc]
    MlflowClient(database_uri(copy)).search_experiments(max_results=1)
    new_schema, _ = _state(copy)
    # If nothing changed, the original stays, since another step may be writing to it.
    if new_schema != schema:
        copy.replace(database)
    copy.unlink(missing_ok=True)
    with closing(_connect(database)) as connection:
        connection.execute(f"PRAGMA user_version = {_stamp(new_schema)}")


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=20)


def _state(database: Path) -> tuple[list[str], int]:
    """Read a database's schema, as its tables, indexes and revision, and its `user_version`."""
    with closing(_connect(database)) as connection:
        parts = dict(connection.execute("SELECT name, sql FROM sqlite_master ORDER BY name"))
        revisions = connection.execute("SELECT * FROM alembic_version") if "alembic_version" in parts else ()
        return list(map(str, (*parts.values(), *revisions))), connection.execute("PRAGMA user_version").fetchone()[0]


def _stamp(schema: list[str]) -> int:
    from mlflow import __version__

    # SQLite's number is signed.
    return zlib.crc32(repr((__version__, schema)).encode()) >> 1
