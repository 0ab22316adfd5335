"""The same six images, saved in every way that people do, give the same data set."""

import gzip
import io
import struct
import tracemalloc
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from traso import InputError
from traso.data.pixels import pixel_keys
from traso.data.sources import Hints, read_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), dtype=np.uint8)
KEYS = pixel_keys(PIXELS.transpose(0, 3, 1, 2)).tolist()
NAMES = ["a.png", "b, c.png", "é.png", "d e.PNG", "007.png", "=f.png"]
LABELS = ["cat", "zèbre", "cat", "zèbre", "zèbre", "cat"]
INDICES = np.array([0, 1, 0, 1, 1, 0])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        Image.fromarray(pixels).save(tmp_path / "photos" / unicodedata.normalize("NFD", name))
    return tmp_path


def table(row, header="", between=",", end="\n", labels=LABELS):
    rows = [row.format(n=n, name=name, stem=name[:-4], label=labels[n]) for n, name in enumerate(NAMES)]
    return "".join(line.replace("|", between) + end for line in [header] * bool(header) + rows)


def content(dataset):
    return dataset.splits["test"].keys.tolist(), dataset.splits["test"].labels.tolist()


PLAIN = '"photos/{name}"|{label}'


@pytest.mark.parametrize(
    "saved",
    [
        table(PLAIN, "file|label").encode(),
        table(PLAIN).encode(),
        table(PLAIN, "File Name|Class", end="\r\n").encode("utf-8-sig"),
        table(PLAIN, "Datei|Tier", ";", "\r\n").encode("cp1252"),
        table(PLAIN, "file|label", "\t", "\r\n").encode("utf-16"),
        table(PLAIN, "file|label", end="\r").encode(),
        ("sep=;\r\n" + table(PLAIN, "file|label", ";") + ";\n;\n").encode(),
        table('{n}|"photos\\{name}"|{label}|', "|path|label|").encode(),
        table('{label}| "{name}" ').encode(),
        table('"{stem}"|{label}', "id|breed").encode(),
        table('{n}|{label}|"{name}"|1.5|Test', "id|label|image|weight|split").encode(),
        table(PLAIN, "file|label", labels=["0.0", "1.0", "0", "1", "1.0", "0"]).encode(),
    ],
    ids=range(12),
)
def test_a_table_as_spreadsheets_save_it(folder, saved):
    (folder / "labels.csv").write_bytes(saved)
    dataset = read_dataset(str(folder / "labels.csv"))
    assert content(dataset) == (KEYS, INDICES.tolist())
    assert dataset.classes in (("cat", "zèbre"), ("0", "1"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (table('"{name}"|{label}|x', "file|animal|mood"), "--label-column"),
        (table('"{name}"|{label}', "file|label") + "a.png,dog\n", "two labels"),
        (table('"{name}"|{label}', "file|label") + "g.png,\n", "Row 8 .* no label"),
        (table('"{name}"|{label}', "file|label") + "g.png,cat\n", "g.png: there is no such file"),
        (table("{name}|{label}", "file|label"), "Row 3 .* quotes"),
        ("file,label\nnowhere.png,cat\n", "--images"),
        ("file,label\n", "lists no images"),
        ("", "empty"),
        ("file,label,split\na.png,cat,spare\n", "Row 2 .* split 'spare'"),
        ("file,label\na.png,cat,,\n007.png,#N/A\n", "Row 3 .* no label"),
    ],
    ids=range(10),
)
def test_an_ambiguous_table_names_the_cause(folder, text, words):
    (folder / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        read_dataset(str(folder / "labels.csv"))


@pytest.mark.parametrize(("heading", "marks"), [("data set", ("train", "Test")), ("is_valid", ("False", "True"))])
def test_training_rows_stay_training_rows_under_any_heading(folder, heading, marks):
    (folder / "t.csv").write_text(f"class id,file,label,{heading}\n0,a.png,cat,{marks[0]}\n0,007.png,cat,{marks[1]}\n")
    splits = read_dataset(str(folder / "t.csv")).splits
    assert {name: split.keys.tolist() for name, split in splits.items()} == {"train": KEYS[:1], "test": KEYS[4:5]}


def test_ids_and_sizes_are_no_labels(folder):
    (folder / "t.csv").write_text(table('{n}|"{name}"|7', "id|filename|width"))
    assert content(read_dataset(str(folder / "t.csv"))) == (KEYS, [-1] * 6)


def test_hints_settle_a_table(folder):
    (folder / "elsewhere").mkdir()
    (path := folder / "elsewhere" / "t.csv").write_text(table('"{name}"|{label}|x', "file|animal|mood"))
    dataset = read_dataset(str(path), hints=Hints(images=folder / "photos", label_column="animal"))
    assert content(dataset) == (KEYS, INDICES.tolist())


@pytest.mark.parametrize(
    "labels", [INDICES, INDICES[:, None].astype("f4"), np.eye(2, dtype=bool)[INDICES]], ids=range(3)
)
@pytest.mark.parametrize(
    "images",
    [PIXELS, PIXELS.transpose(0, 3, 1, 2) / 255, np.asfortranarray(PIXELS), PIXELS.astype(">f4"), PIXELS.astype("i8")],
    ids=range(5),
)
def test_arrays_in_every_layout(tmp_path, images, labels):
    np.save(tmp_path / "pets_X_test.npy", images)
    np.save(tmp_path / "pets_y_test.npy", labels)
    np.savez_compressed(tmp_path / "bare.npz", images, labels)
    for source in (tmp_path, tmp_path / "pets_X_test.npy", tmp_path / "bare.npz"):
        assert content(read_dataset(str(source))) == (KEYS, INDICES.tolist())


def test_an_array_alone_has_no_labels_until_they_are_named(tmp_path):
    np.save(tmp_path / "some.npy", PIXELS)
    np.save(tmp_path / "truth.npy", INDICES)
    assert read_dataset(str(tmp_path / "some.npy")).classes == ()
    assert content(read_dataset(str(tmp_path / "some.npy"), hints=Hints(tmp_path / "truth.npy")))[1] == INDICES.tolist()
    np.save(tmp_path / "label.npy", INDICES)
    assert content(read_dataset(str(tmp_path / "some.npy")))[1] == INDICES.tolist()
    np.savez(tmp_path / "odd.npz", x=PIXELS, truth=INDICES)
    with pytest.raises(InputError, match="Expected x and y"):
        read_dataset(str(tmp_path / "odd.npz"))


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()


def test_mnist_s_files_packed_or_not(tmp_path):
    grey = PIXELS[..., 0]
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(grey[:4])))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(INDICES[:4])))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(INDICES[:4]))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(grey[4:]))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(INDICES[4:]))
    dataset = read_dataset(str(tmp_path))
    assert np.array_equal(dataset.splits["train"].images[np.arange(4)][:, 0], grey[:4])
    assert content(dataset) == content(read_dataset(str(tmp_path / "t10k-images.idx3-ubyte")))
    assert (content(dataset)[1], dataset.flips) == ([1, 0], False)
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(grey[4:])[:-1])
    with pytest.raises(InputError, match="cut off"):
        read_dataset(str(tmp_path))


def test_a_false_header_is_refused_before_any_memory_is_taken(tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (10**9, 99, 99)}
    )
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    (tmp_path / "huge.npy").write_bytes(header.getvalue())
    for name in ("huge.npz", "huge.npy"):
        with pytest.raises(InputError, match="cut off"):
            read_dataset(str(tmp_path / name))


def test_a_large_file_is_read_in_pieces_and_one_dark_piece_does_not_decide_its_range(tmp_path):
    images = np.ones((16_000, 32, 32), np.float32)
    images[-1] = 255
    np.savez(tmp_path / "large.npz", x=images, y=np.zeros(len(images)))
    tracemalloc.start()
    dataset, peak = read_dataset(str(tmp_path / "large.npz")), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.splits["test"].images[np.array([0, -1])].max((1, 2, 3)).tolist() == [1, 255]
    assert peak < images.nbytes / 2


def test_a_flat_folder_has_no_labels(folder):
    dataset = read_dataset(str(folder / "photos"))
    assert (dataset.classes, sorted(content(dataset)[0]), set(content(dataset)[1])) == ((), sorted(KEYS), {-1})


def png_of_size(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" * 99)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("empty.jpg", b""),
        ("page.jpg", b"<html>"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic"),
        ("cut.png", png_of_size(999, 999)),
        ("large.png", png_of_size(9000, 9000)),
        ("bomb.png", png_of_size(10**5, 10**5)),
        ("thread.png", png_of_size(10**6, 1)),
    ],
)
def test_a_broken_image_is_named_or_skipped(folder, name, saved):
    (folder / "photos" / name).write_bytes(saved)
    with pytest.raises(InputError, match=f"{name}.*--on-error skip"):
        read_dataset(str(folder / "photos"))
    split = read_dataset(str(folder / "photos"), hints=Hints(skip_broken=True)).splits["test"]
    assert (sorted(split.keys), list(split.skipped)) == (sorted(KEYS), [name])
    assert "0x" not in split.skipped[name]
