"""Functions, such as the client of a service, as models without gradients."""

import threading

import numpy as np
import pytest
import torch

import traso
from tests.models import Linear
from traso import InputError

LINEAR = Linear(count=12)
DATA, NAMES = (LINEAR.images, LINEAR.labels), ["ant", "bee", "cat", "dog"]


def logits(images):
    return (np.asarray(images).reshape(len(images), -1) - 0.5) @ LINEAR.weight.numpy().T


class Client:
    """Cannot be copied, and answers as JSON does."""

    def __init__(self):
        self.lock, self.images = threading.Lock(), 0

    def __call__(self, images):
        self.images += len(images)
        return torch.from_numpy(logits(images)).softmax(1).tolist()


@pytest.mark.parametrize("function", [logits, Client(), lambda x: {"label": logits(x).argmax(1), "z": logits(x)}])
def test_scores_are_attacked_by_square_and_the_figure_is_not_called_reliable(function):
    eps = 2 * LINEAR.middle_budget("linf")
    result = traso.evaluate(function, *DATA, eps=eps, queries=100)
    robust = result.robust(result.budget)
    assert (result.clean_accuracy.count, list(result.columns)) == (12, ["square"])
    assert robust[LINEAR.radius("linf") > eps].all()
    assert 0 < robust.sum() < 12
    assert [key for key, finding in result.findings.items() if finding.unreliable] == ["no_gradients"]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: logits(x).argmax(1),
        lambda x: tuple(logits(x).argmax(1).tolist()),
        lambda x: {"version": "2", "label": logits(x).argmax(1), "confidence": logits(x).max(1)},
        traso.classifier(lambda x: [NAMES[label] for label in logits(x).argmax(1)], classes=NAMES),
    ],
)
def test_labels_are_attacked_by_rays(model):
    result = traso.evaluate(model, *DATA, eps=0.1, queries=20)
    assert (list(result.columns), result.budget.attacker.access) == (["rays"], "labels")
    assert result.robust_accuracy.count < result.clean_accuracy.count == 12


def test_a_function_that_returns_nothing_is_told_so():
    with pytest.raises(InputError, match="returned None"):
        traso.evaluate(lambda x: None, *DATA)


def test_a_service_is_asked_little_beyond_the_job():
    traso.evaluate(client := Client(), *DATA, "none")
    assert client.images < 100


def test_a_guard_in_front_of_a_function_is_that_of_its_module(digits_model, digits_test):
    images = digits_test.read()
    own, expected = (
        traso.calibrate(model, images, digits_test.labels, **how)
        for model, how in ((lambda x: digits_model(x).numpy(), {}), (digits_model, {"transform": "translate:1"}))
    )
    assert torch.allclose(own(images).distance, expected(images).distance, atol=1e-4)
    # Rounding decides for the two images at the thresholds.
    assert (own(images).flagged != expected(images).flagged).sum() <= 2 < own(images).flagged.sum()
    found = traso.evaluate_guard(own, images[:150], digits_test.labels[:150], eps=0.2, queries=20).metrics()
    assert found["fpr"] < 0.15
    with pytest.raises(InputError, match="only labels"):
        traso.calibrate(lambda x: digits_model(x).argmax(1), images, digits_test.labels)
    with pytest.raises(InputError, match="layers"):
        traso.calibrate(lambda x: digits_model(x), images, digits_test.labels, method="mahalanobis")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: traso.attack(logits, *DATA, "pgd"), "no gradients"),
        (lambda: traso.train(logits, LINEAR.images.repeat(9, 1, 1, 1), LINEAR.labels.repeat(9)), "it is a function"),
        (lambda: traso.evaluate(lambda x: ["ant"] * len(x), *DATA), "`classes`"),
        (lambda: traso.evaluate(lambda x: logits(x) + np.random.default_rng().random((len(x), 4)), *DATA), "random"),
        (lambda: traso.evaluate(lambda x: 1 / 0, *DATA), "division by zero"),
        (lambda: traso.evaluate("net.onnx", *DATA), "load_model"),
    ],
)
def test_what_cannot_work_is_refused(call, words):
    with pytest.raises(InputError, match=words):
        call()
