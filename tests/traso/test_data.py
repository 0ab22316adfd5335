import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

from traso import InputError
from traso.data.framing import Framing
from traso.data.images import Images
from traso.data.labels import match_classes
from traso.data.sources import read_dataset
from traso.data.splits import DETECTOR_PARTS, hold_out, in_part
from traso.models.building import describe
from traso.models.classifier import Classifier, ModelCard
from traso.models.pairing import images_for
from traso.sizes import parse_number
from traso.threats import L2, STANDARD, Linf, choose_budgets

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), dtype=np.uint8)
LABELS = np.arange(12) % 3
EXPECTED = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def model_for(shape=(3, 6, 8), **card):
    network = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 3))
    return Classifier(network, ModelCard("test", input_size=shape, **card))


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"images": PIXELS.transpose(0, 3, 1, 2), "labels": LABELS[:, None]},
        {"X_test": PIXELS / 255 - 3e-8, "Y_test": np.eye(3)[LABELS]},
        {"val_images": PIXELS.astype(np.float32), "val_labels": LABELS.astype(float)},
        {"x": PIXELS.astype(np.int64), "y": np.array(["a", "b", "c"])[LABELS]},
    ],
)
def test_arrays_as_people_save_them(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    images = images_for(model_for(), read_dataset(str(tmp_path / "data.npz")))
    assert torch.allclose(images.read(), EXPECTED, atol=1e-6)
    assert images.read().min() >= 0
    assert images.labels.tolist() == LABELS.tolist()
    assert torch.equal(images.keys, Images.of(EXPECTED, LABELS).keys)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": PIXELS / 60 - 2.1, "y": LABELS}, "-2.1.*--mean"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "NaN"),
        ({"x": PIXELS, "y": LABELS[:5]}, "each of 12 images"),
        ({"x": PIXELS, "y": LABELS - 1}, "whole numbers"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "no images"),
        ({"y": LABELS}, "Expected x and y"),
        ({"x": np.array([None]), "y": LABELS}, "Cannot read"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=words):
        read_dataset(str(tmp_path / "data.npz"))


def write_folder(root, names=("cat", "crème brûlée", "train")):
    for row, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / names[label] / f"{row:02} a.PNG")
    return np.argsort(LABELS, kind="stable")


def test_an_ordinary_folder_gives_the_same_as_arrays(tmp_path):
    order = write_folder(tmp_path / "val")
    write_folder(tmp_path / "train")
    for junk in ("val/README.md", "val/cat/Thumbs.db", "val/cat/._00.png", "val/.cache/1.png"):
        (tmp_path / junk).parent.mkdir(exist_ok=True)
        (tmp_path / junk).write_text("junk")
    dataset = read_dataset(str(tmp_path))
    images = images_for(model_for(classes=("Train", "Cat", "crème_brûlée")), dataset)
    assert set(dataset.splits) == {"train", "test"}
    assert torch.equal(images.read(), EXPECTED[order])
    assert images.labels.tolist() == [1] * 4 + [2] * 4 + [0] * 4
    assert torch.equal(images.keys, Images.of(EXPECTED, LABELS).keys[order])


def test_a_class_called_train_is_no_split(tmp_path):
    write_folder(tmp_path)
    assert read_dataset(str(tmp_path)).classes == ("cat", "crème brûlée", "train")


def test_every_kind_of_image_file_gives_the_same_pixels(tmp_path):
    grey, folder, upright = PIXELS[0, :, :, 0], tmp_path / "0", Image.Exif()
    folder.mkdir()
    for mode in ("L", "LA", "RGB", "RGBA", "P"):
        Image.fromarray(grey).convert(mode).save(folder / f"{mode}.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.png")
    upright[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(folder / "turned.png", exif=upright)
    pixels = images_for(model_for(), read_dataset(str(tmp_path))).read()
    assert torch.equal(pixels, (torch.from_numpy(grey) / 255).expand(7, 3, 6, 8))


def test_a_broken_image_is_named(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "cat" / "cut.png").write_bytes((tmp_path / "cat" / "00 a.PNG").read_bytes()[:60])
    with pytest.raises(InputError, match=r"cut\.png"):
        read_dataset(str(tmp_path))


@given(st.integers(20, 90), st.integers(20, 90))
def test_framing_is_torchvisions(width, height):
    image = Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))
    steps = [
        transforms.Resize(18, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(16),
        transforms.PILToTensor(),
    ]
    assert np.array_equal(Framing((3, 16, 16), 18, "bicubic")(image), transforms.Compose(steps)(image))


@pytest.mark.parametrize("size", [(61, 40), (40, 53), (90, 20), (33, 33)])
def test_a_crop_larger_than_the_resize_is_padded_as_timm_does(size):
    card = describe("timm:volo_d4_448.sail_in1k")[0]
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    theirs = timm.data.create_transform(448, crop_pct=1.15, interpolation="bicubic", normalize=False)
    assert np.array_equal(card.framing(card.input_size)(image), theirs(image))


def test_torchvisions_sets_are_read_through_its_own_loader(tmp_path, monkeypatch):
    folder, images = tmp_path / "MNIST" / "raw", np.repeat(PIXELS[..., 0], 4, axis=1)[:, :8]
    folder.mkdir(parents=True)
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(
            np.array([2051, 12, 8, 8], ">i4").tobytes() + images.tobytes()
        )
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(
            np.array([2049, 12], ">i4").tobytes() + LABELS.astype("u1").tobytes()
        )
    monkeypatch.setattr("traso.data.sources.user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(datasets.mnist, "download_and_extract_archive", pytest.fail)
    dataset = read_dataset("mnist")
    assert np.array_equal(dataset.splits["train"].images[np.arange(12)], images[:, None])
    assert (dataset.classes, dataset.flips) == (("0", "1", "2"), False)


@pytest.mark.parametrize(
    ("classes", "known", "outputs", "expected"),
    [
        (["b", "a"], ["a", "b", "c"], 3, [1, 0]),
        (["2", "10"], [], 11, [2, 10]),
        (["tench"], ["goldfish, Carassius", "tench, Tinca tinca"], 2, [1]),
        (["n01443537", "n15075141"], [], 1000, [1, 999]),
        (["a", "b"], [], 2, [0, 1]),
    ],
)
def test_classes_are_matched(classes, known, outputs, expected):
    assert match_classes(classes, known, outputs) == expected


@pytest.mark.parametrize(
    ("classes", "known"), [(["a", "z"], ["a", "b"]), (["a", "b", "c"], []), (["0", "5"], ["a", "b"])]
)
def test_classes_that_do_not_match_are_refused(classes, known):
    with pytest.raises(InputError, match="--classes"):
        match_classes(classes, known, 2)


def test_the_detectors_parts_are_disjoint_and_of_the_stated_sizes(digits_test):
    keys = torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, 50_000))
    parts = torch.stack([in_part(keys, part) for part in DETECTOR_PARTS])
    assert (parts.sum(0) == 1).all()
    assert parts.double().mean(1).tolist() == pytest.approx([0.2, 0.3, 0.5], abs=0.01)
    sample = digits_test.sample(100, seed=5)
    assert torch.equal(in_part(sample.keys, "fit"), in_part(digits_test.keys, "fit")[sample.index])


def test_held_out_images_are_stratified_and_keep_their_copies(digits_test):
    doubled = Images.of(digits_test.read().repeat(2, 1, 1, 1), digits_test.labels.repeat(2))
    kept, held = hold_out(doubled, 0.2)
    assert not torch.isin(held.keys, kept.keys).any()
    assert (held.labels.bincount() / doubled.labels.bincount()).tolist() == pytest.approx([0.2] * 10, abs=0.01)


def test_a_limit_is_a_seeded_sample(digits_test):
    small, large, other = (digits_test.sample(count, seed).index for count, seed in ((50, 0), (200, 0), (50, 1)))
    assert torch.isin(small, large).all()
    assert small.max() > 500
    assert not torch.equal(small, other)


def test_budgets():
    assert parse_number("8/255") == 8 / 255
    assert (str(STANDARD), STANDARD.key, str(Linf(0.2)), str(L2(3))) == ("L∞ 8/255", "linf-8_255", "L∞ 0.2", "L2 3")
    assert choose_budgets([], None, [Linf(0.3)]) == [Linf(0.3)]
    assert choose_budgets([], "L2", [Linf(0.3)]) == [L2(0.5)]
    with pytest.raises(InputError, match="8/255"):
        Linf(8)


@given(st.text(max_size=8) | st.sampled_from(["nan", "inf", "1/0", "-1", "1e999", "8/255/2", ""]))
def test_any_text_is_a_valid_budget_or_an_input_error(text):
    try:
        budget = Linf(parse_number(text))
    except InputError:
        return
    assert 0 <= budget.eps <= 1


def test_a_models_numbered_classes_are_names(tmp_path):
    np.savez(tmp_path / "data.npz", x=PIXELS, y=LABELS % 2 + 1)
    images = images_for(model_for(classes=("1", "2", "3")), read_dataset(str(tmp_path / "data.npz")))
    assert images.labels.tolist() == (LABELS % 2).tolist()


def test_bare_arrays_beside_a_test_split_are_for_training(tmp_path):
    np.savez(tmp_path / "data.npz", x_test=PIXELS[:3], y_test=LABELS[:3], x=PIXELS[3:], y=LABELS[3:])
    assert {name: len(split) for name, split in read_dataset(str(tmp_path / "data.npz")).splits.items()} == {
        "train": 9,
        "test": 3,
    }


def test_a_class_that_training_lacks_is_refused(tmp_path):
    write_folder(tmp_path / "train")
    write_folder(tmp_path / "test", ["unknown"] * 3)
    with pytest.raises(InputError, match="'unknown'"):
        read_dataset(str(tmp_path))
