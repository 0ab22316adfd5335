"""`nox` runs lint, types and tests. They share one environment, since torch is large."""

from pathlib import Path

import nox

nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True
# Given in a list, it is part of the name of an environment, so one of another version is never reused.
PYTHON = Path(__file__).with_name(".python-version").read_text(encoding="utf-8").strip()
PYTEST = ("pytest", "--numprocesses", "auto", "--maxprocesses", "4")
CHECKS = {
    "lint": [("ruff", "check", "."), ("ruff", "format", "--check", ".")],
    "types": [("mypy", "-p", "traso")],
    "tests": [(*PYTEST, "-m", "not slow")],
    "slow": [(*PYTEST, "-m", "slow")],
}


@nox.session(python=[PYTHON])
def check(session: nox.Session) -> None:
    """All checks but the slow tests, or those named: `nox -- lint types slow`."""
    # A reused environment would stay on the releases that it was made with.
    session.install("--upgrade", "--upgrade-strategy", "eager", "-e", ".[test]")
    for name in session.posargs or ("lint", "types", "tests"):
        for command in CHECKS[name]:
            # The tests' models are tiny, so processes gain more than threads.
            # Many tests start a process, and without stored bytecode each would compile traso again.
            session.run(*command, env={"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None})


@nox.session(python=[PYTHON], default=False, reuse_venv=False)
def lowest(session: nox.Session) -> None:
    """`nox -s lowest` runs the demo on a plain install of the lowest versions that pyproject.toml allows."""
    session.install("uv")
    session.run("uv", "pip", "install", "--resolution", "lowest-direct", ".")
    session.chdir(session.create_tmp())
    session.run("traso", "demo")
    session.run("python", "-c", "from PIL import features; assert features.check('avif')")
    # An old MLflow that a user has already gets the newest SQLAlchemy beside it.
    session.run("uv", "pip", "install", "--upgrade-package", "sqlalchemy", "sqlalchemy")
    session.run("traso", "import-data", "digits")
