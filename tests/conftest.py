import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings

from traso.cli.app import run
from traso.data.sources import read_dataset
from traso.models.pairing import images_for
from traso.runtime import RuntimeOptions
from traso.threats import Linf
from traso.training.fresh import fresh_model
from traso.training.loop import Training
from traso.training.methods import make_recipe
from traso.training.validation import training_images

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """No test sees the user's trusted files, store or tracking server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("traso.store.trust.user_data_path", lambda name: home / name)
        home = tmp_path_factory.mktemp("home")
        patch.setenv("XDG_DATA_HOME", str(home))
        for name in ("TRASO_STORE", "TRASO_NO_GUESS", "TRASO_EXPERIMENT", "MLFLOW_TRACKING_URI", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _few_varied_images():
    """Encoding every report image would take most of the time of a small evaluation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("traso.detect.evaluation.variation._MOST", 80)
        yield


@pytest.fixture(autouse=True)
def _same_draws():
    """A network that a test makes has the same weights in every run. One in many would have no gradient."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def digits():
    return read_dataset("digits")


@pytest.fixture(scope="session")
def digits_model(digits):
    model, _ = fresh_model("small-cnn", digits, None, seed=0)
    recipe = make_recipe("standard", budget=Linf(0.1), epochs=8, batch_size=32, lr=0.05, augment=False)
    training = Training(model, *training_images(model, digits), recipe, options=RuntimeOptions("cpu"))
    list(training)
    model.load_state_dict(training.checkpoints["final"].weights)
    return model


@pytest.fixture(scope="session")
def digits_test(digits, digits_model):
    return images_for(digits_model, digits)


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def record(self):
        assert self.stdout.count("\n") == 1, self
        return json.loads(self.stdout, parse_constant=pytest.fail)

    @property
    def metrics(self):
        return self.record["metrics"]

    @property
    def output(self):
        return self.record["outputs"][0]

    def refused(self, *words):
        lines = [line for line in self.stderr.splitlines() if line.startswith("error: ")]
        return self.status == 2 and not self.stdout and len(lines) == 1 and all(word in lines[0] for word in words)


class Cli:
    """Runs `traso` in this process, on a store of its own."""

    def __init__(self, store):
        self.store = store

    def __call__(self, *arguments, after=None, track=False):
        arguments = [*map(str, arguments), "--store", str(self.store)]
        arguments += [] if track or arguments[0] in ("list", "inspect", "sync", "prune", "ui") else ["--no-track"]
        piped = after if isinstance(after, str) else after.stdout if after else ""
        stdout, stderr = io.StringIO(), io.StringIO()
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
            status = run(arguments + ["-"] * (after is not None))
        return Result(status, stdout.getvalue(), stderr.getvalue())


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli(tmp_path / "store")


@pytest.fixture(scope="session")
def chain(tmp_path_factory):
    """One tracked run of every step, each piped into the next."""
    cli = Cli(tmp_path_factory.mktemp("chain") / "store")
    recipe = ("--epochs", 6, "--eps", 0.1, "--no-augment", "--batch-size", 32, "--lr", 0.05, "--search-every", 3)
    steps = {"cli": cli, "train": cli("train", "--data", "digits", *recipe, track=True)}
    steps["attack"] = cli("attack", "--method", "fgsm,pgd", after=steps["train"], track=True)
    steps["calibrate"] = cli("calibrate", "--fpr", 0.05, after=steps["attack"], track=True)
    steps["detect"] = cli("detect", after=steps["calibrate"], track=True)
    steps["evaluate"] = cli("evaluate", after=steps["detect"], track=True)
    steps["sweep"] = cli("sweep", "--transform", "flip", after=steps["evaluate"], track=True)
    return steps
