"""Published figures on real data. These run where TRASO_REAL_DATA names a folder (docs/architecture.md)."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("TRASO_REAL_DATA", "")).absolute()
pytestmark = pytest.mark.skipif("TRASO_REAL_DATA" not in os.environ, reason="needs TRASO_REAL_DATA")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, FOLDER / "unpack_data.py", folder], check=True)
    return ["--data", folder / "cifar10.npz"]


def imported(cli, factory, weights):
    normalisation = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")
    spec = f"{FOLDER}/models/cifar_resnet.py:{factory}"
    return cli("import-model", spec, "--weights", FOLDER / "models" / weights, *normalisation)


@pytest.mark.parametrize(
    ("name", "published"), [("resnet20", 0.9173), pytest.param("resnet32", 0.9263, marks=pytest.mark.slow)]
)
def test_published_accuracy(cli, data, name, published):
    result = cli("evaluate", *data, "--attack", "none", after=imported(cli, name, f"{name}.th"))
    assert result.metrics["clean_accuracy"] == published


@pytest.mark.parametrize("count", [120, pytest.param(500, marks=pytest.mark.slow)])
def test_the_ensemble_leaves_no_more_than_autoattack(cli, data, count):
    survivors = json.loads((FOLDER / "models" / "resnet20-robust-survivors.json").read_text())
    expected = sum(row < count for row in survivors)
    result = cli("evaluate", *data, "--first", count, after=imported(cli, "resnet20", "resnet20-robust.safetensors"))
    assert result.metrics["reliable"]
    assert expected - 4 <= round(result.metrics["robust_accuracy"] * count) <= expected + 1


def from_the_zoo(cli, name, builder):
    return cli("import-model", f"{FOLDER}/zoo/nets.py:{builder}", "--weights", FOLDER / "zoo" / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("name", "images", "count", "budget", "floor", "autoattack"),
    [
        ("mnist_fast_fgsm", "mnist_test", 500, ("--eps", 0.3), 380, 400),
        ("mnist_fast_fgsm", "mnist_test", 200, ("--eps", 2, "--norm", "l2"), 0, 12),
        ("mnist_cnn_a_adv", "sdp200_mnist", 200, ("--eps", 0.3), 152, 153),
    ],
)
def test_other_authors_checkpoints(cli, tmp_path, name, images, count, budget, floor, autoattack):
    (tmp_path / "first.json").write_text(json.dumps(list(range(count))))
    data = ("--data", FOLDER / "zoo" / f"{images}.npz", "--indices", "first.json")
    metrics = cli("evaluate", *data, *budget, after=from_the_zoo(cli, name, "small28")).metrics
    assert floor <= round(count * metrics["robust_accuracy"]) <= autoattack
    assert metrics["reliable"]


@pytest.mark.slow
def test_the_lower_threshold_catches_strong_attacks(cli, data):
    attack = ("--eps", 0.1, "--steps", 40, "--step-size", "0.1/30", "--limit", 120)
    examples = cli("attack", *data, *attack, after=imported(cli, "resnet32", "resnet32.th"))
    dual, single = (
        cli(
            "evaluate",
            "--attack",
            "none",
            after=cli("calibrate", "--transform", "translate:4", "--method", method, "--limit", 2000, after=examples),
        )
        for method in ("dual", "single")
    )
    assert dual.metrics["tpr/pgd"] >= 0.9
    assert single.metrics["tpr/pgd"] <= 0.05
