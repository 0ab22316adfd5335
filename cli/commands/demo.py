"""`traso demo`."""

import io
import json
import shlex
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from traso.cli.framework import options, pipe
from traso.cli.framework.options import option
from traso.cli.output import terminal
from traso.cli.output.terminal import Table, percent
from traso.cli.output.text_files import check_unedited
from traso.disk import home_path

_EPS, _OTHER_SIZES = "0.1", "0.05,0.2"
# Shifting an 8×8 digit by one pixel harms more than it helps, and a mirrored digit is another one.
_TRAINING = ("--arch", "small-cnn", "--eps", _EPS, "--no-augment", "--batch-size", "64", "--lr", "0.05")
_MODELS = {
    "plain": ("--method", "standard", "--epochs", "20", "--checkpoint", "final"),
    "hardened": ("--method", "traso", "--epochs", "60"),
}


def command(
    context: typer.Context,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    store: options.StoreFolder = options.DEFAULT_STORE,
    no_track: options.NoTrack = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
    out: Annotated[Path | None, option("The report. By default in the store.", options.OUTPUT, "FILE")] = None,
) -> None:
    """Run the whole chain on handwritten digits, offline, and report on a plain and a hardened model.

    Example: traso demo
    """
    started, root = time.perf_counter(), context.find_root().command
    out = out or home_path(store) / "demo.html"
    check_unedited(out, home_path(store), "report")
    common = ["--store", str(store), "--seed", str(seed), "--json", "--no-track" if no_track else "--track"]
    common += ["--quiet"] if quiet else []

    def step(*arguments: str) -> dict[str, Any]:
        if not quiet:
            terminal.say(f"$ traso {shlex.join(arguments)}")
        runtime = [] if arguments[0] in ("import-data", "report") else ["--device", device]
        with redirect_stdout(io.StringIO()) as printed:
            status = root.main([*arguments, *common, *runtime], "traso", standalone_mode=False, default_map={})
        if status:
            raise typer.Exit(status)
        return json.loads(printed.getvalue())

    def names(record: dict[str, Any], option: str) -> list[str]:
        return [word for path in record["outputs"] for word in (option, Path(path).stem)]

    data, evaluations, shown = names(step("import-data", "digits"), "--data"), {}, []
    for name, recipe in _MODELS.items():
        model = names(step("train", *data, *_TRAINING, *recipe), "--model")[:2]
        sets = names(step("attack", *model, "--method", "fgsm,pgd-20"), "--adversarial")
        detector = names(step("calibrate", *sets, "--fpr", "0.05"), "--detector")
        shown += names(step("detect", *detector, *sets), "")[1:]
        evaluations[name] = step("evaluate", *detector, *sets)
        shown += names(evaluations[name], "")[1:]
        shown += names(step("evaluate", *model, "--eps", _OTHER_SIZES), "")[1:]
    title = "Handwritten digits: a plain and a hardened model"
    (page,) = step("report", *shown, "--out", str(out), "--title", title)["outputs"]

    by_model = {name: record["metrics"] for name, record in evaluations.items()}
    metrics = {f"{name}/{key}": value for name, own in by_model.items() for key, value in own.items()}
    outputs = [*(path for record in evaluations.values() for path in record["outputs"]), page]
    record = {"command": "demo", "run_id": None, "outputs": outputs, "artifacts": evaluations["hardened"]["artifacts"]}
    table = _comparison(by_model)
    if (as_json or not sys.stdout.isatty()) and not quiet:
        terminal.show([table], terminal.stderr)
    metrics["seconds"] = round(time.perf_counter() - started, 3)
    pipe.emit(record | {"metrics": metrics}, [table], as_json=as_json)
    if not quiet:
        terminal.say(f"Open the report in a browser: {page}")


def _comparison(metrics: dict[str, dict[str, float]]) -> Table:
    # For each column, its metric without the detector and with it.
    columns = {
        "clean: right and accepted": ("clean_accuracy", "accepted_accuracy"),
        "false alarms": ("", "fpr"),
        "robust accuracy": ("robust_accuracy", ""),
        "attacks that get through": ("fooled_rate", "undetected_rate"),
        "one that knows the detector": ("", "undetected_rate/adaptive"),
    }
    rows = [
        [name, answer, *(percent(found.get(keys[guarded])) for keys in columns.values())]
        for name, found in metrics.items()
        for guarded, answer in enumerate(("no", "yes"))
    ]
    header = ["model", "detector", *columns]
    caption = (
        "An attack gets through if it makes a right answer wrong and is not flagged: the worst of FGSM, PGD-20 and "
        "the ensemble. That column and the detector's rows use half the test images, and the last a sample of those."
    )
    return Table(f"Digits at L∞ {_EPS}", header, rows, caption)
