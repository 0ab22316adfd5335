"""A surrogate changes the backward pass as its formula says, and the forward pass not at all."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tests.models import Wrapped
from traso.data.images import Images
from traso.models.builtin import ARCHITECTURES
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.surrogate import Surrogate
from traso.seeds import seeded

PIXELS = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
OPERATIONS = [
    *(F.relu, F.relu6, F.elu, F.gelu, F.silu, F.leaky_relu, F.hardtanh, F.hardswish, torch.tanh, torch.sigmoid),
    *(torch.abs, torch.sign, torch.round, torch.Tensor.floor_, torch.Tensor.relu_, torch.Tensor.detach),
    nn.SiLU(inplace=True),
    nn.Threshold(0.1, -1.0, inplace=True),
    nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    nn.MaxPool2d(2, dilation=2),
    nn.AdaptiveMaxPool2d((2, 3)),
    lambda z: F.max_pool2d(z, 2, return_indices=True)[0],
    lambda z: z.amax((2, 3), keepdim=True),
    lambda z: z.max(1, True)[0],
    lambda z: z / z.max().abs().clamp_min(1),
    lambda z: torch.max(z, torch.zeros(())),
    lambda z: torch.maximum(z, -z),
    lambda z: z.clamp(min=-0.5),
    lambda z: z.softmax(1).clamp_min(1e-9).log(),
    lambda z: z.masked_fill(torch.arange(z.shape[3]) == 1, -torch.inf).softmax(3),
    lambda z: z.log_softmax(1).logsumexp(2, keepdim=True),
    lambda z: z * (z > 0),
    lambda z: (z > 0.2).float() - (z < -0.2).type_as(z),
    lambda z: z.where(z.gt(0), 0.1 * z),
    lambda z: z // 0.25,
    lambda z: (z * 9).long() / 9,
    lambda z: torch.from_numpy(z.detach().numpy() * 2),
]


def gradient(operation, surrogate, values):
    values = values.clone().requires_grad_()
    return torch.autograd.grad(surrogate.run(Wrapped(nn.Identity(), operation), values).sum(), values)[0]


@given(st.sampled_from(OPERATIONS), st.sampled_from(OPERATIONS[:16]), st.floats(0, 3), st.booleans())
def test_the_forward_pass_is_exact_and_the_gradient_finite(first, second, temperature, finite):
    model = Wrapped(nn.Identity(), lambda x: first(4 * x - 2) * 1, lambda z: second(z).flatten(1))
    images = PIXELS.clone().requires_grad_()
    outputs = Surrogate(bpda=True, finite=finite, temperature=round(temperature, 2)).run(model, images)
    assert torch.equal(outputs, model(PIXELS))
    assert torch.autograd.grad(outputs.square().sum(), images)[0].isfinite().all()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation_passes_a_gradient(operation):
    found = gradient(lambda x: operation(4 * x - 2) ** 2, Surrogate(bpda=True, temperature=0.5), PIXELS)
    assert found.isfinite().all()
    assert found.any()


def in_place(z):
    z = z.clone()
    z.relu_()
    return z


@pytest.mark.parametrize(
    "relu",
    [F.relu, in_place, lambda z: z * (z > 0), lambda z: (z >= 0).float() * z, lambda z: torch.where(z > 0, z, 0)],
)
def test_a_relu_has_the_slope_of_a_sigmoid_whose_width_is_each_images_own(relu):
    values = torch.tensor([[-3.0, 1.0], [-30.0, 10.0]])
    expected = torch.tensor([-3.0, 1.0]).div(0.5 * 2).sigmoid().expand(2, 2)
    assert torch.allclose(gradient(relu, Surrogate(bpda=True, temperature=0.5), values), expected)


def test_a_saturated_function_has_the_slope_of_a_secant():
    values = torch.tensor([[-3.0, 1.0]])
    assert gradient(F.hardtanh, Surrogate(temperature=1.0), values).tolist() == [[0.25, 0.25]]


def test_max_pooling_shares_its_gradient_as_a_softmax_does():
    values = torch.tensor([[[[1.0, 2.0], [3.0, 2.0]]]])
    expected = (values.flatten() / (0.5 * 2)).softmax(0)
    assert torch.allclose(gradient(nn.MaxPool2d(2), Surrogate(temperature=0.5), values).flatten(), expected)


def test_a_saturated_softmax_has_the_gradient_of_a_cooler_one_and_can_be_softened_alone():
    values, only = torch.tensor([[-200.0, 200.0]]), Surrogate(temperature=1.0, softmax_only=True)
    p = torch.tensor(400 / 201).sigmoid()
    assert torch.allclose(gradient(lambda z: z.softmax(1)[:, 1], only, values), p * (1 - p) * torch.tensor([-1, 1]))
    assert gradient(F.relu, only, values).tolist() == [[0, 1]]


def test_a_threshold_has_a_slope_whose_area_is_its_height():
    values = torch.linspace(-1, 1, 2001)[None]
    for step, height in ((lambda z: (z > 0).float(), 1), (lambda z: (z <= 0).float(), -1), (torch.sign, 2)):
        assert gradient(step, Surrogate(bpda=True), values).sum() / 1000 == pytest.approx(height, rel=0.01)


@pytest.mark.parametrize("name", ["small-cnn", "resnet20", "densenet-bc-40"])
def test_a_sound_model_keeps_its_own_gradients(name):
    with seeded(0):
        runtime = Runtime(ARCHITECTURES[name](), Images.of(PIXELS), RuntimeOptions("cpu"))
    runtime.model.passes.clear()
    assert not runtime.gradients.surrogate
    assert runtime.gradients.usable
    assert runtime.model.passes == {"forward": 5, "backward": 1}


def test_a_sigmoid_that_is_only_a_gate_is_not_taken_for_the_models_end():
    gated = Wrapped(nn.Flatten(), after=lambda x: x[:, :2] * x[:, 2:4].sigmoid())
    assert not Runtime(gated, Images.of(PIXELS)).gradients.surrogate


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        with seeded(0):
            self.open, self.hidden = nn.Linear(192, 5), nn.Linear(192, 5)

    def forward(self, images):
        with torch.no_grad():
            hidden = self.hidden(images.flatten(1))
        return self.open(images.flatten(1)) + hidden


def test_a_path_without_gradients_is_found_beside_one_that_has_them():
    model = TwoPaths()
    found = Runtime(model, Images.of(PIXELS)).gradient(PIXELS, lambda z, _: z[:, 0])[1]
    assert torch.allclose(found[0].flatten().cpu(), model.open.weight[0] + model.hidden.weight[0], atol=1e-6)
