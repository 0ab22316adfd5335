"""`kill -9` at random moments in every command, and what is left afterwards.

python -m benchmarks.kills [--tries 100] [--only COMMAND]
"""

import random
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import typer

from benchmarks.measuring import print_header, print_row, run_command
from traso.errors import InputError
from traso.store.hdf5.artifact import Artifact

_MODEL = "--model model.h5 --limit 400"
# Each has the inputs that those before it wrote.
COMMANDS = f"""
import-data digits --out data.h5
import-model small-cnn --input-size 1,8,8 --out random.h5
train --data data.h5 --eps 0.1 --epochs 4 --batch-size 32 --lr 0.05 --no-augment --out model.h5
optimize-strategy {_MODEL} --population 4 --generations 1 --probe-size 32
attack {_MODEL} --method pgd,cw --out set.h5
calibrate {_MODEL} --adversarial set-pgd.h5 --fpr 0.1 --out detector.h5
detect --detector detector.h5 --csv verdicts.csv
evaluate {_MODEL} --detector detector.h5 --attack fgsm --adaptive-limit 0 --out evaluation.h5
sweep {_MODEL} --adversarial set-pgd.h5 --transform flip --plot roc.png
report evaluation.h5
export set-pgd.h5 --out exported
export detector.h5 --out exported
sync
prune --older-than 0s --delete
list
demo
""".strip().splitlines()


@dataclass(frozen=True)
class Trial:
    folder: Path

    @property
    def store(self) -> Path:
        return self.folder / "traso-store"

    def start(self, command: str) -> subprocess.Popen[bytes]:
        """Returns once the imports are over, since a kill during those shows nothing. The first command is also
        killed while it makes the database."""
        name = command.split()[0]
        sign = "*" if name in ("list", "prune") else "work/*" if name == "import-data" else "work/*/*.run"
        words, quiet = [sys.executable, "-m", "traso", *shlex.split(command)], subprocess.DEVNULL
        process = subprocess.Popen(words, cwd=self.folder, stdout=quiet, stderr=quiet)
        while process.poll() is None and not any(self.store.glob(sign)):
            time.sleep(0.002)
        return process

    def statuses(self) -> Counter[str]:
        if not (self.store / "mlflow.db").exists():
            return Counter()
        with closing(sqlite3.connect(self.store / "mlflow.db")) as database:
            return Counter(status for (status,) in database.execute("select status from runs"))

    def problems(self) -> list[str]:
        """After the next command."""
        run_command("list", "--store", self.store)
        found = [
            f"left behind: {path}"
            for path in self.folder.rglob("*")
            if path.suffix == ".part" or "work" in path.parts[-2:-1]
        ]
        found += ["a run is still RUNNING"] * self.statuses()["RUNNING"]
        for path in self.folder.rglob("*.h5"):
            try:
                Artifact.open(path).verify()
            except InputError as error:
                found.append(str(error))
        return found

    def results(self) -> dict[str, object]:
        """What a user has: the digests, the tables, and the number of exported files."""
        found: dict[str, object] = {path.name: Artifact.open(path).digest for path in self.folder.glob("*.h5")}
        found |= {path.name: path.read_bytes() for path in self.folder.glob("*.csv")}
        return found | {"exported": len([path for path in self.folder.glob("exported/*/*") if path.suffix != ".pyc"])}


def main(tries: int = 100, seed: int = 0, only: str | None = None) -> None:
    draw, failures = random.Random(seed), 0
    print_header("Command", "Kills", "Runs marked KILLED", "Problems")
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (Trial(Path(scratch, name)) for name in ("before", "after"))
        after.folder.mkdir()
        for number, command in enumerate(COMMANDS):
            shutil.rmtree(after.folder / "exported", ignore_errors=True)
            if command == "sync":
                (after.store / "mlflow.db").unlink()
            shutil.rmtree(before.folder, ignore_errors=True)
            shutil.copytree(after.folder, before.folder)
            process, started = after.start(command), time.monotonic()
            # The demo is the other steps again, so its first few seconds will do.
            with suppress(subprocess.TimeoutExpired):
                assert process.wait(5 if command == "demo" else None) == 0, command
            process.kill()
            seconds, kills, marked, problems = time.monotonic() - started, 0, 0, []
            while kills < (tries * command.startswith(only) if only else len(range(number, tries, len(COMMANDS)))):
                # Each in a new place, since MLflow keeps its connection to a database's path.
                trial = Trial(shutil.copytree(before.folder, Path(tempfile.mkdtemp(dir=scratch), "trial")))
                process = trial.start(command)
                time.sleep(delay := draw.uniform(0, seconds))
                process.kill()
                if process.wait() == 0:
                    seconds = delay
                    continue
                kills, problems = kills + 1, problems + trial.problems()
                marked += (trial.statuses() - before.statuses())["KILLED"]
                problems += _after_repeating(command, trial, after) if command != "demo" else []
            print_row([command.split()[0], kills, marked, "; ".join(problems) or "none"])
            failures += len(problems)
    raise typer.Exit(bool(failures))


def _after_repeating(command: str, trial: Trial, unbroken: Trial) -> list[str]:
    with chdir(trial.folder):
        if not (command.startswith("export") and Path("exported").exists()):
            run_command(*shlex.split(command), *["--quiet"] * (command.split()[0] not in ("sync", "prune", "list")))
    same = trial.results() == unbroken.results() and not trial.statuses()["RUNNING"]
    return [] if same else ["repeating it gave another result"]


if __name__ == "__main__":
    typer.run(main)
