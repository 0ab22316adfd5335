import base64
import csv
import json
import shutil
import sys
import urllib.request
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import traso
from tests.pictures import save_digits
from tests.processes import free_port, serving
from traso.models.builtin import small_cnn


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("name", "load"), [("w.safetensors", load_file), ("w.pt", torch.load)])
def test_the_original_class_loads_the_weights_strictly(cli, chain, digits_test, name, load):
    assert cli("export", chain["train"].output, "--out", name).record["outputs"] == [str(Path(name).absolute())]
    network, model, images = small_cnn(in_chans=1).eval(), traso.load_model(chain["train"].output), digits_test.read()
    network.load_state_dict(load(name), strict=True)
    assert torch.equal(network((images - model.card.mean[0]) / model.card.std[0]), model(images))
    assert cli("export", "--out", name, after=chain["evaluate"]).refused("left alone", "--overwrite")
    assert cli("export", "--out", name, "--overwrite", after=chain["evaluate"]).status == 0


@pytest.mark.parametrize(("options", "order", "eps"), [(("--eps", 0.1), np.inf, 0.1), (("--norm", "l2"), 2, 0.5)])
def test_png_files_stay_in_the_budget_and_fool_as_often_as_the_export_says(
    cli, chain, digits_test, options, order, eps
):
    attacked = cli("attack", *options, "--limit", 200, after=chain["train"])
    exported, rows = cli("export", "--out", "set", after=attacked), rows_of("set/labels.csv")
    images = np.stack([np.asarray(Image.open(Path("set", row["file"]))) for row in rows])[:, None] / np.float32(255)
    clean = digits_test[torch.tensor([int(Path(row["file"]).stem) for row in rows])]
    assert np.linalg.norm((images - clean.read().numpy()).reshape(200, -1), order, 1).max() <= eps + 1e-6
    model = traso.load_model(chain["train"].output)
    right, wrong = model(clean.read()).argmax(1) == clean.labels, model(torch.tensor(images)).argmax(1) != clean.labels
    assert exported.metrics["successes"] == (right & wrong).sum() == sum(int(row["success"]) for row in rows) > 0
    again = cli("evaluate", "--data", "set/labels.csv", "--model", chain["train"].output, "--attack", "none")
    assert again.metrics["clean_accuracy"] == pytest.approx(1 - wrong.double().mean())


def test_rounding_undoes_deepfool_and_the_export_says_so(cli, chain):
    attacked = cli("attack", "--method", "deepfool", "--param", "overshoot=0", "--limit", 100, after=chain["train"])
    assert (
        cli("export", "--out", "set", after=attacked).metrics["success_rate"]
        < attacked.metrics["success_rate/deepfool"]
    )


def test_a_npz_file_holds_the_set_exactly(cli, chain):
    assert cli("export", "--out", "set.npz", after=chain["attack"]).refused("2 adversarial sets")
    cli("export", chain["attack"].output, "--out", "set.npz")
    with np.load("set.npz") as exported, h5py.File(chain["attack"].output, locking=False) as stored:
        assert all(np.array_equal(exported[key], stored[key]) for key in ("images", "labels", "success"))
    assert cli("import-data", "set.npz").metrics["n"] == 898


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("--out", "a.jpg"), "JPEG"), (("--out", "a", "--format", "jpeg"), "JPEG"), (("--out", "a"), "--format")],
)
def test_what_cannot_be_exported(cli, chain, arguments, words):
    assert cli("export", *arguments, after=chain["evaluate"]).refused(words)


@pytest.mark.slow
def test_mlflow_serves_the_verdicts_of_detect_without_the_user_s_files(cli, chain, digits_test, tmp_path, monkeypatch):
    Path("mine").mkdir()
    Path("mine/parts.py").write_text("from traso.models.builtin import small_cnn")
    Path("mine/net.py").write_text("from parts import small_cnn\ndef build():\n    return small_cnn(in_chans=1)")
    cli("export", chain["train"].output, "--out", "w.pt")
    card, paths = traso.load_model(chain["train"].output).card, save_digits(digits_test[:400], tmp_path / "a", side=20)
    given = ("--weights", "w.pt", "--mean", card.mean[0], "--std", card.std[0], "--input-size", "1,8,8", "--resize", 9)
    step = cli("import-model", "mine/net.py:build", *given)
    step = cli("calibrate", "--calibration-images", "a", "--transform", "bit-depth:3", "--fpr", 0.3, after=step)
    cli("detect", "--images", "a", "--csv", "verdicts.csv", after=step)
    assert cli("export", "--out", "served", after=step).status == 0
    assert "traso" not in Path("served/requirements.txt").read_text()
    shutil.rmtree("mine")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another home"))
    files = [path.read_bytes() for path in paths] + [str(paths[0]).encode()]
    body = json.dumps({"dataframe_records": [{"image": base64.b64encode(file).decode()} for file in files]}).encode()
    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
    command = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager", "local", "-m", "served", "-p", port]
    with serving(command, port), opener.open(request) as answer:
        *served, broken = json.load(answer, parse_constant=pytest.fail)["predictions"]
    expected = rows_of("verdicts.csv")
    assert [(a["prediction"], a["flagged"], a["verdict"]) for a in served] == [
        (int(row["prediction"]), row["flagged"] == "1", row["verdict"]) for row in expected
    ]
    assert [a["p_value"] for a in served] == pytest.approx([float(row["p_value"]) for row in expected], abs=0.02)
    assert 0 < sum(a["flagged"] for a in served) < 400
    assert (broken["flagged"], broken["verdict"], broken["distance"]) == (True, "error", None)
