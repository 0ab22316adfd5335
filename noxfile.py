"""`nox` runs lint, types and tests. They share one environment, since torch is large."""

import nox

nox.options.reuse_existing_virtualenvs = True
CHECKS = {
    "lint": [("ruff", "check", "."), ("ruff", "format", "--check", ".")],
    "types": [("mypy", "-p", "traso")],
    "tests": [("pytest", "--numprocesses", "auto", "--maxprocesses", "4")],
}


@nox.session
def check(session: nox.Session) -> None:
    """All three checks, or those named: `nox -- lint types`."""
    session.install("-e", ".[test]")
    for name in session.posargs or CHECKS:
        for command in CHECKS[name]:
            # The tests' models are tiny, so processes gain more than threads.
            session.run(*command, env={"OMP_NUM_THREADS": "1"})


@nox.session(default=False, reuse_venv=False)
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
