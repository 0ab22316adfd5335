"""What a user can ask of a run: a time, a floor under clean accuracy, extra data, and fine-tuning that gains."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import traso
from traso.cli.figures.of_artifacts import figures_of
from traso.store.hdf5 import Artifact
from traso.store.workspace.catalog import Store
from traso.training.fine_tuning import has_learnt
from traso.training.fresh import fresh_model

QUICK = ["--no-augment", "--batch-size", 32]


def recipe_of(path):
    with h5py.File(path, locking=False) as file:
        return json.loads(file.attrs["settings"])["recipe"]


def history_of(path, name):
    with h5py.File(path, locking=False) as file:
        return file[f"history/{name}"][()]


def arrays(digits, split, rows=slice(None)):
    own = digits.splits[split]
    return own.images[np.arange(len(own))][rows], own.labels[rows]


@pytest.fixture
def plain(cli):
    return cli("train", "--data", "digits", "--method", "standard", "--epochs", 6, *QUICK)


@pytest.fixture
def few(cli, digits):
    """Forty labelled images, and the rest of the training split beside them."""
    (x, y), (x_test, y_test) = arrays(digits, "train"), arrays(digits, "test")
    np.savez("few.npz", x_train=x[:40], y_train=y[:40], x_test=x_test, y_test=y_test)
    np.savez("labelled.npz", x=x[40:], y=y[40:])
    np.savez("unlabelled.npz", x=x[40:])
    np.savez("leaking.npz", x=np.concatenate([x[40:], x_test[:50]]))
    return ["train", "--data", "few.npz", "--eps", 0.05, "--no-augment", "--batch-size", 16, "--epochs", 25]


def test_a_time_sizes_the_run(cli):
    trained = cli("train", "--data", "digits", "--eps", 0.1, "--time", "4s", *QUICK)
    assert (trained.metrics["finished"], trained.metrics["seconds"] > 3) == (True, True)
    assert recipe_of(trained.output)["time"] == 4
    assert cli("train", "--data", "digits", "--time", "1h", "--epochs", 2).metrics["epochs"] == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--time", "10"], ["unit"]),
        (["--time", "0s"], ["--time"]),
        (["--time", "1m", "--method", "rift"], ["RiFT"]),
        (["--optimizer", "adam"], ["adamw"]),
        (["--min-clean-accuracy", 80], ["--min-clean-accuracy", "0.8"]),
        (["--min-clean-accuracy", 0.8, "--method", "standard"], ["standard"]),
        (["--clean-phase", 0.5, "--warm-up", 0.2], ["--clean-phase"]),
        (["--extra-share", 0.5], ["--extra-data"]),
        (["--extra-data", "digits", "--extra-share", 1], ["--extra-share"]),
    ],
)
def test_settings_that_cannot_be_met_are_refused(cli, options, words):
    assert cli("train", "--data", "digits", *options).refused(*words)


@pytest.mark.slow
def test_a_floor_is_kept_and_a_lower_one_buys_robustness(cli):
    train = ["train", "--data", "digits", "--eps", 0.3, "--epochs", 12, *QUICK, "--min-clean-accuracy"]
    high, low = (cli(*train, floor) for floor in (0.97, 0.8))
    assert (high.status, low.status) == (0, 0)
    assert (high.metrics["val/clean_accuracy"] >= 0.97, low.metrics["val/clean_accuracy"] >= 0.8) == (True, True)
    assert low.metrics["val/robust_accuracy"] > high.metrics["val/robust_accuracy"]
    assert history_of(low.output, "strategy/eps").mean() > history_of(high.output, "strategy/eps").mean()
    model = Artifact.open(Path(low.output))
    (panel, _) = figures_of(model, Store(cli.store))["trade-off"].axes
    front, floor = panel.lines
    assert (floor.get_xdata()[0], front.get_ydata().max()) == (0.8, history_of(low.output, "val/pgd_accuracy").max())
    assert (np.diff(front.get_xdata()) < 0).all()


def test_a_floor_out_of_reach_exits_3_with_the_most_accurate_model(cli):
    trained = cli("train", "--data", "digits", "--epochs", 3, "--limit", 60, *QUICK, "--min-clean-accuracy", 0.999)
    assert (trained.status, "gate not met: clean accuracy reached" in trained.stderr) == (3, True)
    assert trained.metrics["val/clean_accuracy"] == history_of(trained.output, "val/clean_accuracy").max()
    assert not history_of(trained.output, "strategy/eps").any()


def test_fine_tuning_hardens_with_no_options(cli, plain):
    before = cli("evaluate", "--eps", 0.2, after=plain).metrics
    tuned = cli("train", "--eps", 0.2, "--epochs", 12, "--no-augment", after=plain)
    assert cli("evaluate", after=tuned).metrics["robust_accuracy"] > before["robust_accuracy"] + 0.15
    sizes = history_of(tuned.output, "strategy/eps")
    assert (sizes[0], sizes[tuned.metrics["checkpoint_epoch"] - 1] >= 0.2) == (0, True)


def test_fine_tuning_that_gains_nothing_fails_and_keeps_its_work(cli, plain):
    failed = cli("train", "--eps", 0.3, "--epochs", 1, "--lr", 1e-9, after=plain)
    assert (failed.status, failed.stdout) == (1, "")
    assert all(words in failed.stderr for words in ("hardly more robust", "--epochs", "--lr"))
    (kept,) = re.findall(r"kept, in (.*\.h5)", failed.stderr)
    assert cli("evaluate", "--model", kept, "--attack", "fgsm").metrics["clean_accuracy"] > 0.8


def test_a_robust_model_gets_no_clean_phase(cli, chain):
    tuned = cli("train", "--model", chain["train"].output, "--data", "digits", "--epochs", 4, "--eps", 0.12, *QUICK)
    assert history_of(tuned.output, "strategy/eps").min() >= 0.12


def test_python_tells_a_trained_model_from_a_new_one(digits, digits_model):
    assert (has_learnt(digits_model), has_learnt(fresh_model("small-cnn", digits, None, 0)[0])) == (True, False)
    with pytest.raises(traso.NotHardenedError) as raised:
        traso.train(digits_model, *arrays(digits, "train"), eps=0.3, epochs=1, lr=1e-9)
    assert raised.value.trained.metrics["val/clean_accuracy"] > 0.8


def test_a_new_head_is_fitted_before_the_first_step(digits, digits_model):
    model = traso.train(digits_model, *arrays(digits, "train"), method="standard", epochs=1, lr=1e-9).model
    model.network[-1].reset_parameters()
    before = model.network[-1].weight.clone()
    tuned = traso.train(model, *arrays(digits, "train"), method="standard", epochs=1, lr=1e-9, augment=False)
    assert tuned.metrics["val/clean_accuracy"] > 0.9
    assert torch.equal(model.network[-1].weight, before)


@pytest.mark.slow
def test_extra_data_helps_with_labels_of_its_own_or_a_models(cli, few, plain):
    def accuracy(*extra):
        return cli("evaluate", "--attack", "fgsm", after=cli(*few, *extra)).metrics["clean_accuracy"]

    alone = accuracy()
    assert accuracy("--extra-data", "labelled.npz") > alone + 0.05
    assert accuracy("--extra-data", "unlabelled.npz", "--label-model", plain.output) > alone + 0.05


def test_extra_images_are_labelled_by_a_plain_model_and_never_tested_on(cli, few, digits):
    trained = cli(*few, "--extra-data", "leaking.npz", "--extra-share", 0.75)
    assert all(words in trained.stderr for words in ("Leaving out 50 extra images", "a plain model is trained"))
    tested = cli("evaluate", "--attack", "fgsm", after=trained).metrics
    assert (tested["n"], tested["clean_accuracy"] > 0.5) == (len(digits.splits["test"]), True)
    assert cli("evaluate", "--model", trained.output, "--data", "labelled.npz").refused("trained on all")


@pytest.mark.parametrize(("share", "count"), [(0.25, 4), (0.75, 12)])
def test_extra_images_take_their_share_of_each_batch(share, count):
    seen, model = [], torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3))

    def loss(batch):
        seen.append((int((batch.labels == 2).sum()), len(batch.labels)))
        return batch.cross_entropy(batch.model(batch.examples))

    extra = (torch.randint(256, (30, 1, 4, 4), dtype=torch.uint8), torch.full((30,), 2))
    how = {"extra_data": extra, "extra_share": share, "loss": loss, "batch_size": 16, "epochs": 1}
    traso.train(model, torch.rand(54, 1, 4, 4), torch.arange(54) % 2, **how)
    assert seen == [(count, 16)] * (48 // (16 - count))


@pytest.mark.parametrize("method", ["traso", "dajat"])
def test_a_model_of_which_only_the_norms_may_change_is_trained(method, digits):
    model = fresh_model("small-cnn", digits, None, 0)[0].requires_grad_(False)
    model.network[1].requires_grad_()
    trained = traso.train(model, *arrays(digits, "train", slice(200)), method=method, epochs=2, batch_size=32).model
    assert torch.equal(trained.network[0].weight, model.network[0].weight)
    assert not torch.equal(trained.network[1].weight, model.network[1].weight)


def test_a_floor_leaves_a_robust_start_robust(cli, chain):
    before = chain["train"].metrics
    floor = before["val/clean_accuracy"] - 0.05
    tuned = cli(
        "train",
        "--model",
        chain["train"].output,
        "--data",
        "digits",
        "--epochs",
        2,
        *QUICK,
        "--min-clean-accuracy",
        floor,
    )
    assert (tuned.status, tuned.metrics["val/pgd_accuracy"] > before["val/pgd_accuracy"] - 0.1) == (0, True)
