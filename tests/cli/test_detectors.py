"""Detectors from the command line."""

import csv
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from traso.data.splits import in_part
from traso.detect.detectors.methods import METHODS
from traso.detect.transforms.variations import VARIATIONS
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.detector import read_thresholds

BRIGHTNESS = """
import torch

class Brightness:
    two_sided = True

    def fit(self, fitting):
        self.usual = {"mean": fitting.images.mean().cpu(), "note": "=1+1"}

    def score(self, view):
        return torch.from_numpy(view.images.cpu().numpy().mean((1, 2, 3))) - self.usual["mean"]

class Forgetful(Brightness):
    def fit(self, fitting):
        self.model = fitting

class Relative(Brightness):
    def score(self, view):
        return (view.logits - view.logits.mean(0)).norm(dim=1)

class Shapeless(Brightness):
    def score(self, view):
        return view.logits
"""


@pytest.fixture
def model(chain):
    return ["--model", chain["train"].output]


@pytest.fixture
def no_model_runs(monkeypatch):
    return lambda: monkeypatch.setattr("traso.runtime.Runtime.__init__", pytest.fail)


def folder_of(pixels, name):
    Path(name).mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(np.rint(image[0] * (1 if image.dtype == np.uint8 else 255)).astype(np.uint8)).save(
            f"{name}/{number}.png"
        )
    return name


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("dual", "single")])
def test_a_stored_detector_gives_the_scores_that_it_was_calibrated_on(cli, model, method):
    calibrated = cli("calibrate", *model, "--method", method)
    detected = cli("detect", after=calibrated)
    with h5py.File(calibrated.output, locking=False) as detector, h5py.File(detected.output, locking=False) as verdicts:
        again = verdicts["distance"][()][detector["calibration/source_index"][()]]
        assert np.allclose(again, detector["calibration/distance"][()], rtol=1e-2, atol=1e-3)
    assert calibrated.metrics["fpr_bound"] <= 0.05
    stored = read_thresholds(Artifact.open(Path(calibrated.output))) if method == "fused" else None
    assert not stored or (set(stored.varied), stored.fpr_bound) == (set(VARIATIONS), calibrated.metrics["fpr_bound"])


def test_thresholds_come_from_the_calibration_part_and_fitting_from_the_fit_part(cli, model, digits):
    keys = torch.from_numpy(digits.splits["test"].keys)
    detector = Artifact.open(Path(cli("calibrate", *model, "--method", "mahalanobis").output))
    held = keys[detector.tensor("calibration/source_index")]
    assert set(held.tolist()) == set(keys[in_part(keys, "calibration")].tolist())
    assert set(detector.keys("fit/keys").tolist()) == set(keys[in_part(keys, "fit")].tolist())


def test_a_new_rate_runs_no_model_and_gives_what_a_fresh_run_would(cli, model, tmp_path, no_model_runs):
    fresh = cli("calibrate", *model, "--fpr", 0.1)
    cli.store = tmp_path / "other"
    first = cli("calibrate", *model)
    no_model_runs()
    assert Path(cli("calibrate", *model, "--fpr", 0.1).output).name == Path(fresh.output).name
    for again in (
        cli("calibrate", "--fpr", 0.1, after=first),
        cli("calibrate", "--detector", first.output, "--fpr", 0.1),
    ):
        assert again.metrics | {"seconds": 0} == fresh.metrics | {"seconds": 0}


def test_the_papers_rule_reports_the_rate_that_results(cli, chain):
    result = cli("calibrate", "--criterion", "score", "--transform", "translate:1", after=chain["attack"])
    measured = cli("evaluate", "--attack", "none", after=result).metrics["fpr"]
    assert result.metrics["calibration_fpr"] < result.metrics["fpr_bound"]
    assert measured == pytest.approx(result.metrics["calibration_fpr"], abs=0.1)


def test_a_users_detector_follows_the_same_protocol(cli, model, tmp_path):
    (tmp_path / "mine.py").write_text(BRIGHTNESS)
    calibrated = cli("calibrate", *model, "--method", "mine.py:Brightness")
    metrics = cli("evaluate", "--eps", 0.2, "--attack", "pgd", "--adaptive-limit", 20, after=calibrated).metrics
    assert metrics["fpr"] < 0.07
    assert metrics["undetected_rate/adaptive"] > 0.5
    assert cli("calibrate", *model, "--method", "mine.py:Forgetful").refused("cannot be stored")
    assert cli("calibrate", *model, "--method", "mine.py:Shapeless").refused("one value for each")
    assert cli("calibrate", *model, "--method", "mine.py:Relative").refused("alone than in a batch")


def test_a_detectors_file_runs_only_for_a_user_who_named_it(cli, model, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(BRIGHTNESS)
    calibrated = cli("calibrate", *model, "--method", "mine.py:Brightness")
    monkeypatch.setattr("traso.store.trust.user_data_path", lambda name: tmp_path / "someone else")
    assert cli("detect", after=calibrated).refused("mine.py", "--trust")
    assert cli("detect", "--trust", "mine.py", after=calibrated).status == 0


def test_verdicts_have_p_values_and_a_gate(cli, chain, digits):
    folder = folder_of([*digits.splits["test"].images[:9], np.ones((1, 8, 8))], "uploads")
    detect = ["detect", "--detector", chain["calibrate"].output, "--images", folder, "--csv", "out.csv"]
    result = cli(*detect, "--max-flagged-rate", 1)
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert (result.status, [row["file"] for row in rows]) == (0, [f"{number}.png" for number in range(10)])
    assert all((float(row["p_value"]) < 0.035) == (row["verdict"] != "benign") for row in rows)
    gated = cli("detect", "--max-flagged-rate", 0, after=chain["calibrate"])
    assert (gated.status, "gate not met" in gated.stderr) == (3, True)


def test_detect_says_how_images_have_drifted(cli, chain, digits):
    detector = ["detect", "--detector", chain["calibrate"].output]
    usual = cli(*detector)
    assert (usual.metrics["drift"], "Drift" in usual.stderr) == (False, False)
    blank = cli(*detector, "--images", folder_of(digits.splits["test"].images[:60] // 8, "dark"))
    assert (blank.status, blank.metrics["drift_bulk"], "The bulk has moved" in blank.stderr) == (0, True, True)


def test_production_images_are_all_used_and_never_reported_on(cli, model, digits):
    test = digits.splits["test"]
    folder = folder_of([*test.images[:200], *digits.splits["train"].images[:50]], "production")
    calibrated = cli("calibrate", *model, "--calibration-images", folder, "--transform", "translate:1")
    assert (calibrated.metrics["n_calibration"], "not trained on" in calibrated.stderr) == (200, True)
    assert cli("evaluate", "--attack", "none", after=calibrated).metrics["n_report"] == (test.keys[200:] < 0).sum()
    assert cli("calibrate", *model, "--calibration-images", folder, "--fpr", 0.01).refused("473", "Give more")


def test_production_images_need_no_labelled_data(cli, digits):
    folder = folder_of(digits.splits["test"].images[:150], "production")
    imported = cli("import-model", "small-cnn", "--input-size", "1,8,8")
    assert cli("calibrate", "--calibration-images", folder, after=imported).metrics["n_calibration"] == 150
    assert cli("calibrate", "--calibration-images", folder, "--method", "fused", after=imported).refused("--data")


def test_evaluate_runs_the_adaptive_attack_and_gates_on_it(cli, chain):
    metrics = chain["evaluate"].metrics
    assert metrics["n_adaptive"] == 100
    assert max(metrics[f"fpr/class-{label}"] for label in range(10)) == metrics["worst_class_fpr"]
    evaluate = ["evaluate", "--detector", chain["calibrate"].output, "--attack", "none", "--eps", 0.3]
    result = cli(*evaluate, "--max-undetected-rate", 0.5, "--adaptive-limit", 20)
    assert (result.status, result.metrics["undetected_rate/adaptive"] > 0.9) == (3, True)
    assert cli(*evaluate, "--max-undetected-rate", 1, "--adaptive-limit", 5).status == 0


def test_the_adaptive_attack_makes_a_set_that_the_detector_passes(cli, chain):
    attack = ["attack", "--detector", chain["calibrate"].output, "--eps", 0.3, "--limit", 30]
    made = cli(*attack, "--method", "adaptive")
    assert made.metrics["undetected_rate/adaptive"] > 0.9
    assert cli("detect", after=made).metrics["flagged"] <= 3


def test_a_sweep_gives_curves_whose_areas_are_its_figures(cli, chain):
    result = cli(
        "sweep", "--transform", "translate:1..3,scale:1.1..1.5..0.2", "--plot", "roc.png", after=chain["attack"]
    )
    with h5py.File(result.output, locking=False) as file:
        settings = json.loads(file.attrs["settings"])
        areas = [np.trapezoid(*file[f"4/{place}/roc_dual"][()].T[::-1]) for place in range(2)]
    assert settings["transforms"][2:] == ["translate:down:3", "scale:1.1", "scale:1.3", "scale:1.5"]
    assert result.metrics["auc/scale:1.3"] == pytest.approx(np.mean(areas))
    assert Image.open("roc.png").width > 500


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["calibrate", "--no-variation"], "--variation"),
        (["calibrate", "--method", "fusd"], "Did you mean 'fused'"),
        (["calibrate", "--method", "fs", "--transform", "flip"], "fs takes no"),
        (["calibrate", "--method", "fused", "--max-passes", "0"], "--max-passes"),
        (["calibrate", "--method", "dnr", "--layers", "stem"], "Unknown layer"),
        (["calibrate", "--criterion", "score", "--fpr", "0.1"], "Leave --fpr out"),
        (["evaluate", "--attack", "adaptive"], "--detector"),
        (["evaluate", "--max-undetected-rate", "0.1"], "--detector"),
        (["sweep", "--transform", "translate:7..1"], "rising"),
        (["calibrate", "--transform", "translate:right:8"], "leaves nothing of an image of 8×8"),
        (["sweep", "--plot", "roc.csv"], "--plot"),
    ],
)
def test_bad_requests_are_refused(cli, model, arguments, words):
    assert cli(*arguments, *model).refused(words)


def test_a_piped_method_is_kept_through_every_new_rate(cli, chain, no_model_runs):
    result = cli("calibrate", "--method", "margin", after=chain["attack"])
    no_model_runs()
    for rate in (0.1, 0.2):
        result = cli("calibrate", "--fpr", rate, after=result)
        assert Artifact.open(Path(result.output)).settings["method"] == "margin"
    assert 0.15 < result.metrics["fpr_bound"] <= 0.2


def test_a_shipped_detector_is_recalibrated_without_its_data(cli, chain, digits, tmp_path):
    for step, name in (("train", "model.h5"), ("calibrate", "detector.h5")):
        shutil.copy(chain[step].output, tmp_path / name)
    calibrate = ["calibrate", "--model", "model.h5", "--detector", "detector.h5"]
    assert cli(*calibrate, "--fpr", 0.1).metrics["fpr_bound"] > 0.05
    test = digits.splits["test"]
    result = cli(*calibrate, "--calibration-images", folder_of(test.images[:200], "production"))
    assert result.metrics["n_calibration"] == (~in_part(torch.from_numpy(test.keys[:200]), "fit")).sum()
