"""`sync`, `prune` and `ui`."""

import json
import os
import shutil
import time
import urllib.request
from pathlib import Path

import h5py
import pytest

import traso
from tests.processes import TRASO, free_port, query, serving
from traso.store.hdf5.artifact import Artifact
from traso.store.tracking import mlflow_link
from traso.store.workspace.catalog import Store
from traso.store.workspace.scratch import Workspace

RELEASED = Path(__file__).parents[1] / "store" / "format1"


@pytest.fixture
def store(cli, chain):
    """The chain's artifacts, all forty days old, and no MLflow."""
    shutil.copytree(chain["cli"].store / "artifacts", cli.store / "artifacts")
    for path in Store(cli.store).paths():
        os.utime(path, (time.time() - 40 * 86400,) * 2)
    return Store(cli.store)


def kinds(store):
    return sorted(artifact.kind for artifact in store.newest_first())


def runs_of(root):
    client = mlflow_link.open_client(root, None)
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return {run.info.run_name: (run, {f.path for f in client.list_artifacts(run.info.run_id)}) for run in runs}


def test_sync_makes_the_runs_that_tracking_would_have_made_and_only_once(cli, chain, store):
    assert [cli("sync").metrics["runs"] for _ in range(2)] == [6, 0]
    synced, live = runs_of(store.root), runs_of(chain["cli"].store)
    assert synced.keys() == live.keys()
    for name, (run, figures) in synced.items():
        original, its_figures = live[name]
        unknown = {"seconds", "finished", "diverged"}
        assert {k: v for k, v in original.data.metrics.items() if k not in unknown}.items() <= run.data.metrics.items()
        assert (run.info.status, run.data.params, figures) == ("FINISHED", original.data.params, its_figures)
        assert {i.dataset.name for i in run.inputs.dataset_inputs} == {
            i.dataset.name for i in original.inputs.dataset_inputs
        }
    curve = "select step, value from metrics where key = 'train/loss' order by step"
    assert query(store.root, curve) == query(chain["cli"].store, curve)


def test_sync_keeps_a_job_s_experiment_and_takes_released_artifacts(cli):
    shutil.copytree(RELEASED / "0.2.0", cli.store / "artifacts")
    for path in RELEASED.glob("*.h5"):
        shutil.copy(path, cli.store / "artifacts")
    cli("import-data", "digits", "--experiment", "it's 100%", "--tag", "job=7")
    assert cli("sync").metrics == {"runs": 13, "failed": 0}
    joined = "runs join experiments using (experiment_id) join tags using (run_uuid)"
    assert query(cli.store, f"select experiments.name, value from {joined} where key = 'job'") == [("it's 100%", "7")]


def test_sync_waits_for_a_job_at_work_and_gives_a_failed_one_its_status(cli, chain, tmp_path):
    code = "from traso.cli.app import run\ndef bad(task):\n    assert run(['sync', '--store', 'store']) == 0"
    (tmp_path / "mine.py").write_text(code)
    assert cli("attack", "--method", "fgsm,mine.py:bad", "--limit", 9, after=chain["train"]).refused("must return")
    attacks = "select status from runs where name like 'attack%'"
    assert query(cli.store, attacks) == []
    cli("sync")
    assert query(cli.store, attacks) == [("FAILED",)]


def test_a_job_on_another_machine_is_left_alone_until_it_falls_silent(cli, store):
    (work := store.root / "work" / ("f" * 32)).mkdir(parents=True)
    work.with_suffix(".lock").touch()
    for age, stays in ((0, True), (3600, False)):
        os.utime(work.with_suffix(".lock"), (time.time() - age,) * 2)
        assert (cli("list").status, work.exists()) == (0, stays)


def test_prune_is_a_dry_run_until_it_is_told(cli, store):
    before = kinds(store)
    planned = cli("prune", "--older-than", "30d").record
    assert (kinds(store), cli("prune", "--older-than", "50d").metrics["n"]) == (before, 0)
    assert cli("prune", "--older-than", "30d", "--delete").record["paths"] == planned["paths"]
    assert kinds(store) == ["dataset", "model", "strategy"]
    cli("prune", "--older-than", "30d", "--delete", "--trained-models")
    assert kinds(store) == []


def test_prune_leaves_all_that_a_new_or_kept_artifact_needs(cli, chain, store):
    cli("calibrate", "--detector", Path(chain["calibrate"].output).stem, "--fpr", 0.1)
    cli("prune", "--older-than", "30d", "--delete", "--trained-models", "--keep", "sweep")
    assert kinds(store) == [
        "adversarial",
        "adversarial",
        "dataset",
        "detector",
        "detector",
        "model",
        "strategy",
        "sweep",
    ]
    assert cli("detect").status == 0


def test_use_from_python_or_from_another_store_counts(cli, store, tmp_path):
    (tmp_path / "link.h5").symlink_to(store.paths("detector")[0])
    traso.load_guard("link.h5", store.paths("model")[0])
    type(cli)(tmp_path / "other")("report", store.paths("sweep")[0], "--out", "r.csv")
    cli("prune", "--older-than", "30d", "--delete", "--trained-models")
    assert set(kinds(store)) == {"adversarial", "dataset", "detector", "model", "strategy", "sweep"}
    for path in store.paths():
        os.utime(path, (0, 0))
    traso.load_model(store.paths("model")[0])
    shutil.copy2(store.paths("dataset")[0], mine := store.root / "artifacts" / "dataset-mine.h5")
    cli("prune", "--older-than", "30d", "--delete", "--trained-models")
    assert (set(kinds(store)), mine.exists()) == ({"dataset", "model", "strategy"}, True)


def test_prune_refuses_an_age_that_could_be_minutes_or_months(cli, store):
    for age in ("6m", "6M"):
        assert cli("prune", "--older-than", age, "--delete").refused("minutes or months", "6min", "180d")
    assert cli("prune", "--older-than", "6months", "--delete").refused("180d")
    assert [cli("prune", "--older-than", age).metrics["n"] for age in ("6min", "180d")] == [6, 0]


def test_an_artifact_can_be_open_in_h5py_before_and_after(cli, store):
    (path,) = store.paths("model")
    for options in ({}, {"locking": False}, {"mode": "r+"}):
        with h5py.File(path, **options):
            assert cli("inspect", path).status == 0
            held = Artifact.open(path).arrays["seen_keys"]
    with h5py.File(path) as file:
        assert (file["seen_keys"][:] == held[:]).all()


def test_an_artifact_that_is_replaced_while_it_is_in_use_is_not_read(store):
    first, second = store.paths("adversarial")
    artifact = Artifact.open(first).verify()
    second.replace(first)
    with pytest.raises(traso.InputError, match="replaced"):
        artifact.tensor("labels")


def test_a_guess_keeps_to_the_experiment(cli):
    def guessed(*options):
        result = cli("attack", "--method", "fgsm", "--limit", 4, *options)
        return result.record["artifacts"]["model"] if result.status == 0 else result

    cli("import-data", "digits", "--experiment", "data")
    recipe = ("--method", "standard", "--epochs", 3, "--batch-size", 32, "--no-augment", "--eps", 0.3)
    one, two = (
        cli("train", *recipe, "--experiment", name, "--seed", n).output for n, name in enumerate(("one", "two"))
    )
    assert (guessed("--experiment", "one"), guessed("--experiment", "two"), guessed()) == (one, two, two)
    assert guessed("--experiment", "three").refused("'three'", "--model")
    assert guessed("--experiment", "three", "--model", one) == one


def test_nothing_that_does_not_open_is_passed_over_where_it_could_change_a_result(cli, store):
    (store.root / "history.txt").write_text("model-0000000000000000\n")
    (broken := store.root / "artifacts" / "model-0000000000000000.h5").write_bytes(b"cut off")
    commands = [("report", "--out", "r.csv"), ("attack", "--method", "fgsm", "--limit", 4)]
    assert [cli(*command).refused(broken.name, "Move it away") for command in commands] == [True, True]
    broken.rename("elsewhere.h5")
    assert [cli(*command).status for command in commands] == [0, 0]


def test_prune_waits_for_running_steps_and_for_what_it_cannot_read(cli, store):
    with Workspace(store.root):
        assert cli("prune", "--older-than", "0s", "--delete").refused("at work")
    store.paths("evaluation")[0].write_bytes(b"")
    assert cli("prune", "--older-than", "0s", "--delete").refused("evaluation-", "does not open")
    assert len(store.paths()) == 9


@pytest.mark.slow
def test_the_ui_serves_the_store_on_loopback(cli, chain):
    shutil.copytree(chain["cli"].store, cli.store)
    port, run_id = free_port(), chain["evaluate"].record["run_id"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving([*TRASO, "ui", "--store", cli.store, "--port", port], port):
        assert cli("ui", "--port", port).refused("--port")
        with opener.open(f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={run_id}") as answer:
            assert json.load(answer)["run"]["info"]["run_name"] == "evaluate traso small-cnn, seed 0: L∞ 0.1 with dual"
        with opener.open(f"http://127.0.0.1:{port}/get-artifact?run_uuid={run_id}&path=scores.png") as answer:
            assert answer.read(4) == b"\x89PNG"
    assert [path.name for path in Path.cwd().iterdir()] == ["store"]
