import csv
import io
import shutil
import sys

import h5py
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from traso.cli.app import run
from traso.cli.output import terminal
from traso.store import trust

NET = """
from torch import nn
print("this must not reach the pipe")
def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
def constant():
    model = build()
    model[1].weight.data.zero_()
    return model
"""


@pytest.fixture
def model(chain):
    return ["--model", chain["train"].output]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["attack", "--eps", "8"], "8/255"),
        (["attack", "--eps", "nan"], "number"),
        (["attack", "--eps", "-1"], "zero or more"),
        (["attack", "--method", "fgsm", "--steps", "3"], "steps"),
        (["attack", "--method", "deepfool", "--target", "3"], "no target"),
        (["attack", "--target", "cat"], "target class"),
        (["attack", "--param", "steps"], "KEY=VALUE"),
        (["attack", "--limit", "0"], "--limit"),
        (["attack", "--device", "cuda:99"], "no device"),
        (["attack", "--quantize", "--eps", "0.1/255"], "not 8-bit"),
        (["attack", "stray"], "Unexpected argument"),
        (["calibrate", "--fpr", "5"], "fraction"),
        (["calibrate", "--fpr", "0.01"], "473"),
        (["calibrate", "--transform", "translat"], "Did you mean 'translate'"),
        (["evaluate", "--min-robust-accuracy", "45"], "fraction"),
        (["evaluate", "--detector", "missing.h5"], "does not exist"),
        (["evaluate", "--data", "missing"], "does not exist"),
        (["evaluate", "--suite", "paper"], "suite"),
        (["train", "--arch", "small-cnn"], "not both"),
        (["train", "--method", "trade"], "training method"),
        (["train", "--max-time", "90"], "unit"),
        (["train", "--max-time", "0s"], "before one epoch"),
        (["train", "--loss", "n-fgsm"], "no strategy"),
        (["optimize-strategy", "--population", "1"], "2 or more"),
        (["detect"], "No detector"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, model, arguments, words):
    assert cli(*arguments, *model).refused(words)
    assert not list(cli.store.rglob("*.part"))


def test_an_artifact_of_the_wrong_kind_or_size_is_refused(cli, chain, model):
    assert cli("evaluate", "--model", chain["attack"].output).refused("kind adversarial")
    np.savez("large.npz", x=np.zeros((4, 12, 12), np.uint8), y=np.arange(4))
    assert cli("evaluate", *model, "--data", "large.npz").refused("(1, 8, 8)", "(1, 12, 12)")


def test_out_replaces_no_file_of_the_users(cli, model, tmp_path):
    (tmp_path / "notes.h5").write_text("mine")
    assert cli("attack", *model, "--out", "notes.h5").refused("left alone")
    assert (tmp_path / "notes.h5").read_text() == "mine"
    shutil.copy(model[1], "model.h5")
    assert cli("attack", *model, "--out", "model.h5").refused("left alone")
    assert cli("train", "--model", "model.h5", "--out", "model.h5").refused("left alone")
    assert cli("train", "--out", "piped.h5", after=cli("import-model", model[1], "--out", "piped.h5")).refused("input")
    assert cli("detect", "--csv", "model.h5").refused("left alone")


def test_lineage_finds_a_model_that_came_from_outside_the_store(cli, model):
    shutil.copy(model[1], "model.h5")
    detector = cli("calibrate", "--model", "model.h5", "--data", "digits", "--transform", "flip").output
    assert cli("detect", "--detector", detector).metrics["n"] == 898


def test_gates(cli, model):
    def status(*gate):
        result = cli("evaluate", *model, "--limit", 100, *gate)
        assert result.metrics["n"] == 100
        return result.status

    assert status("--min-robust-accuracy", 0.3, "--min-clean-accuracy", 0.8) == 0
    assert status("--min-robust-accuracy", 0.99) == 3
    assert status("--min-clean-accuracy", 1, "--attack", "none", "--seed", 3) == 3


def test_a_gate_runs_the_ensemble_beside_a_weaker_attack(cli, model):
    weak = ["evaluate", *model, "--limit", 100, "--eps", 0.15, "--attack", "pgd", "--steps", 1, "--step-size", 0.001]
    alone = cli(*weak).metrics
    gated = cli(*weak, "--min-robust-accuracy", alone["robust_accuracy"] - 0.01)
    assert not alone["reliable"]
    assert (gated.status, gated.metrics["reliable"]) == (3, True)
    assert gated.metrics["robust_accuracy"] == gated.metrics["accuracy/ensemble"] < alone["robust_accuracy"]


def test_a_model_with_one_answer_fails_any_gate(cli, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    result = cli(
        "evaluate", "--model", "net.py:constant", "--data", "digits", "--attack", "pgd", "--min-clean-accuracy", 0
    )
    assert (result.status, result.metrics["reliable"]) == (3, False)


@pytest.mark.parametrize("text", ["[5, 2, 700]", "\ufeff5\r\n2\r\n700\r\n\r\n", "5,2,700"])
def test_indices_score_exactly_those_images(cli, model, tmp_path, text):
    (tmp_path / "rows").write_text(text, encoding="utf-8")
    with h5py.File(cli("evaluate", *model, "--indices", "rows").output, locking=False) as file:
        assert file["source_index"][:].tolist() == [2, 5, 700]
    (tmp_path / "rows").write_text("898")
    assert cli("evaluate", *model, "--indices", "rows").refused("row 898")


@pytest.mark.parametrize(("command", "option"), [("evaluate", "--attack"), ("attack", "--method")])
def test_first_takes_the_first_images(cli, model, command, option):
    with h5py.File(cli(command, *model, option, "fgsm", "--first", 7).output, locking=False) as file:
        assert file["source_index"][:].tolist() == [*range(7)]


def test_each_image_gets_the_target_of_its_row(cli, chain, digits_test, tmp_path):
    # Some targets are classes of which there is no image.
    some = digits_test[digits_test.labels < 5][:12]
    targets, lines = (some.labels + 3).tolist(), ["file,label,target", "gone.png,0,1"]
    for row, (pixels, label) in enumerate(zip(some.read(), some.labels.tolist(), strict=True)):
        Image.fromarray((255 * pixels[0]).byte().numpy()).save(tmp_path / f"{row}.png")
        lines.append(f"{row}.png,{label},{targets[row]}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    data = cli("import-data", "t.csv", "--target-column", "target", "--on-error", "skip")
    attack = ["attack", "--model", chain["train"].output, "--target", "column", "--eps", 1, "--limit", 8]
    with h5py.File(cli(*attack, after=data).output, locking=False) as file:
        assert file["targets"][:].tolist() == [targets[row] for row in file["source_index"]]
        assert (file["predictions"][:] == file["targets"][:]).mean() > 0.7
    assert cli(*attack, "--data", "digits").refused("--target-column")


def test_suites(cli, model):
    metrics = cli("evaluate", *model, "--suite", "paper-detection", "--limit", 20).metrics
    assert {"accuracy/bim/linf-0.2", "accuracy/cw/confidence-1.5", "accuracy/deepfool/linf-0.1"} <= set(metrics)
    assert metrics["eps"] == 0.3
    metrics = cli("evaluate", *model, "--suite", "paper-training", "--limit", 10, "--eps", 0.5).metrics
    assert metrics["accuracy/autoattack"] == metrics["accuracy/pgd-50"] == 0


def test_settings_reach_a_torchattacks_attack(cli, model):
    result = cli("attack", *model, "--method", "torchattacks:BIM", "--param", "steps=2", "--param", "alpha=1/100")
    assert cli("inspect", result.output).record["results"]["median_distance"] == pytest.approx(0.02, abs=1e-6)


def test_a_model_file_runs_only_for_a_user_who_named_it(cli, tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(NET)
    imported = cli("import-model", "net.py:build")
    evaluate = ("evaluate", "--model", imported.output, "--data", "digits", "--attack", "none")
    (tmp_path / "net.py").write_text("raise SystemExit('edited')")
    expected = cli(*evaluate).metrics["clean_accuracy"]
    monkeypatch.setattr(trust, "user_data_path", lambda name: tmp_path / "another user")
    assert cli(*evaluate).refused("net.py", "--trust")
    assert cli(*evaluate, "--trust", "net.py").refused("net.py", "--trust")
    (tmp_path / "net.py").write_text(NET)
    assert cli(*evaluate, "--trust", "net.py").metrics["clean_accuracy"] == expected


def test_imported_weights_and_preprocessing_give_the_models_own_accuracy(cli, digits_model, digits_test):
    torch.save(digits_model.network.state_dict(), "weights.pt")
    card = digits_model.card
    imported = cli("import-model", "small-cnn", "--weights", "weights.pt", "--mean", card.mean[0], "--std", card.std[0])
    expected = (digits_model(digits_test.read()).argmax(1) == digits_test.labels).double().mean()
    assert cli("evaluate", "--data", "digits", "--attack", "none", after=imported).metrics["clean_accuracy"] == expected


def test_every_checkpoint_can_be_had_later(cli):
    train = ("train", "--data", "digits", "--method", "standard", "--epochs", 6, "--eps", 0.6, "--no-augment")
    final, other = cli(*train, "--checkpoint", "final"), cli(*train, "--checkpoint", "adv")
    picked = cli("import-model", "--checkpoint", "final", after=other)
    with h5py.File(final.output, locking=False) as expected, h5py.File(picked.output, locking=False) as found:
        assert np.array_equal(found["weights/0.weight"], expected["weights/0.weight"])
    assert cli("evaluate", "--attack", "none", "--model", picked.output).metrics["n"] == 898


def test_a_model_trained_on_unsplit_data_is_tested_on_the_rest(cli, digits_test):
    np.savez("all.npz", x=digits_test.read(), y=digits_test.labels)
    trained = cli("train", "--data", "all.npz", "--method", "standard", "--epochs", 1)
    tested = cli("evaluate", "--model", trained.output, "--data", "all.npz", "--attack", "none")
    with h5py.File(trained.output, locking=False) as model, h5py.File(tested.output, locking=False) as result:
        assert len(model["seen_keys"]) + tested.metrics["n"] == 898
        assert not np.isin(result["source_key"], model["seen_keys"]).any()
    assert tested.metrics["n"] == pytest.approx(180, abs=5)


def test_detect_writes_a_row_for_each_file(cli, chain, digits_test, tmp_path):
    (tmp_path / "in").mkdir()
    names = ["=1+1.png", "[red]é.png", "large.png"]
    for name, image, side in zip(names, digits_test[:3].read(), (8, 8, 64), strict=True):
        Image.fromarray((image[0] * 255).round().byte().numpy()).resize((side, side)).save(tmp_path / "in" / name)
    result = cli("detect", "--detector", chain["calibrate"].output, "--images", "in", "--csv", "out.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text(encoding="utf-8"))))
    assert [row["file"] for row in rows] == ["'=1+1.png", "[red]é.png", "large.png"]
    assert [int(row["prediction"]) for row in rows[:2]] == digits_test.labels[:2].tolist()
    assert (result.metrics["n"], result.metrics["flagged"]) == (3, sum(int(row["flagged"]) for row in rows))


def test_a_terminal_gets_tables(chain, cli, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "200")
    assert run(["evaluate", "--detector", chain["calibrate"].output, "--attack", "fgsm", "--no-track"]) == 0
    printed = capsys.readouterr().out
    assert f"{chain['evaluate'].metrics['clean_accuracy']:.2%}" in printed
    assert "report images" in printed
    assert "{" not in printed


def test_users_text_stays_text_on_a_terminal():
    assert terminal.plain("[red]\x1b[2J").plain == "[red]\\x1b[2J"


def test_training_images_are_not_scored_under_another_name(cli, model, digits):
    train = digits.splits["train"]
    np.savez("again.npz", x=train.images, y=train.labels)
    assert cli("evaluate", *model, "--data", "again.npz").refused("trained on all")


def test_a_transfer_needs_the_same_crop(cli, tmp_path):
    (tmp_path / "data" / "0").mkdir(parents=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 60, 3), np.uint8)).save("data/0/a.png")
    torch.save(torchvision.models.squeezenet1_1(num_classes=2).state_dict(), "w.pt")
    cropping = cli("import-model", "torchvision:squeezenet1_1", "--weights", "w.pt", "--input-size", "3,32,32")
    examples = cli("attack", "--data", "data", "--method", "fgsm", after=cropping)
    whole = cli("import-model", "small-cnn", "--input-size", "3,32,32")
    assert cli("evaluate", "--model", whole.output, after=examples).refused("crops")
