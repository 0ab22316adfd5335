"""`nox` runs lint, types and tests. They share one environment, since torch is large."""

import nox

nox.options.reuse_existing_virtualenvs = True
CHECKS = {
    "lint": [("ruff", "check", "."), ("ruff", "format", "--check", ".")],
    "types": [("mypy", "-p", "traso")],
    "tests": [("pytest",)],
}


@nox.session
def check(session: nox.Session) -> None:
    """All three checks, or those named: `nox -- lint types`."""
    session.install("-e", ".[test]")
    for name in session.posargs or CHECKS:
        for command in CHECKS[name]:
            session.run(*command)
