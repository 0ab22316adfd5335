"""The caller's torch state reaches no result, and a call leaves the process as it was."""

import json
import platform
import random
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import traso
from tests.models import Wrapped
from traso.runtime import RuntimeOptions, allocator
from traso.runtime.devices import choose_device
from traso.runtime.isolation import torch_defaults
from traso.seeds import generator, seeded
from traso.torch_internals.settings import true_float32

LABELS = torch.arange(120) % 2
PIXELS = 0.3 + 0.2 * torch.rand(120, 1, 6, 6, generator=generator(0))
PIXELS[torch.arange(120), :, 3 * LABELS] += 0.2
CPU = RuntimeOptions("cpu")
SWITCHES = [("generic", "all")] + [(b, o) for b in ("cuda", "mkldnn") for o in ("all", "conv", "rnn", "matmul")]


@pytest.fixture(scope="module")
def model():
    with seeded(0):
        network = nn.Sequential(nn.Flatten(), nn.Linear(36, 64), nn.ReLU(), nn.Linear(64, 2))
    how = {"method": "standard", "epochs": 8, "batch_size": 16, "augment": False, "eps": 0.3, "options": CPU}
    # On their mirror images, so that the steps do not leave PIXELS out as training images.
    return traso.train(network, PIXELS.flip(3), LABELS, **how).model


@contextmanager
def setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


@contextmanager
def low_matmul_precision():
    with setting(torch.set_float32_matmul_precision, "medium", "highest"):
        yield
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


STATES = {
    "no_grad": torch.no_grad,
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "matmul precision": low_matmul_precision,
    "fp32_precision": lambda: torch.backends.flags("bf16"),
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "half": lambda: setting(torch.set_default_dtype, torch.float16, torch.float32),
    "default device": lambda: setting(torch.set_default_device, "meta", None),
    "anomalies": lambda: torch.autograd.set_detect_anomaly(True),
}


def torch_state():
    flags = [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()]
    autocast = [torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), torch.autocast_increment_nesting()]
    torch.autocast_decrement_nesting()
    precisions = [torch._C._get_fp32_precision_getter(*switch) for switch in SWITCHES]
    streams = [random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()]  # noqa: NPY002
    return [flags, autocast, precisions, torch.get_default_dtype(), torch.get_default_device(), streams]


def results(model):
    """Of every step, as plain numbers."""
    data, how = TensorDataset(PIXELS, LABELS), {"eps": 0.1, "options": CPU}
    few, in_bfloat16 = (PIXELS[:8], LABELS[:8]), RuntimeOptions("cpu", "bfloat16")
    guard = traso.calibrate(model, data, method="nss", fpr=0.2, **how)
    trained = traso.train(model, data, method="trades", epochs=1, batch_size=32, eps=0.3, options=in_bfloat16)
    swept = traso.sweep(model, data, None, "noise", examples=1, options=CPU)["noise:gaussian:0.02"]
    return [
        traso.attack(model, *few, "apgd-5", **how)["images"].tolist(),
        traso.evaluate(model, *few, **how).metrics(),
        traso.optimize_strategy(model, *few, population=2, generations=1, **how).fitness.tolist(),
        [weight.tolist() for weight in trained.model.parameters()],
        [(answers := guard(PIXELS[:8])).distance.tolist(), answers.p_value.tolist(), answers.verdict],
        traso.evaluate_guard(guard, *few, "fgsm", adaptive_limit=1, **how).metrics(),
        [swept.mean_auc(), swept.curve("fgsm").tolist()],
    ]


@pytest.fixture(scope="module")
def expected(model):
    return results(model)


@pytest.mark.parametrize("state", STATES)
def test_no_torch_state_reaches_a_result_and_each_is_put_back(state, model, expected):
    usual = torch_state()
    with STATES[state]():
        before = torch_state()
        assert results(model) == expected
        assert torch_state() == before != usual
    assert torch_state() == usual


def loaded_results(model, paths):
    guard, wrapped = traso.load_guard(*paths, on_error="skip"), traso.classifier(model, mean=0.1, std=0.3)
    pixels = torch.from_numpy(np.random.default_rng(0).random((4, *guard.detector.shape), np.float32))
    answers = [guard(pixels), traso.Guard(traso.load_model(paths[1]), guard.detector)(pixels), guard([b"no image"])]
    found = traso.attack(wrapped, PIXELS[:4], method="cw-5", options=CPU)["images"]
    return repr([[own.distance.tolist(), own.verdict] for own in answers]), found.tolist(), wrapped.std.tolist()


@pytest.mark.parametrize("state", STATES)
def test_no_torch_state_reaches_a_model_or_guard_that_is_made_in_it(state, model, chain):
    paths = chain["calibrate"].output, chain["train"].output
    expected = loaded_results(model, paths)
    with STATES[state]():
        before = torch_state()
        assert loaded_results(model, paths) == expected
        assert torch_state() == before


def test_the_state_is_put_back_after_a_refusal(model):
    with STATES["float64"](), STATES["default device"](), torch.autocast("cpu"):
        before = torch_state()
        with pytest.raises(traso.InputError):
            traso.attack(model, PIXELS, LABELS, "unknown")
        assert torch_state() == before


def test_a_call_that_ends_first_leaves_another_threads_defaults():
    entered, leave = threading.Event(), threading.Event()

    def other():
        with torch_defaults():
            entered.set()
            leave.wait()

    with STATES["float64"]():
        (thread := threading.Thread(target=other)).start()
        entered.wait()
        with torch_defaults():
            leave.set()
            thread.join()
            assert torch.get_default_dtype() == torch.float32
        assert torch.get_default_dtype() == torch.float64


def test_precisions_still_follow_the_callers_switch_afterwards():
    with torch.backends.flags("tf32"), true_float32(torch.device("cuda")):
        assert {torch._C._get_fp32_precision_getter(*switch) for switch in SWITCHES} == {"ieee"}
    assert torch.backends.mkldnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "none"


def test_a_model_that_seeds_torch_leaves_the_callers_stream(model):
    before = torch_state()
    traso.attack(Wrapped(model, lambda x: torch.default_generator.manual_seed(1) and x), PIXELS[:2], options=CPU)
    assert torch_state() == before


@pytest.fixture
def late_gpu(monkeypatch):
    """A GPU that has not started. The fixture starts it as torch does, by making the calls that were put off."""
    stream = torch.Generator()
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())
    monkeypatch.setattr(torch.cuda, "default_generators", (stream,))
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 1)

    def start():
        for call in filter(None, torch.cuda._lazy_seed_tracker.get_calls() * (not torch.cuda._initialized)):
            call[0]()
        torch.cuda._initialized = True
        return stream

    return start


@pytest.mark.parametrize("starts_inside", [False, True])
def test_a_seed_that_waits_for_cuda_is_kept(late_gpu, starts_inside):
    torch.cuda.manual_seed_all(7)
    with seeded("step"):
        if starts_inside:
            assert late_gpu().initial_seed() == torch.initial_seed()
            torch.rand(3, generator=late_gpu())
    assert torch.equal(late_gpu().get_state(), torch.Generator().manual_seed(7).get_state())


def test_the_stream_of_mps_is_kept(monkeypatch):
    stream = torch.Generator().manual_seed(7)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch._C, "_has_mps", True)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", stream)
    with seeded("step"):
        assert stream.initial_seed() == torch.initial_seed()
    assert stream.initial_seed() == 7


@pytest.mark.skipif(torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs no GPU")
def test_a_gpu_that_is_counted_and_cannot_start_is_not_used(monkeypatch, cli, caplog):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    assert choose_device("auto") == torch.device("cpu")
    attack = ("attack", "--model", "small-cnn", "--data", "digits", "--device")
    assert cli(*attack, "cuda").refused("driver on your system is too old", "--device cpu")
    assert choose_device("cpu") == torch.device("cpu")


def test_python_calls_set_nothing_in_the_allocator(model, monkeypatch):
    monkeypatch.setattr(allocator, "_set", pytest.fail)
    traso.calibrate(model, PIXELS, method="margin", fpr=0.3, options=CPU)(PIXELS)


def in_a_new_process(program):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="of glibc")
def test_freed_memory_is_reused_during_a_call_and_handed_back_after_it():
    first, second, resident = in_a_new_process("""
import json, resource, runpy
faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
pages = lambda: int(open("/proc/self/statm").read().split()[1])
counts, at_first = [], pages()
with runpy.run_path("traso/runtime/allocator.py")["reserved_heap"]():
    for _ in range(2):
        before = faults()
        [b"x" * (20 << 20) for _ in range(8)]
        counts.append(faults() - before)
print(json.dumps([*counts, (pages() - at_first) * resource.getpagesize()]))
""")
    assert second < first / 10
    assert resident < 20 << 20


def test_the_libraries_that_a_step_imports_leave_the_process_as_it_was():
    before, after = in_a_new_process("""
import json, logging, multiprocessing, os, torch, traso
def state():
    start_method, logs = multiprocessing.get_start_method(allow_none=True), (logging.root.level, logging.root.handlers)
    return [os.environ.get("LD_LIBRARY_PATH"), start_method, repr(logs), torch.get_num_threads()]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(4, 2))
pixels, before = torch.rand(120, 3, 3, 3, generator=torch.manual_seed(0)), state()
with torch.inference_mode(), torch.device("meta"):
    for method in ("fs", "mahalanobis"):
        traso.calibrate(model, pixels, method=method, eps=0.3, fpr=0.3, options=traso.RuntimeOptions("cpu"))
print(json.dumps([before, state()]))
""")
    assert after == before
