"""The command line: how soon it starts, what each step costs beside its Python call, and what goes on files."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import traso
from benchmarks.cases import Case
from benchmarks.measuring import print_header, print_row, run_command, timed
from traso.attacks import verify
from traso.runtime import Runtime

_OPEN_MLFLOW = (
    "import os; os.environ['MLFLOW_DISABLE_TELEMETRY'] = 'true'; import torch, mlflow;"
    "mlflow.MlflowClient('sqlite:///traso-store/mlflow.db').get_experiment_by_name('traso')"
)
_IMPORT_TYPER = "import typer, rich.console, rich.table"


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def command(*arguments: object) -> None:
    python("-m", "traso", *arguments)


def start_up(case: Case, repeats: int = 3) -> None:
    """Each command takes turns with what it is held against."""
    model, data, (images, labels) = case.artifact.absolute(), "tiny.npz", case.tensors(400)
    with _elsewhere():
        np.savez(data, x=images, y=labels)
        inputs = ("--model", model, "--data", "data.h5")
        steps = {
            "import-data": (data, "--out", "data.h5"),
            "import-model": ("small-cnn",),
            "attack": (*inputs, "--limit", 8),
            "evaluate": (*inputs, "--limit", 8, "--attack", "pgd"),
            "calibrate": (*inputs, "--transform", "translate", "--fpr", 0.1),
            "detect": ("--limit", 8),
            "optimize-strategy": (*inputs, "--population", 2, "--generations", 0, "--probe-size", 4),
            "train": ("--data", "data.h5", "--epochs", 1, "--limit", 16, "--method", "pgd-at"),
        }
        command("import-data", *steps["import-data"])
        print_header("Command", "Held against", "That", "traso", "Ratio")
        rows = [("--help", (), "importing Typer and Rich", _IMPORT_TYPER)]
        rows += [(name, own, "importing torch, opening MLflow", _OPEN_MLFLOW) for name, own in steps.items()]
        for name, own, what, code in rows:
            rounds = [
                [timed(work)[1] for work in (partial(python, "-c", code), partial(command, name, *own))]
                for _ in range(repeats)
            ]
            theirs, ours = map(min, zip(*rounds, strict=True))
            print_row([f"`{name}`", what, f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.2f}"])


def steps(case: Case, count: int) -> None:
    """The Python call includes copying and checking the model; the command also starting, reading and tracking."""
    (images, labels), model, eps = case.tensors(count), case.model, case.budget.eps
    # Twice each, since training holds out one image of every class.
    images, labels = (each[: count // 2].repeat_interleave(2, 0) for each in (images, labels))
    images[::2] = images[::2].flip(3)
    artifact, guards = case.artifact.absolute(), []
    with _elsewhere():
        np.savez("data.npz", x_train=images.roll(1, 3), y_train=labels, x_test=images, y_test=labels)
        inputs, few = ("--model", artifact, "--data", "data.h5"), min(200, count // 20)
        search = {"population": 4, "generations": 1, "probe_size": few}
        fixed = {"transform": "translate:4", "fpr": 0.25}
        work: list[tuple[tuple[object, ...], Callable[[], Any] | None]] = [
            (("import-data", "data.npz", "--out", "data.h5"), None),
            (
                ("attack", *inputs, "--eps", eps, "--method", "fgsm", "--out", "set.h5"),
                partial(traso.attack, model, images, labels, "fgsm", eps=eps),
            ),
            (
                ("evaluate", *inputs, "--eps", eps, "--attack", "pgd-5"),
                partial(traso.evaluate, model, images, labels, "pgd-5", eps=eps),
            ),
            (
                ("calibrate", *inputs, *_options(fixed)),
                lambda: guards.append(traso.calibrate(model, images, labels, **fixed)),
            ),
            (("detect", "--data", "data.h5"), lambda: guards[0](images)),
            (
                ("optimize-strategy", *inputs, "--eps", eps, *_options(search)),
                partial(traso.optimize_strategy, model, images, labels, eps=eps, **search),
            ),
            (
                (
                    "train",
                    *inputs,
                    "--eps",
                    eps,
                    "--epochs",
                    1,
                    "--method",
                    "n-fgsm",
                    "--keep-head",
                    "--batch-size",
                    case.batch,
                ),
                partial(
                    traso.train,
                    model,
                    images,
                    labels,
                    method="n-fgsm",
                    eps=eps,
                    epochs=1,
                    batch_size=case.batch,
                    fine_tune=True,
                ),
            ),
            (("export", "set.h5", "--out", "pngs"), None),
            (("report",), None),
        ]
        print_header(f"{case.name.partition(',')[0]}, {count:,} images", "Python", "Command")
        for arguments, call in work:
            seconds = [f"{timed(each)[1]:.1f} s" if each else "" for each in (call, partial(command, *arguments))]
            print_row([f"`{arguments[0]}`", *seconds])


def share_of_files(model: Path, data: str) -> None:
    """All that a PGD-10 `attack` does after its imports, but for setting the model up and attacking, counts."""
    model, data, seconds = model.absolute(), str(Path(data).absolute()) if Path(data).exists() else data, Counter[str]()

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                seconds["model"] += time.perf_counter() - started

        return call

    with _elsewhere(), ExitStack() as patches:
        dataset = run_command("import-data", data)["outputs"][0]
        for owner, name in ((Runtime, "expect"), (Runtime, "__init__"), (verify.Block, "attack")):
            patches.enter_context(patch.object(owner, name, clocked(getattr(owner, name))))
        of = verify.Block.of

        def judged(runtime: Runtime, source: Any) -> verify.Block:
            pixels = source.fetch(source.index.numpy())
            return clocked(of)(runtime, replace(source, fetch=lambda rows: pixels))

        patches.enter_context(patch.object(verify.Block, "of", judged))
        record, total = timed(partial(run_command, "attack", "--model", model, "--data", dataset, "--quiet"))
    rest = total - seconds["model"]
    print_header("PGD-10 `attack`", "In all", "Reading, hashing, writing, tracking", "Share")
    print_row([f"{record['metrics']['n']:,} images", f"{total:.1f} s", f"{rest:.2f} s", f"{rest / total:.1%}"])


def _options(settings: dict[str, Any]) -> list[object]:
    return [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]


@contextmanager
def _elsewhere() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield
