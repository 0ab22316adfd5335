"""The protocol between steps, and how inputs are found."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

METRICS = {
    "train": "epochs val/clean_accuracy val/robust_accuracy",
    "attack": "n success_rate/fgsm success_rate/pgd",
    "calibrate": "fpr_bound n_calibration lower upper",
    "detect": "n flagged n/fgsm flagged/pgd",
    "evaluate": "n clean_accuracy accuracy/ensemble accuracy/pgd robust_accuracy eps reliable "
    "n_report fpr tpr/pgd auc/pgd undetected_rate",
}


@pytest.fixture
def stocked(chain, cli):
    """A copy of the chain's store, which is also a store that has moved."""
    shutil.copytree(chain["cli"].store, cli.store)
    return cli


def name(path):
    return Path(path).stem


@pytest.mark.parametrize("command", METRICS)
def test_each_step_prints_one_record(chain, command):
    record = chain[command].record
    assert (chain[command].status, record["command"]) == (0, command)
    assert set(record) == {"command", "run_id", "outputs", "artifacts", "metrics"}
    assert {*METRICS[command].split(), "seconds"} <= set(record["metrics"])


def test_the_chains_figures_agree(chain):
    metrics = chain["evaluate"].metrics
    assert metrics["eps"] == 0.1
    assert metrics["accuracy/pgd"] == pytest.approx(
        metrics["clean_accuracy"] * (1 - chain["attack"].metrics["success_rate/pgd"])
    )
    assert (
        0.5
        < metrics["robust_accuracy"]
        == metrics["accuracy/ensemble"]
        <= metrics["accuracy/pgd"]
        < metrics["clean_accuracy"]
    )
    assert chain["calibrate"].metrics["fpr_bound"] <= 0.05
    assert 400 < metrics["n_report"] < 500


def test_a_bare_step_names_what_it_took_from_the_store(chain, stocked, monkeypatch):
    result, model = stocked("calibrate", "--fpr", 0.05), name(chain["train"].output)
    assert model in result.stderr
    assert set(result.record["artifacts"]) == {"model", "dataset", "detector"}
    assert result.record["artifacts"]["dataset"].startswith(str(stocked.store))
    monkeypatch.setenv("TRASO_NO_GUESS", "1")
    assert stocked("calibrate").refused("TRASO_NO_GUESS", "--model")
    assert stocked("evaluate", "--model", model, "--attack", "fgsm").status == 0


def test_lineage_comes_before_the_newest_and_an_option_before_the_pipe(chain, stocked):
    other = stocked("train", "--data", "digits", "--method", "standard", "--epochs", 1)
    examples = name(chain["attack"].output)
    own = stocked("evaluate", "--adversarial", examples, "--attack", "none")
    assert name(own.record["artifacts"]["model"]) == name(chain["train"].output)
    transfer = stocked("evaluate", "--model", other.output, "--attack", "none", after=chain["attack"])
    assert transfer.record["artifacts"]["model"] == other.output
    assert transfer.metrics["accuracy/transfer-pgd"] < transfer.metrics["clean_accuracy"]
    assert stocked("evaluate", "--model", other.output, after=chain["calibrate"]).refused("another model")


def test_the_newest_that_fits_is_taken(chain, stocked):
    stocked("import-model", "small-cnn", "--input-size", "3,32,32")
    assert name(chain["train"].output) in stocked("evaluate", "--data", "digits", "--attack", "none").stderr


def test_a_new_model_drops_the_old_ones_artifacts(chain, stocked):
    record = stocked("train", "--method", "pgd-at", "--epochs", 1, after=chain["evaluate"]).record
    assert set(record["artifacts"]) == {"model", "dataset"}
    assert record["artifacts"]["model"] != chain["train"].output
    assert record["metrics"]["val/clean_accuracy"] > 0.8


def test_a_strategy_starts_training(chain, stocked):
    search = stocked(
        "optimize-strategy", "--population", 4, "--generations", 2, "--probe-size", 20, after=chain["train"]
    )
    assert search.metrics["evaluations"] <= 12
    trained = stocked("train", "--arch", "small-cnn", "--epochs", 1, after=search)
    recipe = stocked("inspect", trained.output).record["settings"]["recipe"]
    assert recipe["strategy"] == {key: search.metrics[key] for key in ("eps", "step_size", "steps")} | {"noise_size": 0}


def test_an_empty_pipe_never_falls_back_to_the_store(stocked):
    assert stocked("evaluate", after="").refused("pipe is empty")


JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda x: st.lists(x) | st.dictionaries(st.sampled_from(["artifacts", "model"]), x),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.text() | JSON.map(json.dumps) | JSON.map(lambda value: json.dumps({"artifacts": {"model": value}})))
def test_a_bad_record_is_refused(cli, text):
    assert cli("evaluate", after=text).refused()


def test_the_same_seed_gives_the_same_artifact(chain, stocked):
    first, again, other = (stocked("attack", "--limit", 50, "--seed", seed).output for seed in (1, 1, 2))
    assert first == again != other


def test_sets_on_a_sample_are_evaluated_on_that_sample(stocked):
    sets = stocked("attack", "--limit", 100, "--eps", "0.05,0.1", "--out", "sets/a.h5")
    assert [name(path) for path in sets.record["outputs"]] == ["a-pgd-linf-0.05", "a-pgd-linf-0.1"]
    metrics = stocked("evaluate", "--attack", "pgd", after=sets).metrics
    assert metrics["n"] == 100
    assert len([key for key in metrics if key.startswith("accuracy/pgd/linf-")]) == 4


def test_list_and_inspect(chain):
    entries = chain["cli"]("list").record["entries"]
    assert [entry["path"] for entry in entries[:2]] == [chain["sweep"].output, chain["evaluate"].output]
    assert len(entries) == 9
    record = chain["cli"]("inspect", entries[1]["digest"][:8]).record
    assert record["results"]["robust_accuracy"] == chain["evaluate"].metrics["robust_accuracy"]
    assert set(record["inputs"]) == {"model", "dataset", "adversarial", "detector"}


def test_a_record_drops_a_detector_of_another_model(chain, stocked):
    other = stocked("train", "--data", "digits", "--method", "standard", "--epochs", 1)
    record = stocked("attack", "--model", other.output, "--limit", 20, after=chain["calibrate"]).record
    assert "detector" not in record["artifacts"]
    assert len(record["artifacts"]["adversarial"]) == 3
