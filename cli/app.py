"""The commands, and how each way of ending becomes an exit status."""

import errno
import gc
import io
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from traso import __version__
from traso.cli.commands import calibrate
from traso.cli.framework.defaults import FILE, read_defaults
from traso.cli.framework.pipe import NotDeliveredError
from traso.cli.framework.startup import claim_process
from traso.cli.output import terminal
from traso.disk import NoRoomError
from traso.errors import FailedError, InputError, first_line, is_disk_full, is_out_of_memory

app = typer.Typer(pretty_exceptions_enable=False, context_settings={"help_option_names": ["--help", "-h"]})
_PANELS = {
    "Start": ("demo", "import-data", "import-model"),
    "Harden": ("train", "optimize-strategy"),
    "Attack and detect": ("evaluate", "attack", "calibrate", "detect", "sweep"),
    "Show and ship": ("report", "ui", "export"),
    "The store": ("list", "inspect", "sync", "prune"),
}
for panel, names in _PANELS.items():
    for name in names:
        module = import_module(f"traso.cli.commands.{name.replace('-', '_')}")
        app.command(name, rich_help_panel=panel)(module.command)
_alias = app.command("calibrate-thresholds", short_help="The same as calibrate.", rich_help_panel="Attack and detect")
_alias(calibrate.command)
INTERRUPTED = 130
_OF_A_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EROFS)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"traso {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Harden an image classifier, attack it, measure its robustness, and detect the attacks that remain.

    Steps chain in a pipe, where - reads the step before:

    traso train --data digits | traso calibrate - | traso evaluate -
    """
    # A command that runs others gives them their options itself.
    if context.default_map is None and (name := context.invoked_subcommand):
        context.default_map = {name: (defaults := read_defaults(context.command.commands, name))}  # type: ignore[attr-defined]
        if defaults and "--quiet" not in sys.argv and not defaults.get("quiet"):
            terminal.say(f"Defaults from {FILE}: {', '.join(defaults).replace('_', '-')}.")


def run(arguments: Sequence[str]) -> int:
    try:
        status = typer.main.get_command(app).main(list(arguments) or ["--help"], "traso", standalone_mode=False)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except InputError as error:
        return _fail(str(error), 2)
    except FailedError as error:
        return _fail(str(error), 1)
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except typer.Abort:
        return _fail("Input ended unexpectedly.", 1)
    except Exception as error:
        if is_out_of_memory(error):
            return _fail("Out of memory. Try a smaller --batch-size.", 1)
        if is_disk_full(error):
            cause = error.strerror if isinstance(error, NoRoomError) else "it filled up while this was writing"
            return _fail(f"No space left on the disk: {cause}. Make room, as with `traso prune`, and repeat this.", 1)
        if isinstance(error, OSError | NotDeliveredError):
            return _fail(first_line(error), 2 if getattr(error, "errno", 0) in _OF_A_BAD_PATH else 1)
        raise
    if status == INTERRUPTED:
        terminal.say("Interrupted. Repeat the command to go on: train, attack and evaluate keep what they finished.")
    return status if isinstance(status, int) else 0


def _fail(message: str, status: int) -> int:
    terminal.say(f"error: {message}")
    return status


def main() -> None:
    claim_process()
    # On Windows, a pipe or a file has a code page that lacks ε and ∞.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A scheduler's SIGTERM ends a step as cleanly as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # traso has a lower limit of its own, and its own message.
    warnings.filterwarnings("ignore", message="Image size .* exceeds limit")
    status = run(sys.argv[1:])
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.SIG_IGN)
    # Or Python would look through all of torch for garbage before it exits. Triton, which torch's optimisers load
    # where it is installed, would report all that is left as a leak.
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()
    sys.exit(status)
