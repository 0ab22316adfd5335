"""A GPU against the CPU, and replayed steps against plain ones."""

import random

import pytest
import torch
from torch import nn

import traso
from tests.detecting import calibrated, report_part
from tests.models import Wrapped
from traso.attacks.losses import log_odds
from traso.attacks.task import Task
from traso.data.images import Images
from traso.detect.detection import detect
from traso.detect.detectors.methods import METHODS as DETECTION_METHODS
from traso.detect.evaluation.adaptive import adaptive
from traso.models.builtin import ARCHITECTURES
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.graphs import Recorder, Replayed
from traso.seeds import generator, seeded
from traso.threats import L2, Linf
from traso.training.fresh import fresh_model
from traso.training.methods import METHODS, make_recipe
from traso.training.rift import start_training
from traso.training.validation import training_images

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CPU, GPU = RuntimeOptions("cpu", "float32"), RuntimeOptions("cuda", "float32")


@pytest.fixture
def replays(monkeypatch):
    made, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: made.append(1) or replay(graph))
    return made


def test_padded_and_replayed_passes_give_the_cpus_logits_and_gradients(replays):
    with seeded(0):
        model = ARCHITECTURES["resnet20"]()
    pixels, labels = torch.rand(60, 3, 16, 16, generator=generator(0)), torch.arange(60) % 10
    cpu, gpu = (Runtime(model, Images.of(pixels, labels), options) for options in (CPU, GPU))
    for count in [*range(1, 60, 2), 5, 40, 20]:
        images, own = pixels[-count:], labels[-count:]
        logits, gradient = cpu.gradient(images, lambda z, rows, own=own: log_odds(z, own[rows]))
        found = gpu.gradient(images.cuda(), lambda z, rows, own=own: log_odds(z, own.cuda()[rows]))
        assert torch.allclose(gpu.logits(images.cuda()).cpu(), logits, atol=1e-5)
        assert torch.allclose(found[0].cpu(), logits, atol=1e-5)
        assert (found[1].cpu() - gradient).norm() < 0.01 * gradient.norm()
    assert replays


@pytest.mark.parametrize("attack", ["fgsm", "pgd-20", "apgd", "cw", "deepfool", "ensemble"])
def test_attacks_leave_the_cpus_accuracy(attack, digits_model, digits_test):
    cpu, gpu = (
        traso.evaluate(digits_model, digits_test.read(), digits_test.labels, attack, eps=0.1, options=options)
        for options in (CPU, RuntimeOptions("cuda"))
    )
    assert gpu.clean_accuracy == cpu.clean_accuracy
    assert gpu.robust_accuracy.value == pytest.approx(cpu.robust_accuracy.value, abs=0.01)


@pytest.mark.parametrize(
    ("method", "settings"),
    [(method, {}) for method in METHODS]
    + [("pgd-at", {"awp": 0.01, "weight_averaging": True, "label_smoothing": 0.1, "budget": L2(0.5)})],
)
def test_replayed_training_equals_plain_training(method, settings, digits, replays, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, _ = fresh_model("small-cnn", digits, None, seed=0)
    recipe = make_recipe(method, **{"budget": Linf(0.1), "epochs": 2, "lr": 0.02} | settings)
    weights = []
    for graphs in (False, None):
        options = RuntimeOptions("cuda", "bfloat16", compile=graphs)
        training = start_training(model, *training_images(model, digits), recipe, options=options)
        list(training)
        assert bool(replays) == (graphs is None)
        weights.append(training.checkpoints["final"].weights["network.3.weight"] - model.network[3].weight)
    assert (weights[0] - weights[1]).norm() <= 0.02 * weights[0].norm()


@pytest.mark.parametrize(
    "in_python", [lambda x: x + float(x.sum() > 0), lambda x: x + random.random(), lambda x: x + float(torch.rand(()))]
)
def test_a_model_that_needs_python_is_not_replayed(in_python, replays):
    model, pixels = Wrapped(nn.Identity(), after=in_python), torch.ones(4, device="cuda")
    function = Replayed(Recorder(pixels.device, model, wanted=True), model)
    assert len({float(function(pixels * sign)[0] - sign) for sign in (1, 1, 1, 1, -1)}) > 1
    assert not replays


def test_a_model_that_rebinds_a_tensor_is_not_replayed(replays):
    model = Wrapped(nn.Identity(), after=lambda x: setattr(model, "total", model.total + x) or model.total)
    model.register_buffer("total", torch.zeros(1, device="cuda"))
    function = Replayed(Recorder(model.total.device, model, wanted=True), model)
    assert [float(function(torch.ones(1, device="cuda"))) for _ in range(5)] == [1, 2, 3, 4, 5]
    assert not replays


@pytest.mark.parametrize("method", DETECTION_METHODS)
def test_a_detector_that_is_made_on_a_gpu_gives_the_same_verdicts_on_the_cpu(method, digits_model, digits_test):
    cpu, gpu = (Runtime(digits_model, digits_test, options) for options in (CPU, GPU))
    detector, report = calibrated(gpu, digits_test, method).detector(), report_part(digits_test)
    assert (detect(cpu, detector, report).side != detect(gpu, detector, report).side).sum() <= 1
    task = Task(gpu, report[:8].read("cuda"), report.labels[:8].cuda(), Linf(0.3))
    assert detector.thresholds.flags(detector.scores(gpu, adaptive(detector, task, steps=20))).sum() <= 4
