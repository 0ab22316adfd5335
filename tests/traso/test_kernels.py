import copy
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from traso.data.images import Images
from traso.runtime import Runtime, RuntimeOptions
from traso.torch_internals.kernels import has_kernels, use_kernels
from traso.torch_internals.settings import has_native_bfloat16

pytestmark = pytest.mark.skipif(not has_kernels(torch.device("cpu")), reason="needs an x86 processor")


def outputs_and_gradients(layer, x):
    x = x.clone().requires_grad_()
    output = layer(x).relu_()
    slope = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, torch.autograd.grad(output, x, slope)[0]


def assert_same_as_torch_s(layer, x):
    use_kernels(fast := copy.deepcopy(layer.requires_grad_(False)))
    assert type(fast) is not type(layer)
    for _ in range(2):
        torch.testing.assert_close(
            outputs_and_gradients(fast, x), outputs_and_gradients(layer, x), atol=1e-4, rtol=1e-4
        )
        # As in training, where the weights are loaded again at every step.
        fast.weight.copy_(layer.weight.neg_())
        use_kernels(fast)


@pytest.mark.parametrize("least_work", [0, torch.inf], ids=["large", "tiny"])
@given(*(st.integers(*each) for each in ((1, 5), (1, 8), (1, 5), (0, 7), (9, 30), (9, 30))))
def test_a_convolution_of_any_shape(least_work, channels, size, stride, padding, height, width):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, 5, size, stride, padding % size, bias=height % 2 == 0)
    with patch("traso.torch_internals.kernels._LEAST_WORK", least_work):
        assert_same_as_torch_s(layer.to(memory_format=torch.channels_last), torch.rand(5, channels, height, width))


@pytest.mark.parametrize("shape", [(1, 256), (7, 256), (2, 9, 256), (2, 3, 3, 256), (256,)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_on_any_shape(shape, bias):
    torch.manual_seed(0)
    assert_same_as_torch_s(nn.Linear(256, 130, bias), torch.rand(shape[::-1]).permute(*range(len(shape))[::-1]))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_runtime_does_not_fall_back_on_this_release_of_torch(precision):
    if precision == "bfloat16" and not has_native_bfloat16(torch.device("cpu")):
        pytest.skip("needs native bfloat16")
    model = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.Tanh(), nn.Conv2d(16, 4, 1), nn.Flatten(), nn.Linear(256, 200))
    images = torch.rand(32, 3, 32, 32, requires_grad=True)
    twin = Runtime(model, Images.of(images.detach()), RuntimeOptions("cpu", precision)).module(exact=False)
    assert twin.tuning.bfloat16 == (precision == "bfloat16")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        twin(images).sum().backward()
    called = {event.name for event in profile.events()}
    assert {"mkldnn::_linear_pointwise", "_ThroughBlocksBackward"} <= called
    assert precision == "bfloat16" or "aten::thnn_conv2d" in called


def test_layers_that_were_patched_by_hand_are_left_as_they_are():
    strided, grey = nn.Conv2d(3, 4, 3, 2), nn.Conv2d(3, 4, 3)
    strided.stride, grey.weight = 1, nn.Parameter(grey.weight.sum(1, keepdim=True))
    use_kernels(nn.Sequential(strided, grey))
    assert type(strided) is type(grey) is nn.Conv2d


@pytest.mark.parametrize("least_work", [0, torch.inf], ids=["large", "tiny"])
def test_second_derivatives_copies_and_torch_func_still_work(monkeypatch, least_work):
    monkeypatch.setattr("traso.torch_internals.kernels._LEAST_WORK", least_work)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten(), nn.Tanh(), nn.Linear(256, 200), nn.Tanh())
    use_kernels(fast := copy.deepcopy(plain.requires_grad_(False)))
    x = torch.rand(4, 3, 32, 32, requires_grad=True)

    def derivatives(model):
        (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        other = copy.deepcopy(model)
        again = torch.func.grad(lambda images: other(images).sum())(x)
        return again, torch.autograd.grad(first.square().sum(), x)[0]

    torch.testing.assert_close(derivatives(fast), derivatives(plain), atol=1e-4, rtol=1e-4)
