"""What a person reads: tables on stdout, and messages and progress on stderr."""

import logging
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from rich import box, progress, table
from rich.console import Console
from rich.text import Text

from traso.callbacks import Progress, no_progress

_LOG_FILE_SECONDS = 15


class _Stderr(Console):
    def on_broken_pipe(self) -> None:
        """Discard further messages. That no one reads them is no reason to lose the work."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


stderr = _Stderr(stderr=True, highlight=False)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""


def plain(value: object) -> Text:
    """Make text of a value, from which no markup is read and no control character reaches the terminal."""
    text = "–" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text))


def one_line(value: object) -> str:
    return plain(value).plain.replace("\n", " ")


def percent(fraction: float | None) -> str | None:
    return None if fraction is None else f"{fraction:.2%}"


# The parameters of all steps. Other words in backticks, such as those of a library's message, stay as they are.
options: set[str] = set()


def say(message: str) -> None:
    """Print a message on stderr. An argument in backticks, such as `max_passes`, is shown as its option."""
    message = re.sub(
        r"`(\w+)`", lambda name: f"--{name[1].replace('_', '-')}" if name[1] in options else name[0], message
    )
    # A log file may be on the disk that is full.
    with suppress(OSError):
        stderr.print(plain(message), soft_wrap=True)


def show(tables: Sequence[Table], console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    for content in tables:
        grid = table.Table(box=box.SIMPLE_HEAD, show_header=any(content.header), show_edge=False)
        for heading in content.header:
            grid.add_column(plain(heading), overflow="fold")
        for row in content.rows:
            grid.add_row(*map(plain, row))
        console.print(plain(content.title), style="bold")
        console.print(grid)
        if content.caption:
            console.print(plain(content.caption), style="dim")
        console.print()


class _Messages(logging.Handler):
    """Says each thing once."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(message)


@contextmanager
def reporting(*, quiet: bool, silent: bool = False) -> Iterator[Progress]:
    """Show traso's messages and progress. Warnings are shown even when quiet, but not when silent."""
    logger, handler = logging.getLogger("traso"), _Messages()
    logger.setLevel(logging.ERROR if silent else logging.WARNING if quiet else logging.INFO)
    # A user's model file may configure the root logger, which would print each message again.
    logger.propagate = False
    logger.addHandler(handler)
    bars = _Bars()
    try:
        yield no_progress if quiet or silent else bars.update
    finally:
        bars.stop()
        logger.removeHandler(handler)
        logger.propagate = True


class _Bars:
    """Bars with the time left on a terminal, and a line now and then in a log file."""

    def __init__(self) -> None:
        name = progress.TextColumn("{task.description}", markup=False)
        left = (progress.TimeElapsedColumn(), "left", progress.TimeRemainingColumn())
        self.display = progress.Progress(
            name, progress.BarColumn(), progress.TaskProgressColumn(), *left,
            console=stderr, transient=True, redirect_stdout=False, speed_estimate_period=3600,
            disable=not stderr.is_terminal,
        )  # fmt: skip
        self._tasks: dict[str, progress.Task] = {}
        self._stopped = threading.Event()
        if not stderr.is_terminal:
            threading.Thread(target=self._write_lines, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self.display.stop()

    def update(self, job: str, done: float, total: float) -> None:
        if job not in self._tasks:
            self.display.start()
            self.display.add_task(plain(job).plain, total=total)
            self._tasks[job] = self.display.tasks[-1]
        task = self._tasks[job]
        self.display.update(task.id, completed=done)
        if done >= total:
            self.display.remove_task(self._tasks.pop(job).id)

    def _write_lines(self) -> None:
        """Write a line of progress by the clock, since one block of work can take minutes."""
        while not self._stopped.wait(_LOG_FILE_SECONDS):
            if running := list(self._tasks.items()):
                job, task = running[-1]
                share, elapsed = task.percentage / 100, task.elapsed or 0
                left = f", {timedelta(seconds=round(elapsed * (1 - share) / share))} left" if share else ""
                say(f"{job}: {share:.0%} after {timedelta(seconds=round(elapsed))}{left}")
