"""Artifacts that 0.1.0 wrote, one of each kind, from made-up images. Every release must open them."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.evaluation import read_evaluation

RELEASED = {path.name.partition("-")[0]: path for path in (Path(__file__).parent / "format1").glob("*.h5")}
INPUTS = ["--model", RELEASED["model"], "--detector", RELEASED["detector"], "--adversarial", RELEASED["adversarial"]]


@pytest.mark.parametrize(
    "kind", ["dataset", "model", "strategy", "adversarial", "detector", "detections", "evaluation"]
)
def test_each_kind_is_whole(cli, kind):
    assert cli("inspect", RELEASED[kind]).status == 0


def test_the_detector_gives_the_verdicts_that_it_gave(cli):
    with h5py.File(cli("detect", *INPUTS).output, locking=False) as new, h5py.File(RELEASED["detections"]) as old:
        assert np.array_equal(new["side"], old["side"])
        assert np.allclose(new["distance"], old["distance"], rtol=1e-2)


def test_an_earlier_fused_detector_gives_the_scores_that_it_gave(cli):
    (detector,) = (RELEASED["model"].parent / "0.2.0").glob("detector-*.h5")
    detected = cli("detect", "--model", RELEASED["model"], "--detector", detector, "--data", RELEASED["dataset"])
    with h5py.File(detected.output, locking=False) as new, h5py.File(detector, locking=False) as old:
        rows, scores = old["calibration/source_index"][()], old["calibration/distance"][()]
        assert np.allclose(new["distance"][()][rows], scores, atol=1e-3)
        assert new["flagged"][()][rows][scores != np.sort(scores)[-7]].sum() == 6
    again = cli("calibrate", "--model", RELEASED["model"], "--detector", detector, "--fpr", 0.3)
    assert 0.2 < again.metrics["fpr_bound"] <= 0.3


def test_the_evaluation_has_the_figures_that_it_had(cli):
    metrics = cli("evaluate", *INPUTS, "--data", RELEASED["dataset"], "--attack", "fgsm").metrics
    old = {key: value for key, value in Artifact.open(RELEASED["evaluation"]).results.items() if key != "findings"}
    # It keeps the verdict that it was written with, which FGSM alone would not get now.
    assert read_evaluation(Artifact.open(RELEASED["evaluation"])).reliable
    assert {key: metrics[key] for key in old} == pytest.approx(old | {"reliable": False})


def test_the_strategy_starts_a_run_and_the_detector_takes_a_new_rate(cli):
    data, model = ["--data", RELEASED["dataset"]], ["--model", RELEASED["model"]]
    trained = cli("train", *data, *model, "--strategy", RELEASED["strategy"], "--epochs", 1)
    eps = Artifact.open(Path(trained.output)).tensor("history/strategy/eps")
    assert eps.tolist() == [Artifact.open(RELEASED["strategy"]).results["eps"]]
    assert 0.1 < cli("calibrate", *model, "--detector", RELEASED["detector"], "--fpr", 0.2).metrics["fpr_bound"] <= 0.2
