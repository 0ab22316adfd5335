"""Each step gives the same arrays as a command and in Python."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import traso
from traso.models.pairing import images_for
from traso.store.hdf5.artifact import Artifact
from traso.threats import L2


def stored(result, number=0):
    return Artifact.open(Path(result.record["outputs"][number]))


def same(arrays, expected):
    return arrays.keys() == expected.keys() and all(torch.equal(arrays[key], expected[key]) for key in arrays)


def test_every_step_gives_the_same_arrays_both_ways(cli, chain, digits):
    start = traso.load_model(chain["train"].output)
    training, test = (images_for(start, digits, split) for split in ("train", "test"))
    training, test = (training.read(), training.labels), (test.read(), test.labels)

    size = ("--population", 3, "--generations", 1, "--probe-size", 16)
    searched = cli("optimize-strategy", "--model", chain["train"].output, *size)
    search = traso.optimize_strategy(start, *training, population=3, generations=1, probe_size=16)
    assert same(
        stored(searched).group("searches/0/"), {k: torch.from_numpy(vars(search)[k]) for k in ("population", "fitness")}
    )

    trained = cli("train", "--method", "pgd-at", "--epochs", 1, "--eps", 0.05, "--no-augment", after=searched)
    how = {"method": "pgd-at", "epochs": 1, "eps": 0.05, "augment": False}
    model = traso.train(start, *training, fine_tune=True, strategy=search, **how).model
    weights = {key: value.contiguous() for key, value in model.network.state_dict().items()}
    assert same(stored(trained).group("weights/"), weights)

    attacked = cli("attack", "--method", "pgd-3", "--eps", 0.1, after=trained)
    examples = traso.attack(model, *test, "pgd-3", eps=0.1)
    assert same({name: stored(attacked).tensor(name) for name in stored(attacked).arrays}, examples)

    calibrated = cli("calibrate", "--transform", "flip", "--eps", 0.2, after=attacked)
    guard = traso.calibrate(model, *test, transform="flip", eps=0.2, adversarial=examples)
    fit_scores = {str(number): scores for number, scores in enumerate(guard.detector.fitted.fit_scores.values())}
    assert same(stored(calibrated).group("fit/distance/"), fit_scores)
    assert torch.equal(stored(calibrated).tensor("calibration/distance").sort()[0], guard.detector.thresholds.reference)

    detected, answers = stored(cli("detect", after=calibrated)), guard(examples["images"])
    for key in ("distance", "flagged", "p_value", "prediction"):
        assert torch.equal(detected.tensor(key), getattr(answers, key))

    evaluated = cli("evaluate", "--attack", "fgsm", after=attacked)
    result = traso.evaluate(model, *test, "fgsm", adversarial=examples)
    assert torch.equal(stored(evaluated).tensor("robust"), result.robust(result.budget))
    assert evaluated.metrics | {"seconds": 0} == result.metrics() | {"seconds": 0}

    evaluated = cli("evaluate", "--attack", "fgsm", "--adaptive-limit", 2, after=calibrated)
    both = traso.evaluate_guard(guard, *test, "fgsm", adversarial=examples, adaptive_limit=2)
    assert torch.equal(stored(evaluated).tensor("columns/1/detector_distance"), both.model.columns["pgd-3"].scores)
    assert evaluated.metrics | {"seconds": 0} == both.metrics() | {"seconds": 0}

    swept = stored(cli("sweep", "--transform", "flip", after=attacked))
    distances = traso.sweep(model, *test, "flip", adversarial=examples)["flip:horizontal"]
    assert torch.equal(swept.tensor("0/0/distance"), distances.families["pgd"])


def test_python_keeps_training_images_out_of_a_test(chain, digits, digits_model, digits_test):
    seen, unseen = images_for(digits_model, digits, "train")[:60], digits_test[:20]
    mixed = torch.cat([seen.read(), unseen.read()]), torch.cat([seen.labels, unseen.labels])
    plain = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    trained = traso.train(plain, seen.read(), seen.labels, method="standard", epochs=1).model
    for model in (traso.load_model(chain["train"].output), trained, traso.classifier(trained)):
        assert np.array_equal(traso.evaluate(model, *mixed, []).source_index, range(60, 80))
    assert len(traso.evaluate(plain, *mixed, []).labels) == 80


def test_a_set_in_python_knows_its_model_its_images_and_its_budget(chain, digits_model, digits_test):
    data = digits_test[:40].read(), digits_test.labels[:40]
    examples = traso.attack(digits_model, *data, ["fgsm"], norm=L2(0.3))
    result = traso.evaluate(traso.load_model(chain["train"].output), *data, [], adversarial=[examples])
    assert (list(result.columns), result.budget) == (["transfer-fgsm"], L2(0.3))
    with pytest.raises(traso.InputError, match="other images"):
        traso.evaluate(digits_model, data[0].flip(0), data[1].flip(0), adversarial=examples)
    assert "bim/linf-0.2" in traso.evaluate(digits_model, data[0][:2], data[1][:2], suite="paper-detection").columns
