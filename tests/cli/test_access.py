"""`--access` and `--queries`, from the command line to the report."""

from pathlib import Path

import h5py
import torch

import traso
from traso.store.hdf5 import Artifact


def test_an_attacker_who_only_asks_is_named_everywhere_and_gated_only_on_purpose(cli, digits_model):
    torch.save(digits_model.network.state_dict(), "net.pt")
    card = digits_model.card
    model = cli("import-model", "small-cnn", "--weights", "net.pt", "--mean", *card.mean, "--std", *card.std)
    how = ("--data", "digits", "--limit", 12, "--eps", 0.3)
    attacked = cli("attack", *how, "--access", "labels", "--queries", 30, after=model)
    with h5py.File(attacked.output, locking=False) as file:
        queries = file["queries"][()]
    assert attacked.metrics["median_queries"] == attacked.metrics["median_queries/rays"] <= queries.max() == 30

    gate = ("--min-robust-accuracy", 0.01)
    assert cli("evaluate", *gate, after=attacked).refused("no bound", "--access labels")
    assert cli("evaluate", "--access", "gradients", after=attacked).refused("never mixed")
    asked = cli("evaluate", *gate, "--access", "labels", after=attacked)
    assert (asked.status, asked.metrics["reliable"], asked.metrics["query_limit"]) == (0, False, 30)
    assert "no bound on an attacker with gradients" in asked.stderr
    assert [own.queries.tolist() for own in traso.load_evaluation(asked.output).columns.values()] == [list(queries)] * 2
    assert "labels only, 30 queries" in Artifact.open(Path(asked.output)).provenance["title"]

    against = ("--baseline", asked.output, "--max-drop", 1)
    assert cli("evaluate", *against, after=model).refused("no bound")
    assert cli("evaluate", *against, "--access", "labels", after=model).metrics["max_drop_met"]

    weak = cli("evaluate", *how, "--attack", "bim-1", "--step-size", 0.001, after=model)
    assert weak.metrics["robust_accuracy"] > asked.metrics["robust_accuracy"]
    cli("report", weak.output, asked.output, "--out", "tables.md")
    tables = [own for own in Path("tables.md").read_text(encoding="utf-8").split("###") if "Accuracy at" in own]
    for table, result in zip(sorted(tables, key=lambda own: "labels only" in own), (weak, asked), strict=True):
        header, _, row = (line.split(" | ") for line in table.splitlines() if line.startswith("|"))
        assert row[header.index("Worst case")] == f"{100 * result.metrics['robust_accuracy']:.1f}"
        assert ("no bound" in table) == (result is asked)
