"""A model that hides its gradients, or dresses up its output, must not look more robust than its plain twin."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.transforms.functional import to_pil_image, to_tensor

import traso
from tests.models import Linear, Wrapped, robust_by_closed_form
from traso import InputError
from traso.models.copying import copy_model
from traso.seeds import seeded

EPS = 0.1
Output = namedtuple("Output", ["features", "logits"])


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


class NoGrad(Wrapped):
    @torch.no_grad()
    def forward(self, images):
        return self.model(images)


class HalfBlind(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * (torch.arange(8) < 4))


class Inference(Wrapped):
    @torch.inference_mode()
    def forward(self, images):
        return self.model(images)


class Checkpointed(Wrapped):
    def forward(self, images):
        return checkpoint(self.model, images, use_reentrant=False)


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
    "inference mode": Inference,
    "half a backward pass": lambda m: Wrapped(m, HalfBlind.apply),
    "checkpointed": lambda m: Checkpointed(Wrapped(m, lambda x: (x * 255).round() / 255)),
    "data": lambda m: Wrapped(m, lambda x: x.data),
    "bytes": lambda m: Wrapped(m, lambda x: (x * 255 + 0.5).to(torch.uint8) / 255),
    "a table": lambda m: Wrapped(m, lambda x: torch.linspace(0, 1, 256)[(x * 255).round().long()]),
    "through Pillow": lambda m: Wrapped(m, lambda x: torch.stack([to_tensor(to_pil_image(own)) for own in x + 0.001])),
    "features through numpy": lambda m: with_inner(m, lambda x: torch.from_numpy(x.detach().numpy() * 1)),
    "rounded features": lambda m: with_inner(m, lambda x: (x * 256).round() / 256),
    "shattered": lambda m: Wrapped(m, lambda x: x + 0.002 * torch.sin(20000 * x)),
    "reversed": lambda m: Wrapped(m, Reversed.apply),
}
HOPELESS = {
    "reversed features": lambda m: with_inner(m, Reversed.apply),
    "through a list": lambda m: Wrapped(m, after=lambda z: torch.tensor(z.tolist())),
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
    assert list(result.findings) == ["bypassed"]
    assert result.reliable


@pytest.mark.parametrize("method", ["pgd", "apgd-10", "torchattacks:PGD"])
@pytest.mark.parametrize("name", REPAIRABLE)
def test_other_attacks_go_around_it_too(name, method, digits_model, sample):
    plain, masked = (
        int(traso.attack(model, *sample, method, eps=EPS)["success"].sum())
        for model in (digits_model, REPAIRABLE[name](digits_model))
    )
    assert plain > 5
    assert abs(masked - plain) <= 2


@pytest.mark.parametrize("squash", [torch.sigmoid, torch.tanh, lambda z: (40 * z).softmax(1)])
def test_a_saturated_output_leaves_an_attack_its_direction(squash, digits_model, sample):
    scale = 1 if squash in (torch.sigmoid, torch.tanh) else 40
    plain, squashed = (
        traso.attack(Wrapped(digits_model, after=after), *sample, "fgsm", eps=EPS)["images"]
        for after in (lambda z: scale * z, squash)
    )
    assert (plain == squashed).float().mean() > 0.99


def test_a_model_that_cannot_be_softened_is_marked(digits_model, sample, monkeypatch):
    monkeypatch.setattr("traso.runtime.softening.Softening.run", lambda *_: 1 / 0)
    assert list(traso.evaluate(digits_model, *sample, eps=EPS).findings) == ["not_softened"]


def test_a_confident_single_sigmoid_is_attacked_as_its_logit_is():
    linear = Linear(classes=2)
    model, eps = Wrapped(linear.model, after=lambda z: (1000 * z.diff()).sigmoid()), linear.middle_budget("linf")
    found = traso.attack(model, linear.images, linear.labels, "fgsm", eps=eps)
    assert torch.equal(found["success"], linear.radius("linf") < eps)


def test_a_deep_new_network_whose_outputs_hardly_move_is_not_refused(digits_test):
    with seeded(0):
        layers = [(nn.Conv2d(8 if n else 1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for n in range(18)]
        model = nn.Sequential(*(layer for block in layers for layer in block), nn.Flatten(), nn.Linear(512, 10))
    assert len(traso.train(model, digits_test[:100].read(), digits_test.labels[:100], epochs=1).history) == 1


@pytest.mark.parametrize("method", ["cw", "deepfool"])
def test_unbounded_attacks_go_around_it(method, digits_model, sample):
    plain, masked = (traso.attack(model, *sample, method) for model in (digits_model, NoGrad(digits_model)))
    assert torch.equal(masked["success"], plain["success"])
    assert torch.allclose(masked["distance"], plain["distance"], atol=0.01)


@pytest.mark.parametrize("name", HOPELESS)
def test_where_no_gradient_can_be_had_queries_go_on_and_the_figure_is_marked(name, digits_model, sample, truth):
    result = traso.evaluate(HOPELESS[name](digits_model), *sample, eps=EPS)
    assert abs(result.robust_accuracy.count - truth) <= 1
    assert "masked" in result.findings
    assert not result.reliable
    assert "masked" in traso.evaluate(HOPELESS[name](digits_model), *sample, "pgd", eps=EPS).findings


@pytest.mark.parametrize("name", HOPELESS)
def test_where_no_gradient_can_be_had_attack_refuses_and_its_remedy_works(name, digits_model, sample):
    model, few = HOPELESS[name](digits_model), [part[:12] for part in sample]
    with pytest.raises(InputError, match=r"hides its gradients.*ensemble or square"):
        traso.attack(model, *few, eps=0.3)
    for method in ("ensemble", "square"):
        found = traso.attack(model, *few, method, eps=0.3)
        assert torch.equal(found["success"], found["attempted"])


def test_calibration_learns_from_the_examples_of_the_plain_twin(digits_model, digits_test):
    images = (digits_test.read() * 255).round() / 255
    plain, masked = (traso.calibrate(model, images, eps=EPS) for model in (digits_model, NoGrad(digits_model)))
    assert str(masked.detector.fitted) == str(plain.detector.fitted)
    sizes = [{name: len(own) for name, own in g.detector.fitted.fit_scores.items()} for g in (plain, masked)]
    assert sizes[1] == pytest.approx(sizes[0], abs=2)


def test_calibration_without_gradients_is_refused_and_its_remedy_works(digits_model, digits_test):
    model = HOPELESS["through a list"](digits_model)
    with pytest.raises(InputError, match=r"hides its gradients.*translate:2"):
        traso.calibrate(model, digits_test.read(), method="fused")
    assert traso.calibrate(model, digits_test.read(), method="dual", transform="translate:2").detector.thresholds.upper


@pytest.mark.parametrize("method", ["pgd-at", "traso"])
def test_training_goes_around_rounding_and_ends_with_the_exact_figure(method, digits_test):
    images, labels, eps = (digits_test.read() * 255).round() / 255, digits_test.labels, 26 / 255
    with seeded(0):
        network = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    how = {"validation": (images[700:], labels[700:]), "eps": eps, "epochs": 6, "augment": False, "method": method}
    plain, rounding = (
        traso.train(Wrapped(network, before), images[:700], labels[:700], batch_size=32, **how)
        for before in (lambda x: x, lambda x: (x * 255).round() / 255)
    )
    exact = robust_by_closed_form(rounding.model.model[1], images[700:], labels[700:], eps).double().mean()
    assert rounding.metrics["val/robust_accuracy"] == exact
    assert exact > 0.3
    assert abs(exact - plain.metrics["val/robust_accuracy"]) < 0.05
    assert rounding.metrics["val/reliable"]


@pytest.mark.parametrize(
    ("mask", "words"), [(NoGrad, "No gradient reaches"), (HOPELESS["reversed features"], "hides its gradients")]
)
def test_training_that_could_not_work_is_refused(mask, words, digits_model, digits_test):
    with pytest.raises(InputError, match=words):
        traso.train(mask(digits_model), digits_test.read(), digits_test.labels, epochs=1)


def test_a_model_whose_last_layer_starts_at_zero_can_be_trained(digits_test):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    nn.init.zeros_(model[1].weight)
    trained = traso.train(model, digits_test.read(), digits_test.labels, epochs=4, augment=False, batch_size=32)
    assert trained.metrics["val/robust_accuracy"] > 0.5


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
    assert ("The model " in caplog.text) == name.startswith("prob")


@pytest.mark.parametrize("after", [lambda z: z.diff(), lambda z: z.diff()[:, 0], lambda z: z.diff().sigmoid()])
def test_a_single_score_is_two_classes(after):
    linear = Linear(classes=2)
    eps = linear.middle_budget("linf")
    result = traso.evaluate(Wrapped(linear.model, after=after), linear.images, linear.labels, eps=eps)
    assert torch.equal(result.robust(result.budget), linear.radius("linf") > eps)


def test_a_random_model_is_refused(digits_model, sample):
    with pytest.raises(InputError, match="random"):
        traso.evaluate(Wrapped(digits_model, lambda x: x + 0.01 * torch.randn_like(x)), *sample)


@pytest.mark.parametrize("method", ["pgd", "ensemble"])
def test_gradients_inside_the_forward_pass_are_named(method, digits_model, sample, truth):
    result = traso.evaluate(Purifying(digits_model), *sample, method, eps=EPS)
    assert abs(result.robust_accuracy.count - truth) <= 3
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
