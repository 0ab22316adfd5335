"""A model that hides its gradients, or dresses up its output, must not look more robust than its plain twin."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import traso
from tests.models import Linear, Wrapped
from traso import InputError
from traso.runtime.copying import copy_model

EPS = 0.1
Output = namedtuple("Output", ["features", "logits"])


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


class NoGrad(Wrapped):
    @torch.no_grad()
    def forward(self, images):
        return self.model(images)


class Purifying(Wrapped):
    def forward(self, images):
        with torch.enable_grad():
            copy = images.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.model(copy).amax(1).sum(), copy)
        return self.model(images + 1e-3 * gradient.sign())


def with_inner(model, step):
    model = copy_model(model)
    model.network.insert(3, Wrapped(nn.Identity(), step))
    return model


REPAIRABLE = {
    "detached input": lambda m: Wrapped(m, torch.Tensor.detach),
    "detached output": lambda m: Wrapped(m, after=torch.Tensor.detach),
    "no_grad": NoGrad,
    "rounded input": lambda m: Wrapped(m, lambda x: (x * 255).round() / 255),
    "through numpy": lambda m: Wrapped(m, lambda x: torch.from_numpy(np.round(x.detach().numpy(), 3))),
    "rounded features": lambda m: with_inner(m, lambda x: (x * 256).round() / 256),
    "shattered": lambda m: Wrapped(m, lambda x: x + 0.002 * torch.sin(20000 * x)),
    "reversed": lambda m: Wrapped(m, Reversed.apply),
}
DRESSED = {
    "logits times 1000": lambda z: 1000 * z,
    "logits over 1000": lambda z: z / 1000,
    "probabilities": lambda z: z.softmax(1),
    "log-probabilities": lambda z: z.log_softmax(1),
    "tuple": lambda z: (z, None),
    "object": lambda z: Output(None, z),
    "dict": lambda z: {"logits": z},
}


@pytest.fixture(scope="module")
def sample(digits_test):
    return digits_test[:40].read(), digits_test.labels[:40]


@pytest.fixture(scope="module")
def truth(digits_model, sample):
    result = traso.evaluate(digits_model, *sample, eps=EPS)
    assert result.reliable
    assert 5 < result.robust_accuracy.count < 30
    return result.robust_accuracy.count


@pytest.mark.parametrize("name", REPAIRABLE)
def test_the_ensemble_sees_through_masked_gradients(name, digits_model, sample, truth):
    result = traso.evaluate(REPAIRABLE[name](digits_model), *sample, eps=EPS)
    assert abs(result.robust_accuracy.count - truth) <= 1
    assert "bypassed" in result.findings


@pytest.mark.parametrize("name", REPAIRABLE)
def test_pgd_alone_is_marked_unreliable(name, digits_model, sample, truth):
    result = traso.evaluate(REPAIRABLE[name](digits_model), *sample, "pgd", eps=EPS)
    assert result.robust_accuracy.count > truth
    assert not result.reliable


@pytest.mark.parametrize(
    "mask", [lambda m: with_inner(m, Reversed.apply), lambda m: Wrapped(m, after=lambda z: torch.tensor(z.tolist()))]
)
def test_where_no_gradient_can_be_had_square_goes_on_and_the_figure_is_marked(mask, digits_model, sample, truth):
    result = traso.evaluate(mask(digits_model), *sample, eps=EPS)
    assert abs(result.robust_accuracy.count - truth) <= 1
    assert not result.reliable


@pytest.mark.parametrize("after", [lambda z: (1000 * z).softmax(1), lambda z: (z == z.amax(1, keepdim=True)).float()])
def test_a_model_that_gives_only_its_answer_is_right_or_marked(after, digits_model, sample, truth):
    result = traso.evaluate(Wrapped(digits_model, after=after), *(part[:12] for part in sample), eps=EPS)
    assert not result.reliable


@pytest.mark.parametrize("name", DRESSED)
def test_dressed_up_logits_give_the_plain_figure(name, digits_model, sample, truth, caplog):
    caplog.set_level("INFO", "traso")
    result = traso.evaluate(Wrapped(digits_model, after=DRESSED[name]), *sample, eps=EPS)
    assert result.robust_accuracy.count == truth
    assert result.reliable
    assert ("The model " in caplog.text) != name.startswith("logits")


@pytest.mark.parametrize("after", [lambda z: z.diff(), lambda z: z.diff()[:, 0], lambda z: z.diff().sigmoid()])
def test_a_single_score_is_two_classes(after):
    linear = Linear(classes=2)
    eps = linear.middle_budget("linf")
    result = traso.evaluate(Wrapped(linear.model, after=after), linear.images, linear.labels, eps=eps)
    assert torch.equal(result.robust(result.budget), linear.radius("linf") > eps)


def test_a_random_model_is_refused(digits_model, sample):
    with pytest.raises(InputError, match="random"):
        traso.evaluate(Wrapped(digits_model, lambda x: x + 0.01 * torch.randn_like(x)), *sample)


def test_gradients_inside_the_forward_pass_are_named(digits_model, sample):
    result = traso.evaluate(Purifying(digits_model), *sample, "pgd", eps=EPS)
    assert "inner_gradients" in result.findings
    assert not result.reliable


def test_nan_logits_are_never_correct(digits_model, sample):
    result = traso.evaluate(Wrapped(digits_model, after=lambda z: z * torch.nan), *sample)
    assert result.clean_accuracy.count == result.robust_accuracy.count == 0


def test_classes_ruled_out_by_a_huge_logit_change_nothing(digits_model, sample, truth):
    model = Wrapped(digits_model, after=lambda z: nn.functional.pad(z, (0, 1), value=-1e9))
    result = traso.evaluate(model, *sample, eps=EPS)
    assert (result.robust_accuracy.count, result.findings) == (truth, {})
    assert traso.attack(model, *sample, "cw")["success"].any()


def test_a_dead_model_is_unreliable(digits_model, sample):
    result = traso.evaluate(Wrapped(digits_model, after=lambda z: 0 * z), *sample, eps=EPS)
    assert "one_answer" in result.findings


def test_inference_mode_hides_no_gradient(digits_model, sample, truth):
    with torch.inference_mode():
        result = traso.evaluate(digits_model, sample[0].clone(), sample[1].clone(), eps=EPS)
    assert (result.robust_accuracy.count, result.findings) == (truth, {})


def test_a_budget_below_one_grey_level_leaves_8_bit_images_alone(digits_model, sample):
    result = traso.evaluate(digits_model, (sample[0] * 255).byte(), sample[1], eps=0.5 / 255, quantize=True)
    assert (result.robust_accuracy, result.findings) == (result.clean_accuracy, {})
