"""Weights as training scripts leave them, and model files as projects lay them out."""

import argparse
import os
import pickle
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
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
    for name in ("trap.pt", "bare.pt"):
        with pytest.raises(InputError, match="would run"):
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
