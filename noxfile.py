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
