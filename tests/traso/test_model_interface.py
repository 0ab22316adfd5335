"""Steps on a model that is no module, and on one that runs without torch's private operators."""

import pytest
import torch
from torch import nn

import traso
from tests.models import Linear
from traso import InputError
from traso.data.images import Images
from traso.models.builtin import small_cnn
from traso.runtime import Runtime
from traso.runtime.cost import Cost
from traso.runtime.model import Model
from traso.seeds import seeded

LINEAR = Linear(count=12)


class InNumPy(Model):
    classes, cost, batch_size = 4, Cost(432, 108, 108, 108, 432), 5

    def __init__(self, access="scores", is_random=False):
        self.access, self.is_random = access, is_random

    def answer(self, images, *, exact):
        assert len(images) <= self.batch_size
        logits = (images.flatten(1).numpy() - 0.5) @ LINEAR.weight.numpy().T
        return torch.from_numpy(logits.argmax(1) if self.access == "labels" else logits)


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_a_model_without_gradients_is_judged_and_queried(access):
    eps = 3 * LINEAR.middle_budget("linf")
    result = traso.evaluate(InNumPy(access), LINEAR.images, LINEAR.labels, eps=eps, queries=100)
    robust = result.robust(result.budget)
    assert result.clean_accuracy.count == 12
    assert robust[LINEAR.radius("linf") > eps].all()
    assert robust.sum() < 12
    with pytest.raises(InputError, match="gradients"):
        traso.attack(InNumPy(access), LINEAR.images, LINEAR.labels, "pgd")


def test_what_needs_layers_or_one_answer_is_refused():
    with pytest.raises(InputError, match="random"):
        Runtime(InNumPy(is_random=True), Images.of(LINEAR.images))
    with pytest.raises(InputError, match="layers"):
        _ = Runtime(InNumPy(), Images.of(LINEAR.images)).torch_model


def test_without_private_operators_training_gives_the_same_weights(digits_test, monkeypatch):
    with seeded(0):
        model = small_cnn(in_chans=1)
    data, trained = (digits_test[:64].read(), digits_test.labels[:64]), []
    how = {"method": "standard", "epochs": 2, "batch_size": 16, "awp": 0.01, "weight_averaging": True, "eps": 0}
    for switch in ("", "1"):
        monkeypatch.setenv("TRASO_NO_PRIVATE_OPS", switch)
        if switch:
            monkeypatch.setattr(torch, "_foreach_sub", pytest.fail)
        trained.append(
            nn.utils.parameters_to_vector(traso.train(model, *data, checkpoint="final", **how).model.parameters())
        )
    assert not Runtime(model, digits_test).torch_model.exact.tuning.kernels
    assert torch.allclose(*trained, atol=1e-4)


def test_a_private_operator_that_fails_is_named_in_the_log(digits_model, digits_test, monkeypatch, caplog):
    caplog.set_level("INFO", "traso")
    monkeypatch.setattr("traso.runtime.torch_model.has_kernels", lambda device: True)
    monkeypatch.setattr("traso.torch_internals.kernels._Convolution.forward", lambda *_: 1 / 0)
    images = digits_test[:9].read()
    assert torch.allclose(Runtime(digits_model, digits_test).logits(images), digits_model(images), atol=1e-4)
    assert "runs without them" in caplog.text
