"""Data that could be read in more than one way, or in none, is refused with its cause."""

import numpy as np
import pytest
import torch
from PIL import Image

from traso import InputError
from traso.data.sources import read_dataset
from traso.models.builtin import ARCHITECTURES
from traso.models.classifier import Classifier, ModelCard
from traso.models.pairing import images_for
from traso.training.validation import training_images

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), dtype=np.uint8)
LABELS = np.arange(12) % 2


def saved_in(root, folders):
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[number]).save(root / folder / f"{number:02d}.png")
    return str(root)


def two_class_model():
    return Classifier(ARCHITECTURES["small-cnn"](num_classes=2), ModelCard("small-cnn"))


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/cat", "train/dog", "test"], "The test split .* has no class folders"),
        (["train/cat", "train/dog", "test/cat", "test/fox"], "'fox' that its training split lacks"),
        (["pets_train", "pets_test"], "look like splits"),
        ([".", ".", ".", "cat", "dog"], "3 images of its own, and 2 in folders"),
    ],
)
def test_folders(tmp_path, folders, message):
    with pytest.raises(InputError, match=message):
        read_dataset(saved_in(tmp_path, folders))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS[:, :6], "y_test": LABELS}, "different shapes"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS}, "test images have no labels"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS, "y_test": LABELS.astype(str)}, "names for labels"),
        ({"x": PIXELS[:, :3], "y": LABELS}, "which axis"),
    ],
)
def test_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_dataset(str(tmp_path / "data.npz"))


def test_a_class_may_be_called_train(tmp_path):
    assert read_dataset(saved_in(tmp_path, ["car", "train"])).classes == ("car", "train")


def test_a_validation_folder_is_used_as_it_is(tmp_path):
    folders = [f"{split}/{label}" for split in ("train", "train", "val", "test") for label in (0, 1)]
    images, validation = training_images(two_class_model(), read_dataset(saved_in(tmp_path, folders)))
    assert len(images) == 4
    assert torch.equal(validation.read(), torch.from_numpy(PIXELS[4:6]).permute(0, 3, 1, 2) / 255)


def test_images_keep_their_order_when_threads_decode_them(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 5)
    images = images_for(two_class_model(), read_dataset(saved_in(tmp_path, ["0"] * 6 + ["1"] * 6)))
    assert torch.equal(images.read(), torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255)


def test_numbered_folders_with_two_orders_need_the_models_names(tmp_path):
    dataset, model = read_dataset(saved_in(tmp_path, ["9", "10"])), two_class_model()
    with pytest.raises(InputError, match="--class-order natural"):
        images_for(model, dataset)
    named = Classifier(ARCHITECTURES["small-cnn"](num_classes=2), ModelCard("small-cnn", classes=("10", "9")))
    assert images_for(named, dataset).labels[dataset.splits["test"].labels == 0].tolist() == [1]
