"""Functions, classes and instances serve where a name does, and are guarded as those of a user's file are."""

import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

import traso
from tests.models import Linear
from traso.detect.transforms.table import KINDS, Kind, candidates
from traso.store.hdf5.artifact import Artifact
from traso.training.losses import trades
from traso.training.methods import make_recipe

LINEAR = Linear(count=400)
DATA = LINEAR.model, LINEAR.images, LINEAR.labels


def brighten(task, by=1.0):
    return task.images + by * task.budget.eps


@dataclass
class Brighten:
    def __call__(self, task, *, by=1.0):
        return brighten(task, by)


class BrightenModule(torch.nn.Module):
    def forward(self, task, by=1.0):
        return brighten(task, by)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        (brighten, "brighten"),
        (lambda task, by=1.0: brighten(task, by), "lambda"),
        (partial(brighten, by=0.1), "brighten"),
        (Brighten(), "Brighten"),
        (BrightenModule(), "BrightenModule"),
    ],
)
def test_any_callable_is_an_attack_with_settings(method, name):
    result = traso.evaluate(*DATA, [method, method], eps=0.1, by=0.5)
    assert list(result.columns) == [name]
    assert torch.allclose(result.columns[name].distances["linf"], torch.tensor(0.05))


@pytest.mark.parametrize(
    ("method", "settings", "words"),
    [
        (brighten, {"by": 3}, "far outside the budget"),
        (brighten, {"by": "much"}, "must be a number"),
        (brighten, {"steps": 3}, "They have: by"),
        (brighten, {"target": 0}, "set brighten.targeted = True"),
        (lambda task: 1 / 0, {}, "attack lambda failed: division by zero"),
        (3, {}, "a name or a function"),
    ],
)
def test_an_attack_is_guarded(method, settings, words):
    with pytest.raises(traso.InputError, match=words):
        traso.attack(*DATA, method, eps=0.1, **settings)


def test_an_attacks_draws_follow_from_the_seed():
    found = [traso.attack(*DATA, lambda task: brighten(task, torch.rand(())), seed=s)["images"] for s in (0, 0, 1)]
    assert (torch.equal(found[0], found[1]), torch.equal(found[0], found[2])) == (True, False)


AIMING = """
def aim(task, steps="one"):
    gradient = task.runtime.gradient(task.images, task.margin)[1]
    return task.step(task.images, gradient, task.budget.eps)
aim.targeted = True
"""


def test_an_attack_that_says_so_is_targeted(tmp_path):
    (tmp_path / "mine.py").write_text(AIMING)
    exec(AIMING, names := {})
    for method in (f"{tmp_path}/mine.py:aim", names["aim"], partial(names["aim"], steps="1")):
        found = traso.attack(*DATA, method, eps=0.3, target=2)
        assert (found["predictions"] == 2).all()
        assert torch.equal(found["success"], LINEAR.labels != 2)


def trained_weights(**settings):
    how = {"method": "pgd-at", "epochs": 1, "eps": 0.002, "steps": 2}
    return traso.train(LINEAR.model, LINEAR.images[:40], LINEAR.labels[:40], **how, **settings).model[1].weight


def test_a_function_is_a_loss_with_settings():
    def scaled(batch, times=2.0, momentum=1.0):
        assert isinstance(batch.done, float)
        return times * momentum * batch.cross_entropy(batch.model(batch.examples))

    built_in = trained_weights()
    assert not torch.equal(trained_weights(loss=scaled), built_in)
    assert torch.equal(trained_weights(loss=scaled, times=1), built_in)
    assert torch.equal(trained_weights(loss=partial(scaled, times=2), loss_settings={"momentum": 0.5}), built_in)


def test_the_constants_of_a_built_in_loss_are_settings():
    usual = trained_weights(loss="trades")
    assert torch.equal(trained_weights(loss="trades", beta=6), usual)
    assert not torch.equal(trained_weights(loss="trades", beta=3), usual)
    assert "loss_settings" not in make_recipe("trades").describe()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"loss": "trades", "bet": 3}, "Did you mean 'beta'"),
        ({"loss": "trades", "beta": -1}, "cannot be -1"),
        ({"loss": trades, "beta": "high"}, "must be a number"),
        ({"loss_settings": {"beta": 3}}, "ce has no setting 'beta'"),
        ({"loss": lambda batch: batch.logits}, "loss lambda failed"),
    ],
)
def test_a_loss_is_guarded(settings, words):
    with pytest.raises(traso.InputError, match=words):
        trained_weights(**settings)


def test_the_command_records_a_losss_settings(cli):
    how = ("--data", "digits", "--method", "trades", "--epochs", 1, "--limit", 16, "--steps", 1, "--eps", 1)
    recipe = Artifact.open(Path(cli("train", *how, "--param", "beta=3").output)).settings["recipe"]
    assert (recipe["loss"], recipe["loss_settings"]) == ("trades", {"beta": 3})
    assert cli("train", *how, "--param", "momentum=0.5").refused("no setting 'momentum'")


class FarFromUsual:
    def __init__(self, power):
        self.power = power

    def fit(self, fitting):
        self.usual = fitting.images.mean()

    def score(self, view):
        return (view.images.mean((1, 2, 3)) - self.usual).abs() ** self.power


class Ranked(FarFromUsual):
    def score(self, view):
        return super().score(view).argsort().argsort()


def scores(**settings):
    return traso.calibrate(*DATA, fpr=0.1, **settings).detector.thresholds.reference


def test_a_class_or_an_instance_is_a_detection_method():
    instance, plain = FarFromUsual(2), scores(method=FarFromUsual, power=1)
    assert torch.allclose(scores(method=instance), plain**2)
    assert torch.equal(scores(method=partial(FarFromUsual, 1)), plain)
    assert vars(instance) == {"power": 2}


def test_a_function_is_a_transformation():
    assert torch.equal(scores(transform=lambda images: images.flip(3)), scores(transform="flip"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": Ranked(1)}, "another score alone than in a batch"),
        ({"transform": torch.rand_like}, "another score alone than in a batch"),
        ({"method": FarFromUsual(1), "power": 2}, "takes no `power`"),
        ({"method": FarFromUsual}, "Cannot make FarFromUsual"),
        ({"method": FarFromUsual("two")}, "detector FarFromUsual failed"),
        ({"method": brighten}, "detector brighten failed"),
    ],
)
def test_a_detection_method_is_guarded(settings, words):
    with pytest.raises(traso.InputError, match=words):
        scores(**settings)


def test_an_entry_in_the_table_makes_a_transformation_a_candidate(monkeypatch):
    before = candidates()
    monkeypatch.setitem(KINDS, "invert", Kind(lambda images, variant, strength: 1 - images))
    monkeypatch.setitem(KINDS, "gamma", Kind(lambda images, variant, strength: images**strength, "0.5 2", 2, (0.1, 9)))
    assert (len(before), [str(one) for one in candidates()[33:]]) == (33, ["invert", "gamma:0.5", "gamma:2"])
    assert torch.equal(scores(transform="gamma"), scores(transform=torch.square))


def test_the_types_of_extensions_are_exported_lazily():
    homes = {"Task": "attacks.task", "Batch": "training.losses", "Threat": "threats.threat", "View": "detectors.view"}
    assert all(getattr(traso, name).__module__.endswith(home) for name, home in homes.items())
    assert [getattr(traso, name).__name__ for name in traso.__all__] == traso.__all__
    subprocess.run([sys.executable, "-c", "import sys, traso; assert 'torch' not in sys.modules"], check=True)
