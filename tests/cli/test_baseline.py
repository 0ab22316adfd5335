"""`evaluate --baseline` and `--max-drop`, from the command line to the report."""

import re
import shlex
import shutil
from pathlib import Path

import h5py
import pytest
import torch

import traso
from tests.cli.test_report import Page, figures_in
from tests.conftest import Cli
from tests.pictures import save_digits
from tests.processes import query
from traso.cli.report import page
from traso.store.workspace.catalog import Store

CLEAN = ("--attack", "none")
RELEASED = Path(__file__).parents[1] / "store" / "format1"
MANUAL = Path(__file__).parents[2] / "docs" / "comparing.md"


@pytest.fixture(scope="module")
def releases(tmp_path_factory, digits_model):
    """A model, and a release of it that never answers 3."""
    folder = tmp_path_factory.mktemp("releases")
    weights, cli = dict(digits_model.network.state_dict()), Cli(folder / "store")
    head = list(weights)[-1]
    for name, state in (("old", weights), ("new", weights | {head: weights[head] - 99 * torch.eye(10)[3]})):
        torch.save(state, folder / f"{name}.pt")
        card, given = digits_model.card, ("--weights", folder / f"{name}.pt", "--input-size", "1,8,8")
        pixels = ("--mean", card.mean[0], "--std", card.std[0])
        assert cli("import-model", "small-cnn", *given, *pixels, "--out", folder / f"{name}.h5").status == 0
    return folder


@pytest.fixture
def user(cli, releases):
    for name in ("old.h5", "new.h5"):
        shutil.copy(releases / name, name)
    return cli


def test_a_fall_trips_the_gate_and_is_stored_tracked_and_reported(user, chain, digits_test, monkeypatch):
    user.store.mkdir()
    shutil.copy(chain["cli"].store / "mlflow.db", user.store)
    save_digits(digits_test[:150], Path("photos"), by_class=True)
    command = ("--model", "new.h5", "--baseline", "old.h5", "--data", "photos", "--eps", 0.001, "--max-drop", 0.02)
    result = user("evaluate", *command, track=True)
    metrics, said = result.metrics, "gate not met: the robust accuracy changed by -" in result.stderr
    assert (result.status, said, metrics["max_drop_met"], metrics["classes_fell"]) == (3, True, False, 1)
    change = metrics["robust_accuracy"] - metrics["baseline/robust_accuracy"]
    assert metrics["robust_accuracy_change_low"] < change < metrics["robust_accuracy_change_high"]
    logged = dict(query(user.store, f"select key, value from metrics where run_uuid = '{result.record['run_id']}'"))
    assert logged["robust_accuracy_change"] == pytest.approx(change)
    with h5py.File(result.output) as file:
        names = [name.decode() for name in file["newly_breakable/names"]]
    assert (len(names), {name.partition("/")[0] for name in names}) == (metrics["newly_breakable"], {"3"})
    assert traso.load_evaluation(result.output).metrics() | {"seconds": 0} == metrics | {"seconds": 0}

    sent, html = [], page.html
    monkeypatch.setattr(page, "html", lambda own: sent.append(html(page.for_server(own))) or html(own))
    assert user("report", "--out", "r.html", "--out", "r.csv", after=result).status == 0
    shown = Page("r.html")
    assert all(words in shown.text for words in ("Gate: not met", "Classes that fell", names[0]))
    assert (shown.pictures, names[0] in sent[0], "image/png" in sent[0]) == (8, False, False)
    (row,) = [row for row in figures_in("r.csv") if "Change" in row["table"] and row["figure"] == "Worst case"]
    assert float(row["low"]) == metrics["robust_accuracy_change_low"]
    again = Cli(Path("again").absolute())
    assert [again(*words).status for words in shown.commands] == [0, 0, 0, 3]
    assert Path(result.output).name in {path.name for path in Store(again.store).paths()}


def test_too_few_images_are_bad_input_and_the_result_is_kept(user):
    command = ("evaluate", "--model", "old.h5", "--baseline", "old.h5", "--data", "digits", *CLEAN, "--max-drop", 0.02)
    few, enough = user(*command, "--limit", 30), user(*command, "--limit", 250)
    assert (few.status, few.metrics["max_drop_met"], Path(few.output).exists()) == (2, None, True)
    assert re.search("error: 30 images are too few.*about 250", few.stderr)
    assert (enough.status, enough.metrics["max_drop_met"], "this very model" in enough.stderr) == (0, True, True)


def test_a_stored_evaluation_of_the_baseline_is_reused_only_if_it_fits(user):
    def reuses(*options):
        result = user("evaluate", "--model", "new.h5", "--baseline", "old.h5", "--attack", "fgsm", *options)
        assert result.status == 0
        return Path(earlier.output).stem in result.stderr

    earlier = user("evaluate", "--model", "old.h5", "--data", "digits", "--attack", "fgsm", "--limit", 40)
    options = [("--limit", 40), ("--limit", 20), ("--limit", 41), ("--limit", 40, "--eps", 0.1)]
    assert [reuses(*own) for own in options] == [True, True, False, False]


def test_the_manuals_job_follows_the_baseline_and_keeps_its_summary(user, digits_test):
    save_digits(digits_test[:60], Path("photos"), by_class=True)
    Path("traso.toml").write_text("eps = 0.001")
    Path("new.h5").rename("candidate.h5")
    user("evaluate", "--model", "old.h5", "--data", "photos", "--limit", 40, "--seed", 7, "--out", "release.h5")
    Path("traso.toml").unlink()
    user.store = Path("another store").absolute()
    job = re.search(r"```yaml\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[1]
    gate, report = (user(*shlex.split(line)) for line in re.findall(r"run: traso ([^>&\n]*)", job))
    assert (gate.metrics["n"], gate.metrics["eps"], gate.status, report.status) == (40, 0.001, 2, 0)
    assert "too few images to tell" in Path("summary.md").read_text(encoding="utf-8")


def test_a_guarded_model_is_compared_without_its_detector(user, chain):
    options = ("--baseline", "old.h5", "--attack", "fgsm", "--limit", 30, "--adaptive-limit", 0)
    result = user("evaluate", *options, after=chain["calibrate"])
    assert {"fpr", "robust_accuracy_change"} <= result.metrics.keys()
    assert "only the model met its adversarial sets" in result.stderr


def test_an_evaluation_of_an_earlier_release_serves_with_its_own_data(cli):
    (model,), (earlier,) = (RELEASED.glob(f"{kind}-*.h5") for kind in ("model", "evaluation"))
    result = cli("evaluate", "--model", model, "--baseline", earlier)
    assert (result.metrics["clean_accuracy_change"], result.metrics["eps"]) == (0, 0.05)
    assert ("traso 0.1.0" in result.stderr, "sets are left out" in result.stderr) == (True, True)
    assert cli("evaluate", "--model", model, "--baseline", earlier, "--max-drop", 0.1).refused("weaker attacks")


def test_bad_input_is_named(user):
    data = user("import-data", "digits").output
    for options, words in (
        (("--max-drop", 0.02), "--baseline"),
        (("--baseline", "old.h5", "--max-drop", 2), "fraction"),
        (("--baseline", data), "of kind dataset"),
        (("--baseline", "absent.h5"), "does not exist"),
        (("--baseline", "resnet81"), "resnet18"),
    ):
        assert user("evaluate", "--model", "new.h5", *options).refused(words), options
