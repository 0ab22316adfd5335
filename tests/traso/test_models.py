import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from traso import InputError
from traso.models.building import assemble, build, describe
from traso.models.builtin import ARCHITECTURES
from traso.models.checkpoint_files import read_weights
from traso.models.classifier import Classifier, ModelCard
from traso.training.fresh import with_new_head


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("resnet18", 11.17),
        ("preactresnet18", 11.17),
        ("resnet20", 0.27),
        ("resnet32", 0.46),
        ("wrn-16-4", 2.75),
        ("wrn-28-10", 36.48),
        ("wrn-34-10", 46.16),
        ("densenet-bc-100", 0.77),
    ],
)
def test_architectures_have_their_published_sizes(name, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in ARCHITECTURES[name]().parameters()) / 1e6, 2) == millions


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_take_grey_oblong_images(name):
    with torch.device("meta"):
        assert ARCHITECTURES[name](num_classes=7, in_chans=1)(torch.empty(2, 1, 9, 15)).shape == (2, 7)


STATE = ARCHITECTURES["small-cnn"](num_classes=7, in_chans=1).half().float().state_dict()


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save(STATE, path),
        lambda path: torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in STATE.items()}}, path),
        lambda path: torch.save({"model": {f"_orig_mod.{k}": v.half() for k, v in STATE.items()}}, path),
        lambda path: save_file(STATE, path := path.with_suffix(".safetensors")) or path,
    ],
)
def test_checkpoints_as_people_save_them(tmp_path, save):
    path = save(tmp_path / "weights.pt") or tmp_path / "weights.pt"
    loaded = assemble(*describe("small-cnn"), read_weights(path)).network.state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in STATE.items())


def test_a_missing_key_is_an_error():
    with pytest.raises(InputError, match=r"1 missing, such as 1\.bias"):
        assemble(*describe("small-cnn"), {key: value for key, value in STATE.items() if key != "1.bias"})


def test_files_that_are_no_checkpoint_run_nothing(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(STATE, tmp_path / "whole.pt")
    for content in (b"<html>", b"", (tmp_path / "whole.pt").read_bytes()[:999], pickle.dumps(Touch(), 2)):
        (tmp_path / "bad.pt").write_bytes(content)
        with pytest.raises(InputError, match=r"not a whole checkpoint|written by pickle"):
            read_weights(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("spec", "resize"), [("torchvision:squeezenet1_1", 256), ("timm:resnet10t.c3_in1k", 201)])
def test_library_models_bring_their_preprocessing_and_take_their_classes_from_the_weights(spec, resize):
    card, _ = describe(spec)
    assert (card.mean, card.resize, len(card.classes)) == ((0.485, 0.456, 0.406), resize, 1000)
    tuned = build(card.told(arguments={"num_classes": 5}), seed=1).eval()
    model, images = assemble(card, None, tuned.state_dict()), torch.rand(2, 3, 64, 64)
    assert torch.allclose(model(images), tuned((images - model.mean) / model.std))
    assert model.card.classes == ()


@pytest.mark.parametrize(
    "spec", ["resnet19", "timm:hf-hub:a/b", "timm:resnet18.a/../b", "torchvision:fcn_resnet50", "no.py:f", "no.py"]
)
def test_unknown_models_are_refused(spec):
    with pytest.raises(InputError):
        describe(spec)


def test_a_new_head_may_be_a_convolution_but_not_a_part_of_the_outputs():
    layers = [nn.Conv2d(3, 4, 3), nn.Conv2d(4, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model, images = Classifier(nn.Sequential(*layers), ModelCard("mine")), torch.rand(2, 3, 8, 8)
    adapted = with_new_head(model, ("a", "b", "c"), images, seed=0)
    assert (adapted(images).shape, adapted.card.head) == ((2, 3), "1")
    assert torch.equal(adapted.network[0].weight, layers[0].weight)
    model.network[2] = nn.AdaptiveAvgPool2d(2)
    with pytest.raises(InputError, match="do not come from one last layer"):
        with_new_head(model, ("a", "b", "c"), images, seed=0)
