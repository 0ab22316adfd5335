"""A user's own model files and folders, through the commands."""

import csv
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

import traso
from tests.pictures import save_digits
from traso.data.sources import read_dataset
from traso.models.pairing import framed_images

LAYERS = "from torch import nn\ndef head():\n    return nn.Sequential(nn.Flatten(), nn.{}(), nn.Linear(64, 10))\n"


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def project(folder, statement, activation):
    (folder / "nets").mkdir(parents=True)
    (folder / "nets" / "layers.py").write_text(LAYERS.format(activation))
    (folder / "nets" / "net.py").write_text(f"{statement}\ndef build():\n    return head()\n")
    return f"{folder}/nets/net.py:build"


@pytest.mark.parametrize("module", ["layers", ".layers", "nets.layers"])
def test_a_model_keeps_the_neighbours_that_it_was_imported_with(cli, tmp_path, module):
    first, second = (
        cli("import-model", project(tmp_path / name, f"from {module} import head", name)).output
        for name in ("ReLU", "Tanh")
    )
    assert [type(traso.load_model(path).network[1]).__name__ for path in (first, second)] == ["ReLU", "Tanh"]
    (tmp_path / "Tanh" / "nets" / "layers.py").write_text(LAYERS.format("Sigmoid"))
    shutil.rmtree(tmp_path / "ReLU")
    assert [type(traso.load_model(path).network[1]).__name__ for path in (first, second)] == ["ReLU", "Tanh"]


def test_a_colleague_s_model_needs_their_files_as_they_were(cli, tmp_path, monkeypatch):
    model = cli("import-model", project(tmp_path / "theirs", "from layers import head  # theirs", "ReLU")).output
    monkeypatch.setattr("traso.store.trust.user_data_path", lambda name: tmp_path / "another home")
    arguments = ("evaluate", "--model", model, "--data", "digits", "--attack", "none")
    assert cli(*arguments).refused("net.py", "--trust")
    for name, activation in (("edited", "Tanh"), ("same", "ReLU")):
        file = project(tmp_path / name, "from layers import head  # theirs", activation).removesuffix(":build")
        result = cli(*arguments, "--trust", file)
        assert result.refused("layers.py") if name == "edited" else result.status == 0


def test_a_script_that_exits_is_named(cli, tmp_path):
    (tmp_path / "script.py").write_text("import argparse\nargparse.ArgumentParser().parse_args(['-x'])")
    assert cli("import-model", "script.py:Net").refused("script.py", "__main__")


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (("--resize", 40, "--crop", 32), [transforms.Resize(40), transforms.CenterCrop(32)]),
        (("--resize", "24,36"), [transforms.Resize((24, 36))]),
        (("--resize", "40x40", "--crop", 32), [transforms.Resize((40, 40)), transforms.CenterCrop(32)]),
        (("--resize", 32, "--interpolation", "bicubic"), [transforms.Resize(32, 3), transforms.CenterCrop(32)]),
    ],
)
def test_the_resize_and_the_crop_are_torchvision_s(cli, tmp_path, options, steps):
    (tmp_path / "photos").mkdir()
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (61, 90, 3), dtype=np.uint8))
    photo.save(tmp_path / "photos" / "a.png")
    card = traso.load_model(cli("import-model", "small-cnn", *options).output).card
    expected = transforms.Compose([*steps, transforms.ToTensor()])(photo)
    assert torch.equal(framed_images(card, read_dataset("photos")).read()[0], expected)
    assert card.reframed([99], []).input_size == card.input_size
    assert cli("import-model", "small-cnn", "--resize", 30, "--crop", 32).refused("--resize")


def test_a_fine_tuned_transformer_of_another_size_goes_through_every_step(cli, tmp_path, digits_test):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=10, img_size=32).eval()
    torch.save({"state_dict": {f"model.{k}": v for k, v in network.state_dict().items()}}, "last.ckpt")
    save_digits(digits_test[:160], tmp_path / "photos", by_class=True)
    step = cli("import-model", "timm:test_vit.r160_in1k", "--weights", "last.ckpt", "--crop", 32)
    images = torch.rand(2, 3, 32, 32)
    assert torch.allclose(traso.load_model(step.output)(images), network((images - 0.5) / 0.5), atol=1e-6)
    step = cli("attack", "--data", "photos", "--method", "fgsm", "--precision", "bfloat16", after=step)
    step = cli("calibrate", "--method", "margin", "--fpr", 0.2, after=step)
    assert cli("evaluate", "--attack", "none", after=step).metrics["n"] == 160
    tuned = cli("train", "--epochs", 3, "--method", "n-fgsm", "--eps", "2/255", "--batch-size", 16, after=step)
    assert tuned.metrics["val/robust_accuracy"] > 0.2


AWKWARD = """
import torch
from traso.models.builtin import small_cnn
class Awkward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = small_cnn(in_chans=1)
    def forward(self, x):
        if x.max() > 1e6:  # stops tracing
            raise ValueError
        logits = self.network(x)
        logits.detach().cpu().numpy()  # NumPy has no bfloat16
        return logits
"""


def test_a_model_that_cannot_be_traced_or_run_in_bfloat16_gives_its_plain_twin_s_figures(cli, digits_model):
    Path("awkward.py").write_text(AWKWARD)
    torch.save(digits_model.state_dict(), "weights.pt")
    given = ("--weights", "weights.pt", "--mean", digits_model.card.mean[0], "--std", digits_model.card.std[0])
    awkward, plain = (
        cli(
            "evaluate",
            "--data",
            "digits",
            "--eps",
            0.1,
            "--limit",
            100,
            *precision,
            after=cli("import-model", spec, *given),
        )
        for spec, precision in (("awkward.py:Awkward", ("--precision", "bfloat16")), ("small-cnn", ()))
    )
    assert "runs in float32" in awkward.stderr
    assert 0 < awkward.metrics["robust_accuracy"] == plain.metrics["robust_accuracy"] < plain.metrics["clean_accuracy"]


def test_a_flat_folder_is_attacked_against_the_model_s_answers_and_calibrates(cli, chain, digits_test, tmp_path):
    save_digits(digits_test[:500], tmp_path / "flat")
    attacked = cli("attack", "--model", chain["train"].output, "--data", "flat", "--eps", 0.3)
    model = traso.load_model(chain["train"].output)
    with h5py.File(attacked.output) as stored:
        answers = model(framed_images(model.card, read_dataset("flat")).read()).argmax(1)
        assert np.array_equal(stored["labels"], answers)
        assert attacked.metrics["success_rate/pgd"] == np.mean(stored["predictions"][:] != stored["labels"][:]) > 0.5
    calibrated = cli("calibrate", "--method", "mahalanobis", after=attacked)
    assert cli("detect", "--data", "flat", after=calibrated).metrics["flagged"] < 50
    for command in ("evaluate", "train", "optimize-strategy"):
        assert cli(command, after=calibrated).refused("label")


@pytest.mark.parametrize("option", ["--images", "--data"])
def test_a_broken_image_gets_an_error_row_and_no_other_verdict_moves(cli, chain, digits_test, tmp_path, option):
    save_digits(digits_test[:20], tmp_path / "uploads")
    arguments = ("detect", "--detector", chain["calibrate"].output, option, "uploads", "--csv", "verdicts.csv")
    cli(*arguments)
    before = {row["file"]: row["verdict"] for row in rows_of("verdicts.csv")}
    (tmp_path / "uploads" / "=1+1\x1b[31m.png").write_bytes(b"")
    refused = cli(*arguments)
    assert refused.refused("=1+1\\x1b[31m.png", "--on-error skip")
    result = cli(*arguments, "--on-error", "skip")
    (broken,) = [row for row in rows_of("verdicts.csv") if row["error"]]
    assert (broken["file"][:2], broken["verdict"], broken["flagged"], broken["prediction"]) == (
        "'=",
        "error",
        "1",
        "-1",
    )
    assert {row["file"]: row["verdict"] for row in rows_of("verdicts.csv") if not row["error"]} == before
    assert (result.metrics["n"], result.metrics["errors"], "\x1b" in result.stderr) == (21, 1, False)
    assert Path(result.output).stat().st_size < 30_000


def test_verdicts_never_replace_a_user_s_table(cli, chain):
    Path("labels.csv").write_text("file,label\n")
    assert cli("detect", "--csv", "labels.csv", after=chain["calibrate"]).refused("left alone")
    assert Path("labels.csv").read_text() == "file,label\n"


@pytest.mark.parametrize("count", [1, 2, 12, 40])
def test_a_small_test_set_gets_a_result_or_the_number_that_it_needs(cli, chain, count):
    inputs = ("--model", chain["train"].output, "--limit", count)
    assert cli("evaluate", *inputs).metrics["n"] == cli("attack", *inputs).metrics["n"] == count
    assert cli("calibrate", *inputs).refused("needs 93 calibration images", "give about 343")
    guarded = cli(
        "evaluate", *inputs, "--detector", chain["calibrate"].output, "--adaptive-limit", 1, "--attack", "fgsm"
    )
    assert guarded.refused("Give about") or guarded.metrics["n_report"] > 0
    assert cli("sweep", *inputs, "--transform", "flip").refused("Give about")
