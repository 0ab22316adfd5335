"""Published data sets' own formats give the images and labels that were put in."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from scipy.io import savemat
from scipy.ndimage import gaussian_filter

from traso import InputError
from traso.data.labels import match_by_name
from traso.data.pixels import pixel_keys
from traso.data.sources import Hints, read_dataset

LABELS = np.arange(24) % 3


def photos(height=32, width=32):
    """Smooth, as photographs are, with colours that go together."""
    noise = np.random.default_rng(0).normal(size=(24, height, width, 3))
    return (128 + 400 * gaussian_filter(noise, (0, 2, 2, 0.7))).clip(0, 255).astype(np.uint8)


PHOTOS = photos()


def content(path, split="test", **hints):
    dataset = read_dataset(str(path), hints=Hints(**hints))
    own = dataset.splits[split]
    return own.keys.tolist(), [dataset.classes[label] for label in own.labels] if dataset.classes else None


def expected(images=PHOTOS, names="012", rows=slice(None)):
    stack = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
    return pixel_keys(stack[rows]).tolist(), names and [names[label] for label in LABELS[rows]]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def save_parquet(path, rows=slice(None), names=("zebra", "ant", "cat"), bare=False, **columns):
    images = [png(own) if bare else {"bytes": png(own), "path": None} for own in PHOTOS[rows]]
    table = pa.table({"img": images} | (columns or {"label": LABELS[rows]}))
    features = {
        name: {"names": names, "_type": "ClassLabel"} for name in table.column_names if "label" in name and names
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    described = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    parquet.write_table(described, path, row_group_size=5)
    return path


def test_a_hugging_face_repository_keeps_its_splits_shards_and_order_of_classes(tmp_path, caplog):
    save_parquet(tmp_path / "data/train-00000-of-00002.parquet", slice(7))
    save_parquet(tmp_path / "data/train-00001-of-00002.parquet", slice(7, 15))
    save_parquet(tmp_path / "data/validation-00000-of-00001.parquet", slice(15, 20))
    save_parquet(tmp_path / "data/test-00000-of-00001.parquet", slice(20, 24), label=[-1] * 4)
    (tmp_path / "banner.png").write_bytes(png(PHOTOS[0]))
    names = read_dataset(str(tmp_path)).classes
    assert (names, "test split" in caplog.text) == (("zebra", "ant", "cat"), True)
    assert content(tmp_path, "train") == expected(names=names, rows=slice(15))
    assert content(tmp_path) == expected(names=names, rows=slice(15, 20))


def test_a_parquet_file_without_metadata_is_read_as_a_table(tmp_path):
    columns = {"animal": [*"abc"] * 8, "split": ["train", "test"] * 12}
    path = save_parquet(tmp_path / "a.parquet", names=None, bare=True, **columns)
    assert content(path) == expected(names="abc", rows=slice(1, None, 2))
    assert content(save_parquet(path, label=[-1] * 24)) == expected(names=None)


def test_one_of_two_columns_of_labels_must_be_named(tmp_path):
    path = save_parquet(tmp_path / "a.parquet", fine_label=LABELS, coarse_label=LABELS // 2)
    with pytest.raises(InputError, match="fine_label, coarse_label"):
        content(path)
    assert content(path, label_column="fine_label") == expected(names=("zebra", "ant", "cat"))


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"label": [0] * 23 + [None]}, "no label"),
        ({"label": [0] * 23 + [3]}, "0 to 2"),
        ({"labels": [[0]] * 24}, "lists"),
    ],
)
def test_bad_labels_in_parquet_are_refused(tmp_path, columns, words):
    with pytest.raises(InputError, match=words):
        content(save_parquet(tmp_path / "a.parquet", **columns))


def test_two_configurations_are_not_mixed(tmp_path):
    for name in ("cropped", "full"):
        save_parquet(tmp_path / name / "test/0000.parquet")
    with pytest.raises(InputError, match="Give one of those folders"):
        content(tmp_path)
    assert len(content(tmp_path / "full")[0]) == 24


def save_batch(path, rows=slice(None), coarse=False):
    pixels = PHOTOS.transpose(0, 3, 1, 2).reshape(24, -1)
    np.column_stack([*[LABELS + 7] * coarse, LABELS, pixels])[rows].astype(np.uint8).tofile(path)
    return path


def test_cifars_batches(tmp_path):
    for name, rows in (("data_batch_1", slice(8)), ("data_batch_2", slice(8, 16)), ("test_batch", slice(16, 24))):
        save_batch(tmp_path / f"{name}.bin", rows)
    (tmp_path / "batches.meta.txt").write_text("\n".join("abcdefghij") + "\n\n")
    assert content(tmp_path, "train") == expected(names="abc", rows=slice(16))
    assert content(tmp_path) == content(tmp_path / "test_batch.bin") == expected(names="abc", rows=slice(16, 24))
    assert content(save_batch(tmp_path / "test.bin", coarse=True)) == expected()


def test_cifars_pickles_are_not_opened(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(b"\x80\x02}.")
    with pytest.raises(InputError, match="binary version"):
        content(tmp_path)


def save_svhn(path, rows=slice(None)):
    savemat(path, {"X": PHOTOS[rows].transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[rows, None]})
    return path


def test_svhn_stores_the_digit_0_as_10(tmp_path):
    for name, rows in (("train", slice(10)), ("test", slice(10, 20)), ("extra", slice(20, 24))):
        save_svhn(tmp_path / f"{name}_32x32.mat", rows)
    assert content(tmp_path) == expected(rows=slice(10, 20))
    assert not read_dataset(str(tmp_path)).flips


@pytest.mark.parametrize(("name", "save"), [("a.parquet", save_parquet), ("a.bin", save_batch), ("a.mat", save_svhn)])
@pytest.mark.parametrize("spoil", [lambda own: own[: len(own) * 5 // 7], lambda own: b"", lambda own: png(PHOTOS[0])])
def test_a_cut_off_or_mislabelled_file_gets_one_line(tmp_path, name, save, spoil):
    path = save(tmp_path / name)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=f"^[^\n]*{name}[^\n]*cut off[^\n]*$"):
        content(path)


GREY = photos(12, 12)[..., 0]


def pixel_frame(images=GREY, name="pixel{}", last=False):
    frame = pd.DataFrame(images.reshape(24, -1)).rename(columns=name.format)
    frame.insert(frame.shape[1] * last, "label", LABELS)
    return frame


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda frame, path: frame.to_csv(path, index=False),
        lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-16", lineterminator="\r\n"),
        lambda frame, path: frame.to_csv(path, index=False, header=False),
        lambda frame, path: pd.DataFrame(frame.to_numpy()).to_csv(path, index=False),
        lambda frame, path: frame.rename(columns=lambda n: n if n == "label" else int(n[5:]) + 1).to_csv(path),
        lambda frame, path: np.savetxt(path, frame.to_numpy()),
        lambda frame, path: (frame / np.where(frame.columns == "label", 1, 255)).to_csv(path, sep=";", decimal=","),
    ],
)
def test_a_table_of_pixels_as_people_save_it(tmp_path, write, last):
    write(pixel_frame(last=last), tmp_path / "a.csv")
    assert content(tmp_path / "a.csv") == expected(GREY)


def test_the_labels_of_a_table_that_is_sorted_by_class_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr("traso.data.pixel_tables._VALUES_AT_ONCE", 1000)
    pixel_frame().sort_values("label", kind="stable").to_csv(tmp_path / "a.csv", index=False, header=False)
    assert content(tmp_path / "a.csv") == expected(GREY, rows=LABELS.argsort(kind="stable"))


def test_pixels_in_one_cell_with_a_column_of_splits(tmp_path):
    cells = [" ".join(map(str, image.flat)) for image in GREY]
    frame = pd.DataFrame(
        {"emotion": LABELS, "pixels": cells, "Usage": ["Training", "PrivateTest", "PublicTest", "PrivateTest"] * 6}
    )
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert content(tmp_path / "a.csv") == expected(GREY, rows=slice(1, None, 2))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_the_order_of_a_tables_colours_is_found(tmp_path, axes):
    pixel_frame(photos(12, 12).transpose(axes)).to_csv(tmp_path / "a.csv", index=False)
    assert content(tmp_path / "a.csv") == expected(photos(12, 12))


def test_oblong_images_are_not_folded_into_a_square(tmp_path):
    pixel_frame(oblong := photos(9, 16)[..., 0]).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="--shape"):
        content(tmp_path / "a.csv")
    assert content(tmp_path / "a.csv", shape=(9, 16)) == expected(oblong)


def test_a_table_of_pixels_without_labels_and_one_that_is_cut_off(tmp_path):
    (path := tmp_path / "a.csv").write_text(text := pixel_frame().drop(columns="label").to_csv(index=False))
    assert content(path) == expected(GREY, names=None)
    path.write_text(text[:-100])
    with pytest.raises(InputError, match=r"Row 25 .* cut off"):
        content(path)


IDS = ("n03000001", "n01000001", "n02000001")


def save_images(folder, names):
    for name, pixels in zip(names, PHOTOS, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(pixels))


def test_tiny_imagenet(tmp_path):
    save_images(tmp_path / "train", [f"{own}/images/{own}_0.JPEG" for own in IDS])
    save_images(tmp_path / "test/images", ["test_0.JPEG"])
    save_images(tmp_path / "val/images", names := [f"val_{n:02}.JPEG" for n in range(24)])
    lines = [f"{name}\t{IDS[label]}\t0\t32\t44\t62\n" for name, label in zip(names, LABELS, strict=True)]
    (table := tmp_path / "val/val_annotations.txt").write_text("".join(reversed(lines)))
    assert content(tmp_path) == content(tmp_path / "val") == content(table) == expected(names=IDS)
    assert content(tmp_path, "train")[1] == sorted(IDS)
    table.write_text("".join(lines[:-1]))
    with pytest.raises(InputError, match="val_23"):
        content(tmp_path)
    (tmp_path / "val/images").rename(tmp_path / "val" / IDS[0])
    save_parquet(tmp_path / "val/metadata.parquet")
    assert content(tmp_path / "val")[1] == [IDS[0]] * 24


@pytest.mark.parametrize("layout", ["kaggle", "devkit", "list", "names"])
def test_imagenets_validation_images(tmp_path, layout):
    ids, stems = [IDS[label] for label in LABELS], [f"ILSVRC2012_val_{n:08}" for n in range(1, 25)]
    names = [
        f"{stem}_{own}.JPEG" if layout == "names" else f"{stem}.JPEG" for stem, own in zip(stems, ids, strict=True)
    ]
    save_images(folder := tmp_path / ("ILSVRC/Data/CLS-LOC/val" if layout == "kaggle" else "val"), names)
    if layout == "kaggle":
        rows = [f"{stem},{own} 1 2 3 4 {own} 5 6 7 8 \n" for stem, own in zip(stems, ids, strict=True)]
        (tmp_path / "LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(reversed(rows)))
    elif layout == "list":
        (tmp_path / "imagenet_2012_validation_synset_labels.txt").write_text("\n".join(ids))
    elif layout == "devkit":
        (kit := tmp_path / "ILSVRC2012_devkit_t12/data").mkdir(parents=True)
        np.savetxt(kit / "ILSVRC2012_validation_ground_truth.txt", LABELS + 1, "%d")
        with pytest.raises(InputError, match="no class indices"):
            content(tmp_path)
        savemat(kit / "meta.mat", {"synsets": np.array([*enumerate(IDS, 1)], [("ILSVRC2012_ID", "O"), ("WNID", "O")])})
    assert content(tmp_path) == content(folder) == expected(names=IDS)


def test_two_spellings_of_imagenets_classes_are_matched_by_their_places():
    from timm.data import ImageNetInfo
    from torchvision.models import ResNet18_Weights

    long, short = ImageNetInfo().label_descriptions(), ResNet18_Weights.DEFAULT.meta["categories"]
    assert match_by_name(long, short, 1000) == match_by_name(short, long, 1000) == [*range(1000)]
    assert match_by_name(sorted(long), short, 1000) is None
