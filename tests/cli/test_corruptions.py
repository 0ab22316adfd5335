"""`evaluate --corruptions`, from the command line to the report."""

import shutil

import h5py
import pytest

import traso
from tests.cli.test_report import Page, figures_in
from tests.processes import query
from traso.cli.report import page
from traso.corruptions.table import CORRUPTIONS
from traso.store.kinds.corruptions import corruptions_layout


def test_the_figures_are_gated_stored_tracked_and_reported(cli, chain, monkeypatch):
    cli.store.mkdir()
    shutil.copy(chain["cli"].store / "mlflow.db", cli.store)
    result = cli("evaluate", "--min-corruption-accuracy", 0.99, "--limit", 30, after=chain["train"], track=True)
    metrics, stored = result.metrics, traso.load_evaluation(result.output)
    assert (result.status, "the corruption accuracy is" in result.stderr, stored.columns) == (3, True, {})
    by_kind = [metrics[f"corruption_accuracy/{kind}"] for kind in CORRUPTIONS]
    assert metrics["corruption_accuracy"] == pytest.approx(sum(by_kind) / 15)
    assert stored.metrics() | {"seconds": 0} == metrics | {"seconds": 0}
    logged = dict(query(cli.store, f"select key, value from metrics where run_uuid = '{result.record['run_id']}'"))
    assert logged["corruption_accuracy/fog"] == metrics["corruption_accuracy/fog"]

    sent, html, draw = [], page.html, page._figure_jobs
    monkeypatch.setattr(page, "html", lambda own: sent.append(html(page.for_server(own))) or html(own))
    monkeypatch.setattr(page, "_figure_jobs", lambda *own: (job for job in draw(*own) if job[0] == "corruptions"))
    assert cli("report", "--out", "r.html", "--out", "r.csv", after=result).status == 0
    shown, rows = Page("r.html"), {row["figure"]: row for row in figures_in("r.csv")}
    assert (shown.pictures, "image/png" in sent[0], "Pixelate" in shown.figures[0]) == (16, False, True)
    assert float(rows["Mean"]["low"]) == metrics["corruption_accuracy_low"]
    assert "Worst case" not in rows

    with h5py.File(result.output) as file:
        arrays = {"corruptions/severities": file["corruptions/severities"][()] // 2}
    with pytest.raises(ValueError, match="severities"):
        list(corruptions_layout({"corruptions": {"kinds": list(CORRUPTIONS)}}, arrays))


def test_they_run_beside_an_attack_and_a_detector(cli, chain):
    options = ("--attack", "fgsm", "--limit", 6, "--adaptive-limit", 0, "--min-corruption-accuracy", 0.1)
    result = cli("evaluate", "--all-severities", *options, after=chain["calibrate"])
    assert (result.status, {"fpr", "accuracy/fgsm"} <= result.metrics.keys()) == (0, True)
    assert traso.load_evaluation(result.output).corruptions.accuracy.total == 6 * 75
    assert cli("evaluate", "--min-corruption-accuracy", 70, after=chain["train"]).refused("fraction")
