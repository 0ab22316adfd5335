"""A user's model on other classes, on unequal classes, and on more data than fits."""

import h5py
import numpy as np
import pytest
import torch

MODEL = """
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(32, 10)
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 32), nn.ReLU())
    def forward(self, x):
        return self.out(self.body(x)).log_softmax(1)
"""
QUICK = ["--eps", 0.05, "--no-augment", "--batch-size", 32]


def save(digits, path, keep, **more):
    arrays = {}
    for name, split in digits.splits.items():
        rows = np.flatnonzero(keep(name, split.labels))
        arrays |= {f"x_{name}": split.images[rows], f"y_{name}": split.labels[rows]}
    np.savez(path, **arrays, **more)
    return path


@pytest.mark.parametrize("names", [{}, {"classes": ["nought", "one", "two"]}])
def test_a_new_number_of_classes_gets_a_new_head(cli, digits, tmp_path, names):
    (tmp_path / "net.py").write_text(MODEL)
    first = cli("train", "--data", "digits", "--arch", "net.py:Net", "--method", "standard", "--epochs", 8, *QUICK)
    data = save(digits, "three.npz", lambda split, labels: labels < 3, **names)
    tuned = cli("train", "--data", data, "--epochs", 10, *QUICK, after=first)
    assert "replaced" in tuned.stderr
    with h5py.File(tuned.output, locking=False) as new, h5py.File(first.output, locking=False) as old:
        assert new["weights/out.weight"].shape == (3, 32)
        assert np.corrcoef(*(file["weights/body.3.weight"][()].ravel() for file in (new, old)))[0, 1] > 0.8
    assert cli("evaluate", after=tuned).metrics["robust_accuracy"] > 0.8


def test_the_head_can_be_kept(cli, chain, digits):
    data = save(digits, "three.npz", lambda split, labels: labels < 3)
    tuned = cli("train", "--model", chain["train"].output, "--data", data, "--epochs", 1, "--keep-head")
    with h5py.File(tuned.output, locking=False) as file:
        assert len(file["weights/13.weight"]) == 10


def test_a_factory_without_a_class_count_trains_on_any(cli, digits, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    data = save(digits, "two.npz", lambda split, labels: labels < 2)
    trained = cli("train", "--data", data, "--arch", "net.py:Net", "--epochs", 10, *QUICK)
    assert cli("evaluate", after=trained).metrics["clean_accuracy"] > 0.95


@pytest.mark.slow
def test_rare_classes_are_not_given_up(cli, digits):
    def rare(split, labels):
        return (split == "test") | (labels < 5) | (np.arange(len(labels)) % 12 == 0)

    train = ["train", "--data", save(digits, "rare.npz", rare), "--epochs", 12, *QUICK, "--eps", 0.1, "--lr", 0.03]
    balanced, plain = (cli("evaluate", after=cli(*train, *flag)).metrics for flag in ([], ["--no-balance"]))
    assert balanced["balanced_robust_accuracy"] > plain["balanced_robust_accuracy"] + 0.03


def test_data_that_does_not_fit_in_memory_gives_the_same_model(cli, monkeypatch):
    train = ["train", "--data", "digits", "--epochs", 2, *QUICK]
    resident = cli(*train).output
    monkeypatch.setattr("traso.data.images._CACHE_BYTES", 1000)
    sizes, fetch = [0], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda a: sizes.append(len(a) * (a.ndim == 4)) or fetch(a))
    assert cli(*train).output == resident
    assert sizes.count(32) >= 2 * 25


def test_an_attack_that_is_given_holds_for_the_whole_run(cli):
    trained = cli("train", "--data", "digits", "--epochs", 4, "--steps", 3, "--attack-eps", 0.02)
    with h5py.File(trained.output, locking=False) as file:
        assert (set(file["history/strategy/eps"]), set(file["history/strategy/steps"])) == ({0.02}, {3})


def test_a_run_that_diverges_says_so_and_keeps_what_it_had_learnt(cli, tmp_path):
    loss = "def loss(batch):\n    return batch.cross_entropy(batch.model(batch.examples)) / (batch.done < 0.75)\n"
    (tmp_path / "mine.py").write_text(loss)
    metrics = cli("train", "--data", "digits", "--epochs", 4, "--loss", "mine.py:loss", *QUICK).metrics
    assert (metrics["diverged"], metrics["epochs"], metrics["val/clean_accuracy"] > 0.5) == (True, 3, True)
