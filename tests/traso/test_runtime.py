from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.models import Wrapped
from traso import InputError
from traso.attacks.methods import plan_attacks
from traso.attacks.verify import Block
from traso.data.images import Images
from traso.models.builtin import ARCHITECTURES
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.devices import choose_device
from traso.runtime.training import TrainingRuntime
from traso.seeds import seeded
from traso.threats import STANDARD
from traso.torch_internals.settings import true_float32

PIXELS = torch.rand(9, 3, 12, 12, generator=torch.Generator().manual_seed(0))
IMAGES = Images.of(PIXELS, torch.zeros(9, dtype=torch.long))
BFLOAT16 = RuntimeOptions("cpu", "bfloat16", batch_size=4)


def used(make):
    """A model whose BatchNorm statistics are not the initial ones."""
    with seeded(0), torch.no_grad():
        model = make()
        for _ in range(30):
            model(PIXELS)
    return model.eval()


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.head, self.body = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(400, 5), body

    def forward(self, x):
        return self.head(self.body(self, x))


@pytest.mark.parametrize(
    ("body", "tuning"),
    [
        (lambda m, x: m.norm(m.conv(x)).flatten(1), "float32, channels-last, BatchNorm folded"),
        (lambda m, x: m.norm(m.conv(x)).view(x.size(0), -1), "float32, BatchNorm folded"),
        (lambda m, x: m.norm(m.conv(x if x.sum() > 0 else -x)).flatten(1), "float32, channels-last"),
        (lambda m, x: (m.norm(y := m.conv(x)) + y).flatten(1), "float32, channels-last"),
        (lambda m, x: (m.norm(m.conv(x)) + m.conv(1 - x)).flatten(1), "float32, channels-last"),
        (lambda m, x: m.norm(m.conv(x)).flatten(1) * m.conv.weight.norm(), "float32"),
        (lambda m, x: m.norm(m.conv(x.sub_(0.5))).flatten(1), "float32, channels-last, BatchNorm folded"),
    ],
)
def test_only_what_keeps_the_answer_is_applied(body, tuning):
    model, pixels = used(lambda: Wrapped(Custom(body), torch.clone).train()).model, PIXELS.clone()
    runtime = Runtime(model, IMAGES, RuntimeOptions("cpu"))
    assert str(runtime.model.exact.tuning).startswith(tuning)
    assert ("folded" in str(runtime.model.exact.tuning)) == ("folded" in tuning)
    assert torch.allclose(runtime.logits(pixels), model(PIXELS.clone()), atol=1e-5)
    assert torch.equal(pixels, PIXELS)


@pytest.mark.parametrize("name", ["resnet20", "densenet-bc-40"])
def test_bfloat16_searches_and_float32_judges(name):
    model = used(ARCHITECTURES[name])
    runtime, pixels = Runtime(model, IMAGES, BFLOAT16), PIXELS.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(pixels)[:, 0].sum(), pixels)
    assert runtime.model.fast.tuning.bfloat16
    assert (
        torch.cosine_similarity(runtime.gradient(PIXELS, lambda z, _: z[:, 0])[1].flatten(), expected.flatten(), 0)
        > 0.9
    )
    with torch.autocast("cpu"):
        verdict = runtime.logits(PIXELS)
    assert torch.allclose(verdict, model(PIXELS), atol=1e-4)


@pytest.mark.parametrize("fragile", [lambda y: y + 300 - 300, lambda y: y + float(y.detach().numpy().mean() * 0)])
def test_a_model_that_changes_or_fails_in_bfloat16_runs_in_float32(fragile):
    runtime = Runtime(used(lambda: Custom(lambda m, x: fragile(m.conv(x)).flatten(1))), IMAGES, BFLOAT16)
    assert runtime.model.fast is runtime.model.exact


def test_twins_follow_the_trained_weights():
    runtime = Runtime(used(ARCHITECTURES["small-cnn"]), IMAGES, BFLOAT16)
    model = TrainingRuntime(runtime).trainable()
    TrainingRuntime(runtime).forward(model, PIXELS * 2).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    TrainingRuntime(runtime).load(model)
    expected = model.eval()(PIXELS)
    assert torch.allclose(runtime.logits(PIXELS), expected, atol=1e-4)
    assert torch.allclose(runtime.logits(PIXELS, exact=False), expected, atol=0.05 * expected.abs().max().item())


@pytest.mark.parametrize(("factor", "kept"), [(1, True), (2, False)])
def test_a_compiled_model_is_used_only_if_it_agrees(monkeypatch, factor, kept):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda model, **_: lambda x: calls.append(len(x)) or factor * model(x))
    runtime = Runtime(used(ARCHITECTURES["small-cnn"]), IMAGES, RuntimeOptions("cpu", batch_size=4))
    runtime.expect(100)
    assert not calls
    runtime.expect(1e15)
    calls.clear()
    runtime.gradient(PIXELS, lambda z, _: z[:, 0])
    assert calls == [4, 4] * kept


def test_costs_and_passes_are_counted():
    runtime = Runtime(Custom(lambda m, x: m.conv(x).flatten(1)), IMAGES, RuntimeOptions("cpu"))
    assert runtime.cost.multiply_adds == 400 * 27 + 400 * 5
    assert runtime.gradients.usable
    runtime.model.passes.clear()
    runtime.gradient(PIXELS, lambda z, _: z[:, 0])
    assert runtime.model.passes == {"forward": 9, "backward": 9}


def test_tf32_is_off_for_verdicts_and_then_as_it_was():
    before = torch.backends.cudnn.conv.fp32_precision
    with true_float32(torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


@pytest.mark.parametrize("name", ["cuda:99", "tpu", "cpu:x"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(InputError, match="device"):
        choose_device(name)


@pytest.mark.skipif(choose_device("auto").type == "cpu", reason="needs a GPU")
def test_a_gpu_gives_the_cpus_verdicts():
    model = used(ARCHITECTURES["resnet20"])
    runtime = Runtime(model, IMAGES)
    assert torch.allclose(runtime.logits(PIXELS.to(runtime.device)).cpu(), model(PIXELS), atol=1e-4)


def test_a_pruned_model_keeps_its_answer():
    model = used(ARCHITECTURES["small-cnn"])
    prune.l1_unstructured(model[0], "weight", 0.5)
    assert torch.allclose(Runtime(model, IMAGES, BFLOAT16).logits(PIXELS), model(PIXELS), atol=1e-4)


def test_float32_holds_in_the_backward_pass_too(request):
    seen, switch = set(), torch.backends.mkldnn.matmul

    def watched(logits):
        if logits.requires_grad:
            logits.register_hook(lambda _: seen.add(switch.fp32_precision))
        return logits

    model, options = Wrapped(used(ARCHITECTURES["small-cnn"]), after=watched), RuntimeOptions("cpu", "float32")
    runtime = Runtime(model, IMAGES, options)
    assert runtime.gradients.usable
    seen.clear()
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "bf16"
    runtime.gradient(PIXELS, lambda z, _: z[:, 0])
    for attack in plan_attacks(["deepfool", "torchattacks:FGSM"], [STANDARD]):
        Block.of(runtime, IMAGES).attack(attack, 0, stop_early=False)
    assert (seen, switch.fp32_precision) == ({"ieee"}, "bf16")
