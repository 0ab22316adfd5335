"""The other threats, through the commands, the store and the report."""

from pathlib import Path


def test_sets_of_several_threats_are_judged_as_a_union_and_reported(cli, chain):
    Path("traso.toml").write_text('eps = "0.3"')
    threats = ("--threat", "patch:1", "--threat", "spatial:4,0.2", "--threat", "l1:0.5")
    attacked = cli("attack", "--model", chain["train"].output, *threats, "--limit", 12)
    found = (evaluated := cli("evaluate", *threats, "--attack", "none", after=attacked)).metrics
    each = [found[f"robust_accuracy/{key}"] for key in ("patch-1", "spatial-4-0.2", "l1-0.5")]
    for key, robust in zip(("patch-1", "spatial-4-0.2", "l1-0.5"), each, strict=True):
        assert robust <= found["clean_accuracy"] * (1 - attacked.metrics[f"success_rate/ensemble/{key}"]) + 1e-9
    assert 0 < found["robust_accuracy"] <= min(each)
    curved = cli("evaluate", "--model", chain["train"].output, "--curve", "--attack", "none", "--limit", 12)
    assert 0.1 < curved.metrics["median_distance"] < 0.3
    assert cli("report", evaluated.output, curved.output, "--out", "report.html").status == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("the union of L1 0.5, patch 1", "At every ε", "spatial 4° and 0.2 px"))


def test_a_model_that_is_trained_for_a_union_is_evaluated_under_it(cli, chain):
    threats = ("--threat", "linf:0.1", "--threat", "l2:0.3", "--threat", "l1:2")
    how = ("--data", "digits", "--limit", 300)
    trained = cli("train", "--model", chain["train"].output, *how, *threats, "--epochs", 2, "--steps", 2)
    found = cli("evaluate", "--attack", "pgd", "--limit", 50, after=trained).metrics
    assert found["robust_accuracy"] <= found["robust_accuracy/l1-2"] <= found["robust_accuracy/l2-0.3"]
    assert cli("calibrate", "--transform", "flip", after=trained).status == 0
