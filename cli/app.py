"""The commands, and how each way of ending becomes an exit status."""

import signal
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from traso import __version__
from traso.cli import terminal
from traso.cli.commands.attack import attack
from traso.cli.commands.calibrate import calibrate
from traso.cli.commands.demo import demo
from traso.cli.commands.detect import detect
from traso.cli.commands.evaluate import evaluate
from traso.cli.commands.import_data import import_data
from traso.cli.commands.import_model import import_model
from traso.cli.commands.inspect import inspect
from traso.cli.commands.list import list_artifacts
from traso.cli.commands.optimize_strategy import optimize_strategy
from traso.cli.commands.sweep import sweep
from traso.cli.commands.train import train
from traso.errors import InputError, first_line, is_out_of_memory

app = typer.Typer(pretty_exceptions_enable=False, context_settings={"help_option_names": ["--help", "-h"]})
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "import-data": import_data,
    "import-model": import_model,
    "optimize-strategy": optimize_strategy,
    "train": train,
    "attack": attack,
    "calibrate-thresholds": calibrate,
    "detect": detect,
    "evaluate": evaluate,
    "sweep": sweep,
    "list": list_artifacts,
    "inspect": inspect,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.command("calibrate", short_help="The same as calibrate-thresholds.")(calibrate)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"traso {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Harden an image classifier, attack it, measure its robustness, and detect the attacks that remain.

    Steps chain in a pipe, where - reads the step before:

    traso train --data digits | traso calibrate - | traso evaluate -
    """


def run(arguments: Sequence[str]) -> int:
    try:
        status = typer.main.get_command(app).main(list(arguments) or ["--help"], "traso", standalone_mode=False)
        return status if isinstance(status, int) else 0
    except InputError as error:
        return _fail(str(error), 2)
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except typer.Abort:
        return _fail("Input ended unexpectedly.", 1)
    except Exception as error:
        if is_out_of_memory(error):
            return _fail("Out of memory. Try a smaller --batch-size.", 1)
        if isinstance(error, OSError):
            return _fail(first_line(error), 1)
        raise


def _fail(message: str, status: int) -> int:
    terminal.say(f"error: {message}")
    return status


def main() -> None:
    # A scheduler's SIGTERM ends a step as cleanly as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
