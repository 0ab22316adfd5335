"""A threat model that is no ball needs only a class and an entry in the table."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import traso
from tests.models import Linear
from traso.detect.calibration.fitting import family_of
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.evaluation import read_evaluation
from traso.threats import THREATS


@dataclass(frozen=True)
class Patch(traso.Threat):
    """Any content in a square of side `eps`, which lies `inset` pixels from the top and from the left."""

    inset: int = 1
    norm, title, standard_eps = "patch", "patch", 2.0

    def sides(self, images):
        """For each pixel, the side of the smallest patch that covers it."""
        rows, columns = (torch.arange(size, device=images.device) - self.inset + 1.0 for size in images.shape[2:])
        return torch.maximum(rows[:, None], columns).where(torch.minimum(rows[:, None], columns) > 0, torch.inf)

    def distance(self, images, clean):
        return torch.where(images != clean, self.sides(clean), 0).amax((1, 2, 3))

    def project(self, images, clean):
        return torch.where(self.sides(clean) <= self.eps, images.clamp(0, 1), clean)

    def sample(self, clean, generator):
        return self.project(torch.rand(clean.shape, generator=generator, device=generator.device).to(clean), clean)

    def step(self, images, gradient, size, clean):
        return self.project(images + size / self.eps * gradient.sign(), clean)


LINEAR, PATCH = Linear(classes=2, shape=(1, 12, 12), count=400), Patch(1, inset=5)
DATA = LINEAR.model, LINEAR.images, LINEAR.labels


def worst_case(task):
    rises = LINEAR.weight[1 - task.labels] > LINEAR.weight[task.labels]
    return task.project(rises.view_as(task.images).float())


def robust_to_pixel(row, column):
    """The closed form: the pixel is at its worst when it is black or white."""
    black, white = LINEAR.images.clone(), LINEAR.images.clone()
    black[:, :, row, column], white[:, :, row, column] = 0, 1
    return (LINEAR.model(black).argmax(1) == LINEAR.labels) & (LINEAR.model(white).argmax(1) == LINEAR.labels)


ROBUST = robust_to_pixel(5, 5)


@pytest.fixture(autouse=True)
def _entered(monkeypatch):
    monkeypatch.setitem(THREATS, Patch.norm, Patch)


@pytest.mark.parametrize("method", ["fgsm", "pgd", worst_case])
def test_attacks_break_the_images_that_can_be_broken(method):
    found = traso.attack(*DATA, method, norm=PATCH)
    assert 0.1 < ROBUST.float().mean() < 0.9
    assert torch.equal(found["success"], ~ROBUST)
    assert (found["images"] != LINEAR.images).any(0)[0].nonzero().tolist() == [[5, 5]]
    assert found["distance"].tolist() == [1] * 400


def test_a_smaller_change_elsewhere_is_no_example():
    result = traso.evaluate(*DATA, ["pgd", "deepfool"], norm=PATCH)
    assert torch.equal(result.robust(PATCH), ROBUST)
    assert (result.metrics()["accuracy/deepfool"], result.reliable) == (0, False)
    with pytest.raises(traso.InputError, match="far outside the budget of patch 1"):
        traso.attack(*DATA, lambda task: task.images + 0.001, norm=PATCH)


@pytest.mark.parametrize("method", ["ensemble", "autoattack", "fab", "square", "apgd", "apgd-t", "torchattacks:PGD"])
def test_an_attack_that_needs_a_ball_refuses_before_the_model_runs(method):
    with pytest.raises(traso.InputError, match=f"{method} needs `norm` linf"):
        traso.evaluate(torch.nn.Module(), *DATA[1:], ["pgd", method], norm=PATCH)


def test_so_does_a_loss():
    with pytest.raises(traso.InputError, match="n-fgsm loss needs `norm` linf or l2"):
        traso.train(torch.nn.Module(), *DATA[1:], method="n-fgsm", norm=PATCH)


@pytest.mark.parametrize("method", ["traso", "trades", "fat"])
def test_training_learns_to_ignore_the_patch(method):
    how = {
        "epochs": 4,
        "optimizer": "sgd",
        "warm_up": 0,
        "lr": 0.05,
        "batch_size": 32,
        "augment": False,
        "checkpoint": "final",
    }
    trained = traso.train(*DATA, method=method, norm=PATCH, **how)
    before, after = ((w[0] - w[1]).view(12, 12)[5, 5].abs() for w in (LINEAR.weight, trained.model[1].weight))
    assert after < 0.6 * before
    assert trained.metrics["val/robust_accuracy"] > 0
    assert not trained.metrics["val/reliable"]


def test_a_detector_learns_from_patches_and_is_attacked_with_them():
    guard = traso.calibrate(*DATA, norm=PATCH, fpr=0.1)
    used = [attack.split(", ") for attack in guard.detector.fitted.attacks]
    assert {(family_of(name), budget) for name, budget in used} == {("pgd", "patch 1"), ("fgsm", "patch 1")}
    result = traso.evaluate_guard(guard, *DATA[1:], "fgsm", norm=PATCH, adaptive_limit=20)
    assert not result.adaptive.evaded[ROBUST[result.adaptive.source_index]].any()
    assert not result.adaptive.reliable


def test_the_commands_store_it_and_report_it(cli, tmp_path):
    np.savez("data.npz", x=LINEAR.images, y=LINEAR.labels)
    torch.save(LINEAR.model.state_dict(), "net.pt")
    (tmp_path / "net.py").write_text("from torch.nn import *\nnet = lambda: Sequential(Flatten(), Linear(144, 2))")
    step = cli("import-model", "net.py:net", "--weights", "net.pt", "--mean", 0, "--std", 1)
    step = cli("attack", "--data", "data.npz", "--norm", "patch", "--eps", "1,2", after=step)
    step = cli("evaluate", "--attack", "fgsm", after=step)
    artifact = Artifact.open(Path(step.output))
    stored = read_evaluation(artifact)
    assert (stored.budgets, artifact.settings["budgets"][0]["inset"]) == ([Patch(1), Patch(2)], 1)
    assert torch.equal(stored.robust(Patch(1)), robust_to_pixel(1, 1))

    step = cli(
        "train",
        "--method",
        "pgd-at",
        "--norm",
        "patch",
        "--epochs",
        6,
        "--batch-size",
        32,
        "--no-augment",
        "--optimizer",
        "sgd",
        "--lr",
        0.1,
        after=step,
    )
    assert traso.load_model(step.output).card.budget == Patch(2)
    assert cli("report", "--out", "report.html").status == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "patch 1" in page
    assert f"{100 * robust_to_pixel(1, 1).float().mean():.1f}" in page
