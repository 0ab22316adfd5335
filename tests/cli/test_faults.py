"""What goes wrong around a step."""

import errno
import importlib.metadata
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.kills import Trial
from tests.processes import TRASO, free_port, query, serving
from traso.store.hdf5.artifact import Artifact
from traso.store.hdf5.writer import Writer
from traso.store.tracking import mlflow_link
from traso.store.tracking.tracker import Tracker
from traso.store.workspace.catalog import Store

STATUSES = "select status from runs order by start_time"


def leftovers(folder):
    return [path for path in folder.rglob("*") if path.suffix == ".part" or path.parent.name == "work"]


@pytest.fixture
def arrays(tmp_path):
    np.savez(tmp_path / "images.npz", x=np.random.default_rng(0).random((500, 3, 32, 32), "f4"), y=np.arange(500) % 2)
    return str(tmp_path / "images.npz")


# Where the process ends itself, as `kill -9` would: a function, and the number of its calls that go well.
@pytest.mark.parametrize(
    ("function", "calls", "statuses"),
    [
        ("alembic.operations.Operations.create_table", 3, []),
        ("traso.store.tracking.tracker.Tracker.log_parameters", 0, ["KILLED"]),
        ("traso.store.hdf5.writer.Writer.append", 1, ["KILLED"]),
        ("pathlib.Path.replace", 3, ["KILLED"]),
        ("traso.store.tracking.tracker.Tracker.end", 0, ["FINISHED"]),
    ],
)
@pytest.mark.slow
def test_after_a_kill_the_next_command_tidies_up_and_tells_mlflow(cli, arrays, tmp_path, function, calls, statuses):
    code = (
        "import itertools, os, pkgutil, sys; from traso.cli.app import main\n"
        f"owner, name = {function!r}.rsplit('.', 1); owner = pkgutil.resolve_name(owner)\n"
        "real, count = getattr(owner, name), itertools.count()\n"
        f"setattr(owner, name, lambda *a, **k: real(*a, **k) if next(count) < {calls} else os.kill(os.getpid(), 9))\n"
        "main()"
    )
    arguments = ["import-data", arrays, "--store", cli.store, "--out", "copies/data.h5"]
    assert subprocess.run([sys.executable, "-c", code, *arguments]).returncode == -9
    assert leftovers(tmp_path)
    assert all(cli("inspect", entry["path"]).status == 0 for entry in cli("list").record["entries"])
    assert not leftovers(tmp_path)
    assert cli(*arguments[:2], track=True).status == 0
    assert [status for (status,) in query(cli.store, STATUSES)] == [*statuses, "FINISHED"]


def test_the_check_of_random_kills_sees_damage(chain, tmp_path):
    trial = Trial(Path(shutil.copytree(chain["cli"].store, tmp_path / "traso-store")).parent)
    assert trial.problems() == []
    path = Store(tmp_path / "traso-store").paths("model")[0]
    path.write_bytes(path.read_bytes()[:-1])
    assert len(trial.problems()) == 1


def test_ctrl_c_says_so_and_marks_the_run(cli, monkeypatch):
    # By way of the handler, since a background job ignores the signal itself.
    monkeypatch.setattr(
        "traso.store.hdf5.writer.Writer.append", lambda *_: signal.default_int_handler(signal.SIGINT, None)
    )
    result = cli("import-data", "digits", track=True)
    assert (result.status, result.stdout, result.stderr.startswith("Interrupted")) == (130, "", True)
    assert (query(cli.store, STATUSES), leftovers(cli.store), Store(cli.store).paths()) == ([("KILLED",)], [], [])


@pytest.mark.parametrize("closed", ["stdout", "both"])
@pytest.mark.slow
def test_a_closed_pipe_loses_no_work(cli, closed):
    reader, writer = os.pipe()
    os.close(reader)
    stderr = writer if closed == "both" else subprocess.PIPE
    # With no weights, it has a warning to give before it is done.
    done = subprocess.run([*TRASO, "import-model", "small-cnn", "--store", cli.store], stdout=writer, stderr=stderr)
    os.close(writer)
    (path,) = Store(cli.store).paths()
    assert (done.returncode, query(cli.store, STATUSES)) == (1, [("FINISHED",)])
    assert closed == "both" or done.stderr.decode().endswith(f"the pipe is closed. The work is kept: {path}\n")


@pytest.mark.slow
def test_a_disk_that_fills_up_midway(cli, arrays):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))

    np.save("x.npy", np.load(arrays)["x"])
    command = [*TRASO, "import-data", "x.npy", "--store", cli.store]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (1, 1, True), done.stderr
    assert (query(cli.store, STATUSES), leftovers(cli.store), Store(cli.store).paths()) == ([("FAILED",)], [], [])


def test_too_little_room_is_found_before_the_work(cli, chain, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=5_500_000))
    monkeypatch.setattr("traso.steps.attack.generate", pytest.fail)
    result = cli("attack", "--model", chain["train"].output, "--eps", "0.1,0.2,0.3", track=True)
    assert (result.status, "this needs about" in result.stderr, query(cli.store, STATUSES)) == (1, True, [("FAILED",)])


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="open files are counted through /proc")
@pytest.mark.slow
def test_more_artifacts_than_file_handles(cli, chain):
    store, evaluation = Store(cli.store), Artifact.open(Path(chain["evaluate"].output))
    shutil.copytree(chain["cli"].store / "artifacts", store.root / "artifacts")
    for number in range(30):
        writer = Writer(store.root / "draft")
        writer.put_all("", evaluation.group(""))
        writer.settings, writer.results = evaluation.settings | {"seed": number + 1}, evaluation.results
        writer.inherited = evaluation.inputs
        store.add(writer.path, "evaluation", writer.finish("evaluation", [], "", {}))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 15, hard))
    try:
        assert cli("report", "--out", "r.csv").metrics["artifacts"] == len(cli("list").record["entries"]) == 39
        assert cli("prune", "--older-than", "0s").metrics["n"] == 36
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_step_needs_no_extra_and_no_particular_build_of_a_library(cli, chain, monkeypatch):
    def version(name, real=importlib.metadata.version):
        return real("absent" if name.startswith(("torchattacks", "opencv")) else name)

    monkeypatch.setattr("traso.store.versions.version", version)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torchattacks", None)
        attack = ("attack", "--limit", 4, "--model", chain["train"].output, "--method")
        assert cli(*attack, "fgsm").status == 0
        assert cli(*attack, "torchattacks:FGSM").refused("pip install torchattacks==3.3.0", "RobustBench")
    assert cli(*attack, "torchattacks:FGSM").status == 0


def test_a_read_only_store_can_be_read_and_says_what_to_do(cli, chain, monkeypatch):
    def refuse(path, *arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    shutil.copytree(chain["cli"].store, cli.store)
    (cli.store / "work" / ("0" * 32)).mkdir()
    # Permissions do not hold for root.
    monkeypatch.setattr("os.mkdir", refuse)
    assert cli("import-data", "digits").refused("Read-only", "--store")
    assert cli("prune", "--older-than", "0s").metrics["n"] > 0
    assert cli("inspect", cli("list").record["entries"][0]["name"]).status == 0


@pytest.mark.slow
def test_four_commands_that_start_together_on_an_empty_store(cli, arrays):
    command = [*TRASO, "import-data", arrays, "--store", cli.store, "--experiment", "four"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    records = [json.loads(process.communicate()[0]) for process in processes]
    assert len({record["run_id"] for record in records}) == 4
    assert {record["outputs"][0] for record in records} == {str(Store(cli.store).paths()[0].absolute())}
    assert (query(cli.store, STATUSES), leftovers(cli.store)) == ([("FINISHED",)] * 4, [])


def test_a_moved_store_works_and_writes_nothing_to_its_old_place(cli, chain, tmp_path):
    first = cli("evaluate", "--attack", "none", after=chain["train"], track=True)
    old, cli.store = cli.store, cli.store.rename(tmp_path / "100%20 moved")
    second = cli("evaluate", "--attack", "fgsm", track=True)
    client = mlflow_link.open_client(cli.store, None)
    assert [file.path for file in client.list_artifacts(second.record["run_id"])] == ["classes.png"]
    # As when a training run goes on after the move.
    tracker = Tracker(cli.store, None)
    tracker.connect()
    tracker.begin("0", "evaluate", {}, earlier_run=first.record["run_id"])
    tracker.log_text("late.txt", str)
    assert (tracker.run_id, tracker.is_whole, old.exists()) == (first.record["run_id"], True, False)
    # A link to the store is no further move.
    (tmp_path / "link").symlink_to(cli.store)
    type(cli)(tmp_path / "link")("import-data", "digits", track=True)
    runs = "select experiments.name from runs join experiments using (experiment_id) order by start_time"
    assert query(cli.store, runs) == [("traso",), *[(f"traso (in {cli.store})",)] * 2]


def test_a_server_that_never_answers_fails_before_the_work_and_keeps_its_password(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        result = cli("import-data", "digits", track=True)
    assert result.refused("MLFLOW_TRACKING_URI", "--no-track")
    assert ("secret" in result.stderr, Store(cli.store).paths()) == (False, [])


KILLS_THE_SERVER = """
import os
def loss(batch):
    if batch.done > 0.5 and (server := os.environ.pop("SERVER", None)):
        os.killpg(int(server), 9)
    return batch.cross_entropy(batch.model(batch.examples))
"""


@pytest.mark.slow
def test_a_real_server_gets_the_runs_and_one_that_died_midway_is_filled_in_later(cli, tmp_path, monkeypatch):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", "sqlite:///team.db"]
    Path("mine.py").write_text(KILLS_THE_SERVER)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    with serving(command, port) as server:
        monkeypatch.setenv("SERVER", str(server.pid))
        options = ("--data", "digits", "--epochs", 4, "--search-every", 2, "--experiment", "team", "--tag", "who=me")
        trained = cli("train", *options, "--loss", "mine.py:loss", track=True)
    assert (trained.status, trained.stderr.count("Tracking failed")) == (0, 1)
    with serving(command, port):
        assert cli("sync").record["run_ids"] == [run_id := trained.record["run_id"]]
        assert cli("sync").metrics["runs"] == 0
        evaluated = cli("evaluate", "--attack", "fgsm", after=trained, track=True)
        client = mlflow_link.open_client(cli.store, None)
        runs = {
            run.info.run_id: run for run in client.search_runs([client.get_experiment_by_name("team").experiment_id])
        }
        assert [run.info.status for run in runs.values()] == ["FINISHED"] * 4
        assert [point.step for point in client.get_metric_history(run_id, "train/loss")] == [1, 2, 3, 4]
        assert sum(run.data.tags.get("mlflow.parentRunId") == run_id for run in runs.values()) == 2
        figures = {f"{name}.png" for name in ("training", "trade-off", "strategy", "search")}
        assert {file.path for file in client.list_artifacts(run_id)} == figures
        assert runs[evaluated.record["run_id"]].data.tags["who"] == "me"
    assert not (cli.store / "mlflow.db").exists()
    assert not leftovers(tmp_path)
