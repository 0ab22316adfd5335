"""Every step on a stand-in for an Apple GPU, against the same step on the CPU."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import traso
from tests.models import Wrapped
from tests.stand_in import is_on_device, on_a_mac
from traso.attacks.methods import METHODS as ATTACKS
from traso.data.images import Images
from traso.detect.detectors.layers import run_with_features
from traso.detect.detectors.methods import METHODS as DETECTORS
from traso.models.builtin import ARCHITECTURES, small_cnn
from traso.models.pooling import pool_to_cells
from traso.runtime import Runtime, RuntimeOptions
from traso.seeds import generator, seeded
from traso.training.methods import METHODS as TRAINING

CPU = RuntimeOptions("cpu", "float32")
# Class k has a bright row 2k. No pooling divides nine pixels, or the 270 features.
LABELS = torch.arange(240) % 4
PIXELS = 0.3 + 0.2 * torch.rand(240, 3, 9, 9, generator=generator(0))
PIXELS[torch.arange(240), :, 2 * LABELS] += 0.2
EPS = 0.08


@pytest.fixture(scope="module")
def model():
    with seeded(0):
        layers = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 30, 3, 3), nn.ReLU()]
        network = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(270, 4))
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        for _ in range(30):
            optimizer.zero_grad()
            F.cross_entropy(network(PIXELS), LABELS).backward()
            optimizer.step()
    return network.eval()


@pytest.fixture
def mac():
    with on_a_mac() as device:
        yield
    assert device.operations


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + torch.ones(7),
        lambda x: torch.cat([x, torch.ones(1, 7, 7)]),
        lambda x: torch.ones(7)[x[0, 0] > 0],
        lambda x: x.double(),
        lambda x: x.to(torch.float64),
        lambda x: (2 * x)[0].numpy(),
        lambda x: np.asarray(x),
        lambda x: F.adaptive_avg_pool2d(x, 2),
        lambda x: F.adaptive_avg_pool1d(x, 3),
        lambda x: x.uniform_(generator=torch.Generator()),
        lambda x: nn.Linear(7, 1)(x),
        lambda x: x.cpu().to("mps", non_blocking=True),
    ],
)
def test_the_stand_in_refuses_what_mps_does(operation, mac):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)mps|same device"):
        operation(torch.ones(1, 7, 7, device="mps"))


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (2, 3), (7, 7), (8, 5)])
def test_pooling_has_the_values_and_gradients_of_adaptive_pooling(size, mac):
    maps = torch.rand(2, 3, *size, generator=generator(0), requires_grad=True)
    for cells in [(2, 2), (1, 2), (2, 1)]:
        expected, found = F.adaptive_avg_pool2d(maps, cells), pool_to_cells(maps.to("mps"), *cells).cpu()
        assert torch.equal(pool_to_cells(maps, *cells), expected)
        assert torch.allclose(found, expected)
        assert torch.allclose(*(torch.autograd.grad(pooled.square().sum(), maps)[0] for pooled in (found, expected)))


@pytest.mark.parametrize("name", ["small-cnn", "resnet20", "densenet-bc-40"])
def test_built_in_models_take_28_pixels_and_are_still_folded(name, mac):
    network, pixels = ARCHITECTURES[name](in_chans=1).eval(), torch.rand(2, 1, 28, 28, generator=generator(0))
    runtime = Runtime(network, Images.of(pixels))
    assert torch.allclose(runtime.logits(pixels.to("mps")).cpu(), network(pixels), atol=1e-5)
    assert any(runtime.model.exact.tuning.folds.values())


@pytest.mark.parametrize(
    "before",
    [lambda x: x.double().float(), lambda x: x * torch.ones(9), lambda x: F.adaptive_avg_pool2d(x, 10)[..., 1:, 1:]],
)
def test_a_model_that_the_gpu_cannot_run_runs_on_the_cpu(before, model, mac):
    evaluate = partial(traso.evaluate, Wrapped(model, before), PIXELS[:8], LABELS[:8], "fgsm", eps=EPS)
    with pytest.raises(traso.InputError, match=r"fails on mps.*`device` cpu"):
        evaluate(options=RuntimeOptions("mps"))
    assert evaluate().metrics() == evaluate(options=CPU).metrics()


def test_a_wide_flat_layer_is_pooled_as_on_the_cpu(mac):
    network = nn.Sequential(nn.Flatten(), nn.Linear(243, 2100), nn.Linear(2100, 4))
    (found,) = run_with_features(Runtime(network, Images.of(PIXELS)), PIXELS[:2].to("mps"), ["1"])[1]
    assert torch.allclose(found.cpu()[:, :, 0], F.adaptive_avg_pool1d(network[:2](PIXELS[:2]), 2048), atol=1e-6)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("method", ATTACKS)
def test_attacks_succeed_as_on_the_cpu(method, norm, model, mac):
    settings = {
        "square": {"queries": 30, "eps": {"linf": 0.5, "l2": 6.0}[norm]},
        "fab": {"steps": 3},
        "apgd": {"steps": 5, "target": "random"},
    }
    settings |= {"apgd-t": {"steps": 5}, "cw": {"steps": 20, "lr": 0.05}, "pgd": {"restarts": 2, "quantize": True}}
    settings |= {"rays": {"queries": 30, "eps": 0.5, "norm": "linf", "quantize": norm == "l2"}}
    settings |= {"walk": {"queries": 60, "eps": 6.0, "norm": "l2", "quantize": norm == "l2"}}
    how = {"eps": {"linf": 0.2, "l2": 2.0}[norm], "norm": norm} | settings.get(method, {})
    found, expected = (traso.attack(model, PIXELS[:4], LABELS[:4], method, options=o, **how) for o in (None, CPU))
    assert not any(map(is_on_device, found.values()))
    assert expected["success"].any()
    assert torch.equal(found["success"], expected["success"])


@pytest.mark.parametrize(
    "defence",
    [lambda x: x, lambda x: (16 * x).round() / 16, lambda x: torch.from_numpy(x.numpy(force=True)).to(x.device)],
)
def test_evaluate_gives_the_cpus_figures(defence, model, mac):
    defended = Wrapped(model, defence)
    found, expected = (
        traso.evaluate(defended, PIXELS[:8], LABELS[:8], "fgsm,ensemble", eps=[0.02, EPS], options=options).metrics()
        for options in (None, CPU)
    )
    assert found == expected


@pytest.mark.parametrize(
    ("method", "settings"), [(method, {}) for method in TRAINING] + [("pgd-at", {"awp": 0.01, "norm": "l2"})]
)
def test_training_gives_the_cpus_weights(method, settings, model, mac):
    rows = torch.arange(40)[(LABELS[:40] > 0) | (torch.arange(40) < 16)]
    how = {
        "epochs": 1,
        "batch_size": 16,
        "eps": 0.3,
        "lr": 0.01,
        "fine_tune": False,
        "validation": (PIXELS[-4:], LABELS[-4:]),
    } | settings
    found, expected = (
        traso.train(model, PIXELS[rows], LABELS[rows], method=method, options=options, **how).model.state_dict()
        for options in (None, CPU)
    )
    assert not any(map(is_on_device, found.values()))
    assert not torch.equal(found["1.running_mean"], model[1].running_mean) or method == "rift"
    # On the CPU, FAT draws no noise for the images that have stopped. DAJAT's long steps magnify rounding.
    torch.testing.assert_close(found, expected, atol={"fat": 0.1, "dajat": 0.02}.get(method, 2e-3), rtol=0)


def test_batches_from_disk_are_not_copied_in_the_background(model, mac, monkeypatch):
    monkeypatch.setattr(Images, "fit_in_memory", False)
    assert traso.train(model, PIXELS[:40], LABELS[:40], method="standard", epochs=1, eps=0.3).history


def test_a_search_finds_the_cpus_fitness(model, mac):
    how = {"population": 2, "generations": 1, "probe_size": 8, "eps": EPS}
    found, expected = (traso.optimize_strategy(model, PIXELS, LABELS, options=o, **how) for o in (None, CPU))
    assert found.fitness[0] == pytest.approx(expected.fitness[0], rel=1e-2)


@pytest.mark.parametrize("method", DETECTORS)
def test_a_guard_gives_the_same_verdicts_on_both_devices(method, model, mac, monkeypatch):
    monkeypatch.setattr("traso.detect.detectors.sfad._STEPS", 5)
    guard = traso.calibrate(model, PIXELS, LABELS, method=method, eps=0.15, fpr=0.2)
    # A calibration image's score can be the threshold itself, where rounding decides.
    unseen = PIXELS[:20].flip(3)
    expected, found = guard(unseen), guard.to("mps")(unseen.to("mps"))
    assert torch.equal(found.prediction, LABELS[:20])
    assert found.verdict == expected.verdict
    assert torch.allclose(found.distance, expected.distance, rtol=1e-2, atol=1e-4)
    result = traso.evaluate_guard(guard, PIXELS[:6], LABELS[:6], "fgsm", eps=0.2, adaptive_limit=2)
    assert result.metrics()["clean_accuracy"] == 1


def test_sweep_runs_every_transformation(model, mac):
    found, expected = (traso.sweep(model, PIXELS[:90], LABELS[:90], examples=2, options=o) for o in (None, CPU))
    for name, distances in expected.items():
        assert torch.allclose(found[name].clean, distances.clean, rtol=1e-2, atol=1e-7), name


def test_every_command(cli, mac):
    pixels = F.interpolate(PIXELS[:, :1], 28)
    np.savez("data.npz", images=(255 * pixels).byte().numpy(), labels=LABELS.numpy())
    torch.save(small_cnn(num_classes=4, in_chans=1).state_dict(), "net.pt")
    assert cli("import-model", "small-cnn", "--weights", "net.pt").status == 0
    record = cli("import-data", "data.npz")
    for step in (
        "train --epochs 3 --batch-size 16 --method standard --no-augment --eps 0.3",
        "optimize-strategy --population 2 --generations 1 --probe-size 4",
        "attack --method fgsm",
        "calibrate --fpr 0.4 --transform flip",
        "detect",
        "evaluate --limit 8 --adaptive-limit 1",
        "sweep --transform flip",
    ):
        record = cli(*step.split(), after=record)
        assert record.status == 0, record.stderr
    assert cli("export", "--out", "weights.pt", after=record).status == 0
    assert cli("export", record.record["artifacts"]["adversarial"][0], "--out", "files").status == 0
    assert cli("report", after=record).status == 0
