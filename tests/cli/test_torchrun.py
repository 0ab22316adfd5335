"""Two CPU processes on gloo."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.cli.test_processes import query

# Without BatchNorm, augmentation or an attack, two halves of a batch must give the step of the whole.
MODEL = """
from torch import nn
def linear():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model[1].unused = nn.Linear(2, 2)
    return model
"""
WATCHED_TRADES = """
import os, torch
from traso.training.losses import trades
def loss(batch):
    values = trades(batch)
    # Every process must have the same weights, and so the same answer to the same images.
    answer = batch.model(torch.arange(256.0).view(4, 1, 8, 8).sin().abs()).sum().item()
    with open(f"rank-{os.environ['RANK']}", "a") as seen:
        print(len(batch.labels), answer, float(batch.images.sum()), file=seen)
    return values
"""


def torchrun(cli, *arguments, piped=""):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "-m", "traso", *map(str, arguments), "--store", cli.store]
    done = subprocess.run(command, input=piped, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("\n")) == (0, 1), done.stderr
    return json.loads(done.stdout)


def array(path, name):
    with h5py.File(path, locking=False) as file:
        return file[name][()]


def test_two_processes_take_the_steps_of_one(cli, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    recipe = ["train", "--data", "digits", "--arch", "net.py:linear", "--method", "standard", "--no-augment"]
    recipe += ["--epochs", 3, "--awp", 0.01, "--checkpoint", "final"]
    two, one = torchrun(cli, *recipe, "--no-track")["outputs"][0], cli(*recipe).output
    assert np.allclose(array(two, "weights/1.weight"), array(one, "weights/1.weight"), atol=1e-5)


@pytest.mark.slow
def test_the_search_drives_trades_with_batchnorm_in_one_run(cli, tmp_path):
    (tmp_path / "mine.py").write_text(WATCHED_TRADES)
    recipe = ["--data", "digits", "--epochs", 4, "--batch-size", 32, "--lr", 0.05, "--eps", 0.05, "--no-augment"]
    record = torchrun(cli, "train", *recipe, "--loss", "mine.py:loss", "--awp", 0.005, "--max-time", "1h")
    first, second = (np.loadtxt(f"rank-{rank}") for rank in range(2))
    assert (first[:, 0] == 16).all()
    assert np.array_equal(first[:, 1], second[:, 1])
    assert (first[:, 2] != second[:, 2]).mean() > 0.9
    assert record["metrics"]["val/clean_accuracy"] > 0.6
    assert query(cli.store, "select run_uuid, status from runs where name like 'train%'") == [
        (record["run_id"], "FINISHED")
    ]
    kinds = sorted(path.name.partition("-")[0] for path in (cli.store / "artifacts").iterdir())
    assert kinds == ["dataset", "model", "strategy"]


def test_attack_and_evaluate_share_out_their_images(cli, chain):
    piped, attack = chain["train"].stdout, ["attack", "--method", "bim", "--limit", 101]
    two, one = torchrun(cli, *attack, "-", piped=piped), cli(*attack, after=piped)
    assert two["metrics"]["success_rate/bim"] == one.metrics["success_rate/bim"]
    for name in ("source_index", "success"):
        assert np.array_equal(array(two["outputs"][0], name), array(one.output, name))
    evaluate = ["evaluate", "--attack", "fgsm", "--corruptions"]
    judged = torchrun(cli, *evaluate, "-", piped=json.dumps(two))["metrics"]
    assert judged | {"seconds": 0} == cli(*evaluate, after=one).metrics | {"seconds": 0}


@pytest.mark.slow
def test_the_search_shares_out_its_population(cli, chain):
    search = ["optimize-strategy", "--model", chain["train"].output, "--population", 5, "--generations", 2]
    two, one = torchrun(cli, *search, "--no-track"), cli(*search)
    assert two["metrics"]["fitness"] == pytest.approx(one.metrics["fitness"], abs=0.01)
    first = [array(Path(run["outputs"][0]), "searches/0/population")[0] for run in (two, one.record)]
    assert np.array_equal(*(np.sort(genes, 0) for genes in first))
