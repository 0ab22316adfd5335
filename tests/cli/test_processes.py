"""What only real processes show: start-up, shell pipes, signals and tracking."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.processes import TRASO, query
from traso.store.tracking.tracker import Tracker

SLOW_ATTACK = """
import os, pathlib, time
def slow(task):
    with open("calls", "a") as calls:
        calls.write(f"{task.budget.eps}\\n")
    if task.budget.eps > 0.15 and not os.path.exists("go"):
        pathlib.Path("waiting").touch()
        time.sleep(120)
    return task.random_start()
"""


def kill_when_waiting(arguments, folder, how):
    """Returns the exit status. The next run does not wait."""
    with subprocess.Popen([*TRASO, *arguments], stdout=subprocess.PIPE) as process:
        while not (folder / "waiting").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(how)
        assert process.stdout.read() == b""
    (folder / "go").touch()
    return process.returncode


@pytest.mark.parametrize("arguments", [["--help"], ["evaluate", "--help"], ["--version"]])
def test_help_imports_nothing_heavy(arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *TRASO[1:], *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported) == (0, True)
    assert not imported & {"torch", "mlflow", "numpy", "h5py"}


@pytest.mark.slow
def test_a_shell_pipe_on_an_empty_store(tmp_path):
    train = "train --data digits --method standard --epochs 1 --eps 0.5"
    steps = (train, "attack - --method fgsm", "evaluate - --attack none")
    command = " | ".join(f"'{sys.executable}' -m traso {step}" for step in steps)
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout)["metrics"]["n"] == 898
    assert query(tmp_path / "traso-store", "select status from runs") == [("FINISHED",)] * 3
    assert [path.name for path in tmp_path.iterdir()] == ["traso-store"]


def test_each_step_is_one_run_with_its_metrics_and_inputs(chain):
    store, record = chain["cli"].store, chain["evaluate"].record
    names = [name.split()[0] for (name,) in query(store, "select name from runs order by start_time")]
    assert names == ["train", "search", "search", *list(chain)[2:]]
    logged = dict(query(store, f"select key, value from latest_metrics where run_uuid = '{record['run_id']}'"))
    assert logged == pytest.approx({key: float(value) for key, value in record["metrics"].items()})
    assert len(query(store, f"select * from inputs where destination_id = '{record['run_id']}'")) == 5
    curve = query(store, "select step, value from metrics where key = 'val/robust_accuracy' order by step")
    assert (len(curve), curve[-1][1]) == (7, chain["train"].metrics["val/robust_accuracy"])
    assert query(store, "select value from params where key = 'fpr'") == [("0.05",)]


@pytest.mark.parametrize("folder", ["a b", "100%20?#é"])
def test_a_refused_step_is_a_failed_run_in_any_folder(cli, tmp_path, folder):
    cli.store = tmp_path / folder
    assert cli("import-data", "missing", track=True).status == 2
    assert query(cli.store, "select status from runs") == [("FAILED",)]
    assert [path.name for path in tmp_path.iterdir()] == [folder]


@pytest.mark.parametrize(
    ("command", "option", "how"),
    [
        ("attack", "--method", signal.SIGKILL),
        ("evaluate", "--attack", signal.SIGKILL),
        ("evaluate", "--attack", signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_a_killed_step_resumes_and_is_marked(cli, chain, tmp_path, command, option, how):
    (tmp_path / "slow.py").write_text(SLOW_ATTACK)
    arguments = [command, "--model", chain["train"].output, option, "slow.py:slow", "--eps", "0.1,0.2"]
    assert kill_when_waiting([*arguments, "--store", cli.store], tmp_path, how) == (
        130 if how == signal.SIGTERM else -9
    )
    resumed = cli(*arguments, track=True)
    assert (tmp_path / "calls").read_text().split() == ["0.1", "0.2", "0.2"]
    assert query(cli.store, "select status from runs order by start_time") == [("KILLED",), ("FINISHED",)]
    assert not [path for folder in ("work", "partial") for path in (cli.store / folder).iterdir()]
    assert cli(*arguments).record["outputs"] == resumed.record["outputs"]


def test_a_server_that_is_down_fails_before_the_work(cli, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        assert cli("import-data", "digits", track=True).refused("MLFLOW_TRACKING_URI")
    assert not (cli.store / "artifacts").exists()


def test_tracking_that_fails_midway_warns_once(tmp_path, monkeypatch, caplog):
    tracker = Tracker(tmp_path, lambda: tmp_path / "draft")
    tracker.connect()
    tracker.begin("0", "test", {})
    monkeypatch.setattr("mlflow.MlflowClient.log_batch", lambda *arguments: 1 / 0)
    tracker.log_metrics({"a": 1})
    tracker.log_metrics({"a": 2})
    assert caplog.text.count("Tracking failed") == 1


def test_mlflow_sends_no_telemetry(tmp_path):
    # MLflow turns telemetry off by itself under pytest and CI, so the child sees neither.
    environment = {key: os.environ[key] for key in ("PATH", "HOME") if key in os.environ}
    code = (
        "import os, pathlib, sys; from traso.store.tracking.tracker import Tracker\n"
        "def guard(event, arguments):\n"
        "    if event in ('socket.getaddrinfo', 'socket.connect'): os._exit(9)\n"
        "sys.addaudithook(guard); Tracker(pathlib.Path.cwd(), pathlib.Path('draft').absolute).connect()\n"
        "from mlflow.telemetry import get_telemetry_client; assert get_telemetry_client() is None"
    )
    assert subprocess.run([sys.executable, "-c", code], env=environment, cwd=tmp_path).returncode == 0


def test_the_demo_shows_that_hardening_and_detection_help(cli, monkeypatch):
    # These only add points to the report's curve, and the ensemble is quick where no image is robust.
    monkeypatch.setattr("traso.cli.commands.demo._OTHER_SIZES", "0.5")
    result = cli("demo")
    metrics = result.metrics
    assert metrics["hardened/robust_accuracy"] > metrics["plain/robust_accuracy"] + 0.15
    assert metrics["plain/undetected_rate"] < metrics["plain/fooled_rate"]
    assert metrics["plain/reliable"]
    assert metrics["hardened/reliable"]
    assert f"{metrics['hardened/robust_accuracy']:.2%}" in result.stderr


STALLING_LOSS = """
import os, pathlib, time
def loss(batch):
    with open("calls", "a") as calls:
        calls.write(".")
    if batch.done > 0.6 and not os.path.exists("go"):
        pathlib.Path("waiting").touch()
        time.sleep(120)
    return batch.cross_entropy(batch.model(batch.examples))
"""
TRAIN = ["train", "--data", "digits", "--epochs", "4", "--search-every", "2", "--weight-averaging", "--awp", "0.01"]


@pytest.mark.slow
def test_killed_training_ends_as_an_unbroken_run_in_the_same_mlflow_run(cli, tmp_path):
    (tmp_path / "mine.py").write_text(STALLING_LOSS)
    arguments = [*TRAIN, "--loss", "mine.py:loss"]
    assert kill_when_waiting([*arguments, "--resume", "--store", cli.store], tmp_path, signal.SIGKILL) == -9
    (tmp_path / "calls").unlink()
    resumed, again = (cli(*arguments, "--resume", track=True) for _ in range(2))
    # Two epochs of six batches, each with a trial pass for AWP.
    assert len((tmp_path / "calls").read_text()) == 2 * 6 * 2
    assert query(cli.store, "select run_uuid, status from runs where name like 'train%'") == [
        (again.record["run_id"], "FINISHED")
    ]
    cli.store = tmp_path / "other"
    names = [[Path(path).name for path in run.record["outputs"]] for run in (resumed, again, cli(*arguments))]
    assert names[0] == names[1] == names[2]
    assert not list((cli.store / "partial").iterdir())


def test_training_that_runs_out_of_time_gives_its_best_and_can_go_on(cli, monkeypatch):
    ticks = iter(range(10**6))
    with monkeypatch.context() as patch:
        for module in ("traso.cli.framework.resuming", "traso.training.pace"):
            patch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: next(ticks)))
        stopped = cli(*TRAIN, "--method", "pgd-at", "--max-time", "20s")
    assert (stopped.status, stopped.metrics["epochs"], stopped.metrics["finished"]) == (0, 2, False)
    assert not stopped.metrics["val/reliable"]
    assert stopped.metrics["val/robust_accuracy"] == stopped.metrics["val/pgd_accuracy"]
    rest = cli(*TRAIN, "--method", "pgd-at")
    assert "Resuming after epoch 2" in rest.stderr
    assert (rest.metrics["epochs"], rest.metrics["finished"]) == (4, True)
    assert rest.metrics["val/reliable"]
