"""Hugging Face folders, ONNX files, programs and functions, through the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch.jit import _serialization, _trace

import traso
from tests.pictures import save_digits
from traso.data.sources import read_dataset
from traso.models.pairing import framed_images
from traso.training.fresh import fresh_model

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
SQUARE = {"height": 24, "width": 24}
PROCESSORS = {
    "crop_pct": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 24}),
    "squash": lambda: transformers.ViTImageProcessor(size=SQUARE),
    "squash and crop": lambda: transformers.DeiTImageProcessor(size={"height": 29, "width": 29}, crop_size=SQUARE),
    "bgr": lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 27}, crop_size=SQUARE),
    "own margin": lambda: transformers.LevitImageProcessor(size={"shortest_edge": 24}, crop_size=SQUARE),
}


def save_hub_model(folder, processor="crop_pct"):
    names = dict(enumerate(["ant", "bee", "cat"]))
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label=names)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    PROCESSORS[processor]().save_pretrained(folder)


def logits_by_transformers(folder, paths):
    images = [Image.open(path).convert("RGB") for path in paths]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    return transformers.AutoModelForImageClassification.from_pretrained(folder)(**pixels).logits


def logits_by_traso(model, folder):
    return model(framed_images(model.card, read_dataset(str(folder))).read()).logits


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_folder_gives_transformers_own_logits_and_is_written_back(cli, processor):
    save_hub_model("hub", processor)
    Path("photos").mkdir()
    for height, width in ((24, 24), (31, 58), (90, 41), (10, 13)):
        noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(noise).save(f"photos/{height}.png")
    expected = logits_by_transformers("hub", paths := sorted(Path("photos").iterdir()))
    imported = cli("import-model", "hf:hub")
    shutil.rmtree("hub")
    model = traso.load_model(imported.output)
    assert model.card.classes == ("ant", "bee", "cat")
    assert torch.allclose(logits_by_traso(model, "photos"), expected, atol=1e-4)
    assert cli("export", "--out", "again", after=imported).status == 0
    assert torch.allclose(logits_by_transformers("again", paths), expected, atol=1e-4)


def test_a_fine_tuned_model_is_exported_with_its_new_classes_and_size(cli, digits_test):
    save_hub_model("hub")
    paths = sorted(save_digits(digits_test[:150], Path("digits"), by_class=True, side=20))
    imported = cli("import-model", "hub", "--input-size", "3,16,16")
    trained = cli("train", "--data", "digits/", "--method", "standard", "--epochs", 3, "--name", "v2", after=imported)
    assert cli("export", "--out", "tuned", after=trained).status == 0
    expected = logits_by_traso(traso.load_model(trained.output), "digits/")
    assert torch.allclose(logits_by_transformers("tuned", paths), expected, atol=1e-4)
    assert json.loads(Path("tuned/config.json").read_text())["id2label"]["9"] == "9"
    assert "name v2" in cli("list", "model").stdout


def test_a_grey_transformer_takes_saved_weights_and_is_trained_at_another_size(cli):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    for folder, labels in (("hub", 2), ("tuned", 3)):
        config = transformers.ViTConfig(image_size=24, patch_size=4, num_channels=1, num_labels=labels, **sizes)
        (network := transformers.ViTForImageClassification(config).eval()).save_pretrained(folder)
    transformers.ViTImageProcessor(size=SQUARE, image_mean=[0.5], image_std=[0.5]).save_pretrained("hub")
    model = traso.load_model(cli("import-model", "hf:hub", "--weights", "tuned/model.safetensors").output)
    images = torch.rand(2, 1, 24, 24)
    assert torch.allclose(model(images).logits, network(2 * images - 1).logits, atol=1e-5)
    assert fresh_model("hf:hub", read_dataset("digits"), None, seed=0)[0].card.input_size == (1, 8, 8)


def test_a_folder_does_not_take_a_built_in_name(cli):
    Path("small-cnn").mkdir()
    Path("small-cnn/config.json").write_text("{}")
    assert traso.load_model("small-cnn").card.architecture == "small-cnn"


def test_no_code_of_a_folder_runs(cli):
    save_hub_model("hub")
    Path("hub/own.py").write_text("open('ran', 'w')")
    config = json.loads(Path("hub/config.json").read_text())
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Net"}}
    Path("hub/config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    assert cli("import-model", "hf:hub").status == 0
    Path("hub/config.json").write_text(json.dumps(config | {"model_type": "own"}))
    assert cli("import-model", "hf:hub").refused("runs no code")
    assert not Path("ran").exists()


def test_a_folder_that_is_not_whole_is_refused(cli):
    save_hub_model("hub")
    weights = Path("hub/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    assert cli("import-model", "hf:hub").refused("cut off")
    save_file({"other.weight": torch.ones(1)}, weights)
    assert cli("import-model", "hf:hub").refused("missing")


def test_a_missing_library_is_named_with_its_command(cli, monkeypatch):
    monkeypatch.setattr("traso.models.formats.table.find_spec", lambda name: None)
    assert cli("import-model", "hf:someone/net").refused("pip install transformers")


def test_exported_onnx_takes_raw_pixels_and_gives_the_same_counts(cli, chain, digits_test):
    model = chain["train"].output
    assert cli("export", model, "--out", "net.onnx").metrics["largest_difference"] < 1e-3
    images = digits_test[:5].read()
    (logits,) = onnxruntime.InferenceSession("net.onnx").run(["logits"], {"pixels": images.numpy()})
    assert torch.allclose(torch.from_numpy(logits), traso.load_model(model)(images), atol=1e-4)
    assert b".py" not in Path("net.onnx").read_bytes()
    how = ("--data", "digits", "--eps", 0.1, "--attack", "pgd", "--limit", 60)
    own, expected = (cli("evaluate", "--model", each, *how) for each in ("net.onnx", model))
    assert own.metrics["robust_accuracy"] == expected.metrics["robust_accuracy"] > 0
    Path("net.onnx").unlink()
    guarded = cli("calibrate", "--method", "mahalanobis", "--limit", 300, after=own)
    assert cli("detect", after=guarded).metrics["flagged"] < 60


def test_a_program_runs_only_for_a_user_who_named_it(cli, digits_model, tmp_path, monkeypatch):
    _serialization.save(_trace.trace(digits_model, torch.rand(1, 1, 8, 8)), "net.pt")
    assert cli("import-model", "small-cnn", "--weights", "net.pt").refused("TorchScript", "as the model")
    Path("traso.toml").write_text('[train]\nlabel-model = "net.pt"')
    assert cli("train", "--data", "digits").refused("traso.toml")
    Path("traso.toml").unlink()
    how = ("evaluate", "--model", cli("import-model", "net.pt").output, "--data", "digits", "--attack", "none")
    monkeypatch.setattr("traso.store.trust.user_data_path", lambda name: tmp_path / "someone else")
    assert cli(*how).refused("net.pt", "--trust")
    assert cli(*how, "--trust", "net.pt").metrics["clean_accuracy"] > 0.9
    assert cli(*how).status == 0


def test_a_script_loads_once_its_size_lets_it_be_rewritten(cli):
    (network := torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(15, 3))).register_forward_hook(
        lambda _, __, logits: logits + torch.tensor([0.0, 1.0, 2.0])
    )
    _serialization.save(_trace.trace(network, torch.rand(1, 1, 3, 5)), "net.pt")
    sized = cli("import-model", "--input-size", "1,3,5", after=cli("import-model", "net.pt"))
    assert traso.load_model(sized.output).card.input_size == (1, 3, 5)


def test_a_factorys_script_takes_its_own_checkpoint(cli):
    (network := torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 3)))[0].unused = torch.nn.Linear(1, 1)
    _serialization.save(_trace.trace(network, torch.rand(1, 3, 32, 32)), "net.pt")
    save_file(network.state_dict(), "net.safetensors")
    Path("own.py").write_text("from torch.jit import _serialization\nbuild = lambda: _serialization.load('net.pt')\n")
    assert cli("import-model", "own.py:build", "--weights", "net.safetensors").status == 0


def test_a_factory_that_is_taken_for_a_function_is_told_why(cli):
    Path("own.py").write_text("from torch import nn\ndef build(outputs):\n    return nn.Linear(64, outputs)\n")
    assert cli("import-model", "own.py:build").refused("'outputs'", "factory")


def test_a_function_in_a_file_goes_through_the_pipe(cli, digits_model):
    torch.save(digits_model, "whole.pt")
    code = f"import torch\nnet = torch.load({str(Path('whole.pt').resolve())!r}, weights_only=False)\n"
    Path("client.py").write_text(code + "def predict(pixels):\n    return net(pixels).softmax(1).tolist()\n")
    how = ("--model", "client.py:predict", "--data", "digits", "--eps", 0.3, "--limit", 10, "--param", "queries=100")
    attacked = cli("attack", *how)
    assert attacked.metrics["success_rate/square"] > 0.5
    assert cli("detect", after=cli("calibrate", "--transform", "flip", after=attacked)).metrics["n"] == 10
    assert cli("train", "--model", "client.py:predict", "--data", "digits").refused("function")
    assert cli("export", "--out", "net.onnx", after=attacked).refused("function")
