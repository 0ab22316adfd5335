"""Weights as training scripts leave them, and model files as projects lay them out."""

import argparse
import gzip
import io
import os
import pickle
import re
import sys
import zipfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from traso import InputError
from traso.models.building import assemble, describe
from traso.models.builtin import small_cnn
from traso.models.checkpoint_files import read_weights
from traso.models.class_names import read_class_names
from traso.models.weights import load_weights

torch.manual_seed(0)
STATE, OTHER = small_cnn(num_classes=4).state_dict(), small_cnn(num_classes=4).state_dict()


def under(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def loads(path, expected=STATE, key=None):
    loaded = assemble(*describe("small-cnn"), read_weights(path, key)).network.state_dict()
    return all(torch.equal(loaded[name], value) for name, value in expected.items())


@pytest.fixture
def attribute_dict(monkeypatch):
    """Pickles as Lightning's does."""
    name = "lightning.fabric.utilities.data"
    for depth in range(4):
        monkeypatch.setitem(sys.modules, name.rsplit(".", depth)[0], ModuleType("stand-in"))
    sys.modules[name].AttributeDict = kind = type("AttributeDict", (dict,), {"__module__": name})
    return kind


@pytest.mark.parametrize("zipped", [True, False])
def test_a_lightning_checkpoint_with_its_settings(tmp_path, attribute_dict, caplog, zipped):
    settings = attribute_dict(args=argparse.Namespace(out=Path("runs")), best=np.float64(1), sizes=np.arange(3))
    state = under("model._orig_mod.") | {"criterion.weight": torch.ones(4)}
    saved = {"state_dict": state, "hyper_parameters": settings, "history": defaultdict(list, loss=[1.0]), "epoch": 3}
    torch.save(saved, tmp_path / "last.ckpt", _use_new_zipfile_serialization=zipped)
    assert loads(tmp_path / "last.ckpt")
    assert "criterion.weight" in caplog.text


@pytest.mark.parametrize(
    ("saved", "key"),
    [
        ({"state_dict": under("net.") | under("ema.module.", OTHER)}, "ema"),
        ({"state_dict": under("model.", OTHER) | {"mean": torch.ones(3)}}, "model"),
        ({"student": STATE, "teacher": OTHER}, "teacher"),
        ({"state_dict": under("backbone.", OTHER) | {"head.weight": torch.ones(2, 4)}}, "state_dict.backbone"),
    ],
)
def test_of_two_models_in_one_file_the_user_chooses(tmp_path, saved, key):
    torch.save(saved, tmp_path / "both.pt")
    with pytest.raises(InputError, match="--weights-key"):
        loads(tmp_path / "both.pt")
    assert loads(tmp_path / "both.pt", OTHER, key)


def test_a_state_dict_under_any_one_key(tmp_path):
    torch.save({"classifier_weights": STATE, "epoch": 3, "optimizer": {"state": {}}}, tmp_path / "mine.pt")
    assert loads(tmp_path / "mine.pt")


def test_safetensors_of_a_model_that_shares_a_weight(tmp_path):
    def tied():
        network = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        network[1].weight = network[0].weight
        return network

    save_model(saved := tied(), tmp_path / "tied.safetensors")
    load_weights(loaded := tied(), read_weights(tmp_path / "tied.safetensors"))
    assert torch.equal(loaded(torch.ones(3)), saved(torch.ones(3)))


@pytest.mark.parametrize("function", [os.mkdir, Path.touch])
def test_a_checkpoint_that_would_run_code_is_refused(tmp_path, function):
    class Trap:
        def __reduce__(self):
            return function, (tmp_path / "ran",)

    torch.save({"state_dict": STATE, "notes": Trap()}, tmp_path / "trap.pt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Trap(), 2))
    for name, words in (("trap.pt", "would run"), ("bare.pt", "written by pickle")):
        with pytest.raises(InputError, match=words):
            read_weights(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "factory",
    [
        "def make(num_classes):\n    return small_cnn(num_classes=num_classes)",
        "def make(num_classes=1000):\n    return small_cnn(num_classes=num_classes)",
        "def make():\n    return small_cnn(num_classes=1000)",
    ],
)
def test_a_fine_tuned_model_takes_its_classes_from_its_weights(tmp_path, factory):
    (tmp_path / "net.py").write_text(f"from traso.models.builtin import small_cnn\n{factory}")
    model = assemble(*describe(f"{tmp_path}/net.py:make"), STATE)
    assert torch.equal(model.network[-1].weight, STATE["13.weight"])


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.txt", "chat\r\nzèbre\r\n".encode("cp1252")),
        ("a.txt", "chat\nzèbre".encode("utf-16")),
        ("a.json", '{"zèbre": 1, "chat": 0}'.encode()),
        ("a.json", '{"id2label": {"1": "zèbre", "0": "chat"}}'.encode()),
    ],
)
def test_class_names_as_people_keep_them(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved)
    assert read_class_names(tmp_path / name) == ("chat", "zèbre")


def follow_hint(path):
    """The key that the refusal offers, and offers again if need be, as a user would take it."""
    with pytest.raises(InputError, match="--weights-key") as refusal:
        loads(path)
    return re.search(r"--weights-key ([\w.]*\w)", str(refusal.value))[1]


NORMALISER = {"normalizer.mean": torch.zeros(3)}


@pytest.mark.parametrize(
    "saved",
    [
        {"model": under("module.", under("model.") | under("attacker.model.") | NORMALISER), "epoch": 3},
        {"model": under("model.") | NORMALISER},
        under("module._orig_mod.", under("net._orig_mod.") | NORMALISER),
        {"run.1": {"state_dict": under("wrapper.net.") | NORMALISER}},
        {"state_dict": under("module."), "state_dict_ema": OTHER},
        {"models": {"student": STATE, "teacher": OTHER}},
        [STATE, OTHER],
    ],
)
def test_the_key_that_a_refusal_offers_loads_the_weights(tmp_path, saved):
    torch.save(saved, tmp_path / "net.pt")
    assert loads(tmp_path / "net.pt", STATE, follow_hint(tmp_path / "net.pt"))


def test_a_copy_of_the_weights_or_an_optimiser_is_no_second_model(tmp_path):
    optimiser = {"state": {0: {"momentum_buffer": torch.ones(2)}}, "param_groups": []}
    for saved in ({"model": STATE, "best": dict(STATE), "optimizer": optimiser}, (STATE, optimiser, 3)):
        torch.save(saved, tmp_path / "net.pt")
        assert loads(tmp_path / "net.pt")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 3, 4, 5])
def test_every_pickle_protocol_loads_and_runs_nothing(tmp_path, protocol, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    settings = [{"a"}, b"\xff", "long" * 99, 2**70, True, np.arange(3), np.float32(1)]
    settings += [argparse.Namespace(out=Path("runs")), frozenset("b")] * (protocol > 3)
    for name, notes in (("net.pt", settings), ("trap.pt", Trap())):
        saved = {"notes": notes, "model": STATE}
        torch.save(saved, tmp_path / name, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert loads(tmp_path / "net.pt")
    with pytest.raises(InputError, match=r"would run \w+\.mkdir"):
        read_weights(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_a_legacy_file_keeps_each_type_and_what_tensors_share(tmp_path, protocol):
    whole, kinds = (
        torch.rand(600, 600),
        (torch.half, torch.bfloat16, torch.double, torch.long, torch.bool, torch.uint16),
    )
    saved = {"whole": whole, "part": whole[3:, 5], "empty": torch.ones(0)}
    saved |= {str(kind): torch.arange(5).to(kind) for kind in kinds}
    torch.save(saved, tmp_path / "old.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(dict(read_weights(tmp_path / "old.pt")), saved, rtol=0, atol=0)


def test_a_legacy_file_that_lacks_a_storage_is_refused(tmp_path):
    torch.save({"weight": torch.ones(3)}, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    contents = file.getvalue()
    (tmp_path / "old.pt").write_bytes(contents[: contents.rindex(b"\x80\x02]")] + pickle.dumps([], 2))
    with pytest.raises(InputError, match="cannot be read safely"):
        read_weights(tmp_path / "old.pt")


SAVERS = {
    "zip": partial(torch.save, STATE),
    "legacy": partial(torch.save, STATE, _use_new_zipfile_serialization=False),
    "legacy 4": partial(torch.save, STATE, _use_new_zipfile_serialization=False, pickle_protocol=4),
    "safetensors": partial(save_file, STATE),
}


@pytest.mark.parametrize("name", ["net.bin", "net.safetensors"])
@pytest.mark.parametrize("kind", SAVERS)
def test_a_file_is_known_by_its_contents_and_called_cut_off_if_it_is(tmp_path, kind, name):
    SAVERS[kind](path := tmp_path / name)
    assert loads(path)
    whole = path.read_bytes()
    for size in (*range(200, 2000, 37), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="cut off"):
            read_weights(path)


def zipped(*names):
    with zipfile.ZipFile(contents := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return contents.getvalue()


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Virus scan warning</title>", "web page"),
        (b"Invalid username or password.", "is text, beginning 'Invalid username"),
        (b'{"metadata": {}, "weight_map": {}}', "several files"),
        (b"\x08\x07\x12\x07pytorch\x1a\x032.1:\x00", "ONNX"),
        (b"\x89HDF\r\n\x1a\n" + bytes(50), "Keras"),
        (zipped("config.json", "model.weights.h5"), "Keras"),
        (b"\x1c\0\0\0TFL3" + bytes(50), "TensorFlow Lite"),
        (zipped("run/net.pt"), "Unpack"),
        (gzip.compress(b"net", mtime=0), "Unpack"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "neither"),
    ],
    ids=range(12),
)
def test_other_files_are_called_what_they_are(tmp_path, contents, words):
    (tmp_path / "net.pt").write_bytes(contents)
    with pytest.raises(InputError, match=words) as refusal:
        read_weights(tmp_path / "net.pt")
    assert "cut off" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("words", "save"),
    [
        ("NumPy", lambda net, file: np.savez(file, **net.state_dict())),
        ("would run", lambda net, file: torch.save(net, file, pickle_protocol=4)),
        ("written by pickle", pickle.dump),
    ],
)
def test_the_code_that_a_refusal_offers_gives_the_weights(tmp_path, monkeypatch, words, save):
    monkeypatch.chdir(tmp_path)
    (network := small_cnn(num_classes=4).eval()).load_state_dict(STATE)
    with Path("net.pt2").open("wb") as file:
        save(network, file)
    with pytest.raises(InputError, match=words) as refusal:
        read_weights(Path("net.pt2"))
    opened = eval(str(refusal.value).split("`")[1], {"torch": torch, "numpy": np, "pickle": pickle})
    if opened is not None:
        torch.save(opened.state_dict(), "weights.pt")
    assert loads(Path("weights.pt"))
