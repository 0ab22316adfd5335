"""`traso demo`."""

import io
import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import typer

from traso.cli import options, pipe, terminal
from traso.cli.terminal import Table, percent

_EPS = "0.1"
# Shifting an 8×8 digit by one pixel harms more than it helps, and a mirrored digit is another one.
_TRAINING = ("--arch", "small-cnn", "--eps", _EPS, "--no-augment", "--batch-size", "64", "--lr", "0.05")
_MODELS = {
    "plain": ("--method", "standard", "--epochs", "20", "--checkpoint", "final"),
    "hardened": ("--method", "traso", "--epochs", "60"),
}


def demo(
    context: typer.Context,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    store: options.StoreFolder = options.DEFAULT_STORE,
    no_track: options.NoTrack = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Run the whole chain on handwritten digits, offline, and compare a plain and a hardened model.

    Example: traso demo
    """
    started, root = time.perf_counter(), context.find_root().command
    common = ["--store", str(store), "--seed", str(seed), "--json"] + ["--no-track"] * no_track + ["--quiet"] * quiet

    def step(*arguments: str) -> dict[str, Any]:
        if not quiet:
            terminal.say(f"$ traso {' '.join(arguments)}")
        runtime = [] if arguments[0] == "import-data" else ["--device", device]
        with redirect_stdout(io.StringIO()) as printed:
            status = root.main([*arguments, *common, *runtime], "traso", standalone_mode=False)
        if status:
            raise typer.Exit(status)
        return json.loads(printed.getvalue())

    def names(record: dict[str, Any], option: str) -> list[str]:
        return [word for path in record["outputs"] for word in (option, Path(path).stem)]

    data, evaluations = names(step("import-data", "digits"), "--data"), {}
    for name, recipe in _MODELS.items():
        model = names(step("train", *data, *_TRAINING, *recipe), "--model")[:2]
        sets = names(step("attack", *model, "--method", "fgsm,pgd-20"), "--adversarial")
        detector = names(step("calibrate", *sets, "--fpr", "0.05"), "--detector")
        step("detect", *detector, *sets)
        evaluations[name] = step("evaluate", *detector, *sets)

    metrics = {
        f"{name}/{key}": value for name, record in evaluations.items() for key, value in record["metrics"].items()
    }
    outputs = [path for record in evaluations.values() for path in record["outputs"]]
    record = {"command": "demo", "run_id": None, "outputs": outputs, "artifacts": evaluations["hardened"]["artifacts"]}
    table = _comparison({name: record["metrics"] for name, record in evaluations.items()})
    if (as_json or not sys.stdout.isatty()) and not quiet:
        terminal.show([table], terminal.stderr)
    metrics["seconds"] = round(time.perf_counter() - started, 3)
    pipe.emit(record | {"metrics": metrics}, [table], as_json=as_json)


def _comparison(metrics: dict[str, dict[str, float]]) -> Table:
    rows = []
    for name, found in metrics.items():
        fooled = found["fooled_rate"]
        rows.append(
            [
                name,
                "no",
                percent(found["clean_accuracy"]),
                None,
                percent(found["robust_accuracy"]),
                percent(fooled),
                None,
            ]
        )
        rows.append(
            [
                name,
                "yes",
                percent(found["accepted_accuracy"]),
                percent(found["fpr"]),
                None,
                percent(found["undetected_rate"]),
                percent(found["undetected_rate/adaptive"]),
            ]
        )
    header = [
        "model",
        "detector",
        "clean: right and accepted",
        "false alarms",
        "robust accuracy",
        "attacks that get through",
        "one that knows the detector",
    ]
    caption = (
        "An attack gets through if it makes a right answer wrong and is not flagged: the worst of FGSM, PGD-20 and "
        "the ensemble. That column and the detector's rows use half the test images, and the last a sample of those."
    )
    return Table(f"Digits at L∞ {_EPS}", header, rows, caption)
