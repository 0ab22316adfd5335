"""A kind of artifact takes one module, here census.py, and one entry in a table."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.processes import query
from tests.store.census import write_census
from traso.cli.app import app
from traso.cli.framework.frame import Outcome, step_command
from traso.store.hdf5.registry import KINDS


@step_command("count", writes="census", takes=["data"])
def count(step, dtype: str = "int64"):
    """Count the test images of each class."""
    counts = np.bincount(step.inputs.dataset.splits["test"].labels).astype(dtype)
    with step.output("census") as writer:
        write_census(writer, "test", counts)
    return Outcome(writer.results, [])


@pytest.fixture
def data(cli, monkeypatch):
    monkeypatch.setitem(KINDS, "census", "tests.store.census")
    monkeypatch.setattr(app, "registered_commands", list(app.registered_commands))
    app.command("count")(count)
    return cli("import-data", "digits")


def test_a_new_kind_is_written_piped_listed_inspected_reported_and_pruned(cli, data):
    counted = cli("count", after=data)
    name = Path(counted.output).stem
    assert counted.record["artifacts"] == {"dataset": data.output, "census": counted.output}
    assert [(own["name"], own["summary"]) for own in cli("list", "census").record["entries"]] == [(name, "n 898")]
    assert cli("inspect", name).record["arrays"] == {"counts": {"shape": [10], "dtype": "int64"}}
    assert cli("report", after=counted).record["artifacts"]["census"] == counted.output
    assert name in Path("report.html").read_text(encoding="utf-8")
    assert cli("prune", "--older-than", "0s", "--keep", "census").record["paths"] == []
    assert cli("prune", "--older-than", "0s").record["paths"] == [counted.output, data.output]
    assert set(cli("import-model", "small-cnn", after=counted).record["artifacts"]) == {"dataset", "model"}


@pytest.mark.parametrize("later", [False, True], ids=["live", "by sync"])
def test_a_new_kind_is_tracked(cli, chain, data, later):
    shutil.copy(chain["cli"].store / "mlflow.db", cli.store)
    cli("count", after=data, track=not later)
    assert not later or cli("sync").metrics["failed"] == 0
    own = "join runs using (run_uuid) where name = 'count' and status = 'FINISHED'"
    assert ("n", 898) in query(cli.store, f"select key, value from metrics {own}")
    assert ("census.split", "test") in query(cli.store, f"select key, value from params {own}")


def test_a_new_kind_is_checked_against_its_layout_and_must_be_entered(cli, data, monkeypatch):
    assert cli("inspect", cli("count", "--dtype", "float32", after=data).output).refused("its counts")
    counted = cli("count", after=data)
    monkeypatch.delitem(KINDS, "census")
    assert cli("inspect", counted.output).refused("its kind")
