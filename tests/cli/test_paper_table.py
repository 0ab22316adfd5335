"""Seeds in MLflow and in the report, and the LaTeX of a table."""

import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.conftest import Cli
from tests.processes import free_port, query
from traso.cli.report import tables
from traso.cli.report.latex import latex
from traso.cli.report.measurements import Scope
from traso.cli.report.tables import Cell, Comparison, Row
from traso.store.tracking import mlflow_link
from traso.threats import Linf

NAME = r"[my_net] 100% & #1 {a}\b ~^ $x$ <|> --c *"


def table(kind, columns, *rows, images="abcdef"):
    made = [
        Row(name, "dual", frozenset([name]), {key: Cell([own]) for key, own in zip(columns, shares, strict=True)}, mark)
        for name, mark, *shares in rows
    ]
    return Comparison(
        kind, Scope(images, 100, Linf(3 / 255)), "100 images", list(columns), made, ["A hint\nin two lines."]
    )


TABLES = [
    table(
        tables.ACCURACY,
        [tables.CLEAN, "pgd", tables.WORST],
        (NAME, "", 0.8, 0.41, 0.40),
        ("tied", "", 0.7, 0.42, 0.4001),
        ("weak", tables.WEAK, 0.6, 0.51, 0.50),
        ("masked", tables.UNRELIABLE, 0.9, 0.88, 0.87),
    ),
    table(tables.DETECTION, [tables.FALSE_ALARMS, "pgd caught"], ("a", "", 0.02, 0.6), ("b", "", 0.05, 0.95)),
    table(tables.DETECTION, [tables.FALSE_ALARMS], ("alone", "", 0.03), images="123456"),
]


def test_the_best_believable_figure_is_bold_and_each_table_has_its_own_label():
    text = latex(TABLES, [])
    assert re.findall(r"\\textbf\{(.*?)\}", text) == ["40.0", "40.0", "51.0", "90.0", "2.0", "95.0"]
    labels = ["tab:accuracy-linf-3-255", "tab:detection-linf-3-255-abcdef", "tab:detection-linf-3-255-123456"]
    assert re.findall(r"\\label\{(.*?)\}", text) == labels


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """Two seeds of a recipe, each evaluated on its own sample; the second against the first."""
    cli = Cli(tmp_path_factory.mktemp("seeds") / "store")
    recipe = ("--data", "digits", "--method", "standard", "--epochs", 1, "--limit", 200)
    first, second = (cli("train", *recipe, "--seed", seed) for seed in (3, 4))
    cli("evaluate", "--attack", "none", "--limit", 30, "--seed", 3, after=first)
    cli("evaluate", "--attack", "none", "--limit", 30, "--seed", 4, after=second)
    return cli, first, second


def test_seeds_on_different_samples_get_a_hint_until_they_share_one(seeds, cli):
    shutil.copytree(seeds[0].store, cli.store)
    hint = "The 2 seeds of small-cnn, standard were evaluated on different images"
    result = cli("report", "--out", "r.md", "--out", "r.tex")
    assert (result.stderr.count(hint), Path("r.md").read_text().count(hint)) == (1, 2)
    assert f"\n% {hint}" in Path("r.tex").read_text()
    cli("evaluate", "--attack", "none", "--limit", 30, "--seed", 3, after=seeds[2])
    assert hint not in cli("report", "--out", "r.md").stderr


def test_every_run_has_its_models_method_architecture_and_seed(seeds, chain, cli, monkeypatch):
    def runs(store):
        keys = "('training_method', 'architecture', 'training_seed')"
        found = query(store, f"select name, key, value from runs join params using (run_uuid) where key in {keys}")
        return {name: {key: value for own, key, value in found if own == name} for name, _, _ in found}

    facts = {"training_method": "traso", "architecture": "small-cnn", "training_seed": "0"}
    assert list(runs(chain["cli"].store).values()) == [facts] * 6
    shutil.copytree(seeds[0].store, cli.store)
    monkeypatch.setattr("traso.cli.framework.syncing._figures", lambda *_: ())
    assert cli("sync").metrics == {"runs": 4, "failed": 0}
    synced = runs(cli.store)
    facts["training_method"] = "standard"
    for seed in "34":
        own = facts | {"training_seed": seed}
        assert [found for name, found in synced.items() if f"seed {seed}" in name] == [own] * 2
    assert cli("import-model", seeds[1].output, "--checkpoint", "final", track=True).status == 0
    assert [found for name, found in runs(cli.store).items() if name not in synced] == [facts | {"training_seed": "3"}]
    synced = runs(cli.store)
    # Fine-tuning has two models, and its run is of the one that it makes.
    tuned = cli("train", "--method", "standard", "--epochs", 1, "--limit", 32, "--seed", 9, after=seeds[1], track=True)
    assert "Tracking failed" not in tuned.stderr
    assert [found["training_seed"] for name, found in runs(cli.store).items() if name not in synced] == ["9"]


def test_ui_links_to_a_saved_view_of_figures_that_the_runs_have(chain, cli, monkeypatch):
    cli.store.mkdir()
    shutil.copy(chain["cli"].store / "mlflow.db", cli.store)
    # As an earlier release left it.
    with closing(sqlite3.connect(cli.store / "mlflow.db")) as connection, connection:
        connection.execute("delete from experiment_tags")
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: nullcontext(SimpleNamespace(wait=lambda: 0)))
    link = re.search(
        r"Accuracies in traso: \S+workflowType=machine_learning&viewStateShareKey=(\S+)",
        cli("ui", "--port", free_port()).stderr,
    )
    view = dict(query(cli.store, "select key, value from experiment_tags"))[f"mlflow.sharedViewState.{link[1]}"]
    state = json.loads(json.loads(view)["state"])
    (run,) = mlflow_link.open_client(cli.store, None).search_runs(["1"], state["searchFilter"])
    logged = {f"{kind}.`{key}`" for kind in ("metrics", "params") for key in getattr(run.data, kind)}
    assert {"metrics.`robust_accuracy`"} <= set(state["selectedColumns"]) <= logged | {"metrics.`query_limit`"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_the_latex_compiles_fits_the_page_and_keeps_names_as_text(seeds, chain, cli):
    compared = cli("evaluate", "--attack", "fgsm", "--limit", 20, "--baseline", seeds[1].output, after=seeds[2])
    assert cli("report", compared.output, chain["evaluate"].output, "--out", "real.tex").status == 0
    Path("made.tex").write_text(latex(TABLES, []), encoding="utf-8")
    body = r"\begin{document}\input{real}\input{made}Table \ref{tab:accuracy-linf-3-255}\end{document}"
    for packages in ("booktabs", "booktabs,graphicx"):
        Path("paper.tex").write_text(rf"\documentclass{{article}}\usepackage{{{packages}}}{body}")
        done = subprocess.run(
            ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], capture_output=True, input=b""
        )
        assert done.returncode == 0, done.stdout[-2000:]
    assert not re.search(rb"undefined|multiply|Missing character|Overfull", Path("paper.log").read_bytes())
    assert r"{[}my\_net{]} 100\% \& \#1" in Path("made.tex").read_text()
