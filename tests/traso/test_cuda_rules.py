"""What must hold on CUDA, checked on the CPU with stand-ins for its graphs and its switches."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import traso
from tests.models import Linear
from traso.data.images import Images
from traso.evaluation.reliability import differentiates_inside
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.team import Team
from traso.seeds import generator
from traso.training.batches import Batches

CPU = RuntimeOptions("cpu", "float32")


@pytest.mark.parametrize("kind", ["cuda", "mps", "cpu"])
def test_only_cuda_copies_batches_in_the_background(kind, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.Tensor, "to", lambda own, device, non_blocking=False: asked.append(non_blocking) or own)
    monkeypatch.setattr(Images, "fit_in_memory", False)
    linear, runtime = Linear(), SimpleNamespace(device=torch.device(kind), team=Team())
    assert len(list(Batches(Images.of(linear.images, linear.labels), 8, runtime).shuffled(generator(0)))) == 3
    assert sum(asked) == (3 if kind == "cuda" else 0)


@pytest.mark.parametrize("settings", [{"method": "traso"}, {"method": "trades", "awp": 0.01}, {"method": "rift"}])
def test_float32_covers_every_backward_pass_of_training(settings, monkeypatch):
    """The CPU's switches become cuDNN's, which is at TF32 unless traso turns that off."""
    for name in ("_get_fp32_precision_getter", "_set_fp32_precision_setter"):
        monkeypatch.setattr(torch._C, name, partial(on_cuda, getattr(torch._C, name)))
    monkeypatch.setattr("traso.runtime.isolation.true_float32", lambda device: torch.enable_grad())
    seen = []

    def watch(layer, inputs, logits):
        if logits.requires_grad and layer.weight.requires_grad:
            logits.register_hook(lambda gradient: seen.append(torch.backends.cudnn.conv.fp32_precision))

    linear = Linear()
    linear.model[1].register_forward_hook(watch)
    traso.train(linear.model, linear.images, linear.labels, epochs=2, batch_size=8, eps=0.3, options=CPU, **settings)
    assert len(seen) >= 4
    assert set(seen) == {"ieee"}
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def on_cuda(function, backend, *rest):
    return function("cuda" if backend == "mkldnn" else backend, *rest)


class Purifying(nn.Module):
    @torch.enable_grad()
    def forward(self, images):
        copy = images.detach().requires_grad_()
        return images - 1e-3 * torch.autograd.grad(copy.square().sum(), copy)[0]


@pytest.mark.parametrize(("defence", "expected"), [(Purifying(), True), (nn.Identity(), False)])
def test_inner_gradients_are_found_though_passes_are_replayed(defence, expected, monkeypatch):
    linear = Linear()
    runtime = Runtime(nn.Sequential(defence, linear.model), Images.of(linear.images, linear.labels), CPU)
    recorded = runtime.logits(linear.images)
    # A replay gives the logits, and runs none of the model's Python.
    monkeypatch.setattr("traso.runtime.passes.Passes.logits", lambda passes, images: recorded[: len(images)])
    assert differentiates_inside(runtime, linear.images) == expected
