"""Which files of a folder, and which arrays of a file, are images of which split and class."""

import numpy as np
import pytest
from PIL import Image

from traso import InputError
from traso.data.folders import list_unlabelled
from traso.data.sources import Hints, read_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 6), dtype=np.uint8)


def save(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(root / name, "PNG")


def read(root, **hints):
    found = read_dataset(str(root), hints=Hints(**hints))
    return found.classes, {name: list(split.images.names) for name, split in found.splits.items()}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Final_Training/Images/{}", "Final_Test/Images/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("pets/train/{}", "pets/dev/{}"),
        ("data/images/TrainSet/{}", "data/images/holdout/{}"),
        ("train2017/{}", "val2017/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_splits_under_other_names_and_in_other_places(tmp_path, train, test):
    names = {s: [f"{f.format(pet)}/a.png" for pet in ("cat", "dog")] for s, f in (("train", train), ("test", test))}
    save(tmp_path, *names["train"], *names["test"])
    assert read(tmp_path) == (("cat", "dog"), names)


@pytest.mark.parametrize(
    ("folders", "words", "classes"),
    [
        (["lernen/cat", "lernen/dog", "prüfen/cat", "prüfen/dog"], "same folders", ("lernen", "prüfen")),
        (["train", "test", "extra"], "look like splits", ("extra", "test", "train")),
        (["train/cat", "train/dog", "spare/cat"], "images in spare", ("spare", "train")),
        (["pets/cat", "pets/dog"], "one class or hold the classes", ("pets",)),
        (["images", "masks"], "do not look like classes", ("images", "masks")),
        (["sea lion", "sea_lion"], "one class or two", ("sea lion", "sea_lion")),
    ],
)
def test_folders_that_may_be_no_classes(tmp_path, folders, words, classes):
    save(tmp_path, *(f"{folder}/a.png" for folder in folders))
    with pytest.raises(InputError, match=f"{words}.*--exact-classes"):
        read(tmp_path)
    assert read(tmp_path, exact_classes=True)[0] == classes
    assert read(tmp_path / folders[0].partition("/")[0])[0] == (("cat", "dog") if "/" in folders[0] else ())


def test_a_lone_folder_of_images_is_no_class(tmp_path):
    save(tmp_path, "images/a.png")
    assert read(tmp_path) == ((), {"test": ["images/a.png"]})


def test_splits_may_spell_a_class_differently(tmp_path):
    save(tmp_path, "train/cat/a.png", "train/dog/a.png", "test/Dog/a.png")
    assert read(tmp_path)[0] == ("cat", "dog")


def test_pillow_decides_what_is_an_image(tmp_path, caplog):
    images = ["cat/a.png", "cat/blob-1", "cat/photo.png.1", "dog/b.bin", "dog/c.txt"]
    save(tmp_path, *images)
    others = ["cat/README", "cat/Thumbs.db", "cat/a.png.json", "dog/P1.txt", "dog/.DS_Store"]
    for name in others:
        (tmp_path / name).write_text("P1 is no image")
    assert list(list_unlabelled(tmp_path).files().names) == read(tmp_path)[1]["test"] == images
    assert all(name in caplog.text for name in others)
    (tmp_path / "dog" / "blob-2").write_bytes(b"\x89PN")
    Image.new("L", (2, 2)).save(tmp_path / "dog" / "d.pcx")
    with pytest.raises(InputError, match=r"blob-2.*--on-error skip"):
        read(tmp_path)
    skipped = read_dataset(str(tmp_path), hints=Hints(skip_broken=True)).splits["test"].skipped
    assert (list(skipped), "it is PCX" in skipped["dog/d.pcx"]) == (["dog/blob-2", "dog/d.pcx"], True)


def test_training_arrays_never_stand_in_for_test_arrays_of_another_name(tmp_path):
    def sizes(split):
        arrays = {f"x_{split}": PIXELS[:1], f"y_{split}": [0]}
        np.savez(tmp_path / "a.npz", x_train=PIXELS, y_train=[0, 1, 0, 1], **arrays)
        return {name: len(part) for name, part in read_dataset(str(tmp_path / "a.npz")).splits.items()}

    with pytest.raises(InputError, match=r"x_spare .* x_test"):
        sizes("spare")
    assert sizes("test") == sizes("dev") == {"train": 4, "test": 1}


def test_names_in_an_array_of_labels(tmp_path):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=["cat", "Cat", "dog", "cat."])
    assert read_dataset(str(tmp_path / "a.npz")).splits["test"].labels.tolist() == [0, 0, 1, 0]
    np.savez(tmp_path / "a.npz", x=PIXELS, y=["cat", "?", "dog", "cat"])
    with pytest.raises(InputError, match="no label"):
        read_dataset(str(tmp_path / "a.npz"))
    assert read_dataset(str(tmp_path / "a.npz"), hints=Hints(exact_classes=True)).classes == ("?", "cat", "dog")
