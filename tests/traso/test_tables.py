"""Every row and column of a table is read as it was meant, or refused with a remedy that works."""

import numpy as np
import pytest
from PIL import Image

from traso import InputError
from traso.data.sources import Hints, read_dataset
from traso.models.class_names import read_class_names

PETS = ["cat", "dog"] * 3
SPLITS = ["train"] * 4 + ["test"] * 2


@pytest.fixture
def read(tmp_path):
    """From a table's text to each split's labels, in the order of its rows."""
    for n in range(12):
        for name in (f"p{n}.png", f"my p{n}.png", f"10{n}.png", "image.png"):
            Image.new("L", (2, 2), n).save(tmp_path / name)

    def labels(text, **hints):
        (tmp_path / "t.txt").write_text(text, encoding="utf-8")
        found = read_dataset(str(tmp_path / "t.txt"), hints=Hints(**hints))
        return {name: [found.classes[n] for n in split.labels] for name, split in found.splits.items()}

    return labels


def table(header, *columns, name="p{}.png", between=","):
    rows = [between.join([name.format(n), *map(str, cells)]) for n, cells in enumerate(zip(*columns, strict=True))]
    return "\n".join([header, *rows]) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        table("Pets of 2024; checked\n\nfile,label", PETS),
        table("Pets,\nExported by,Ann\nfile,label", PETS),
        table("# made by a script, twice\nDatei;Tier", PETS, between=";"),
        table("# file,label", PETS),
        table("# file label", PETS, between=" "),
        table("# a list of pets", PETS),
        table("file,label", PETS).replace("p3", "# the rest\n#p9.png,cat\nfile,label\np3"),
        table("", PETS, between=" "),
        table("", PETS, between="   ", name="my p{}.png"),
        table("image class", PETS, between=" ", name="p{}"),
        table("0,1", PETS),
        table("", PETS, [64] * 6, [48] * 6),
        table("file|label", PETS, between="|"),
        table("id,breed", PETS, name="10{}.0"),
        table("", PETS, *[range(n, n + 6) for n in range(4)], between="\t"),
        table("", np.linspace(0.1, 0.6, 6), PETS),
        table("file,label,class_id", PETS, [0, 1] * 3),
        table("file,label", ["cat", "Dog", "Cat", "dog", "cat.", " DOG "]),
        table("file,label,class", PETS, [""] * 6),
        table("file,label,usage,test_date", PETS, ["Casual", "Sports"] * 3, [f"2024-01-0{n}" for n in range(6)]),
        table("file,source", PETS),
    ],
    ids=range(21),
)
def test_tables_that_mean_the_same(read, text):
    assert read(text) == {"test": PETS}


@pytest.mark.parametrize(
    ("heading", "train", "test"),
    [
        ("which", "train", "dev"),
        ("Usage", "Training", "Testing"),
        ("is_train", 1, 0),
        ("is_training_image", "1.0", "0.0"),
        ("test", "no", "yes"),
        ("isValid", "FALSE", "TRUE"),
    ],
)
def test_splits_are_read(read, heading, train, test):
    text = table(f"file,label,{heading}", PETS, [train] * 4 + [test] * 2)
    assert read(text) == {"train": PETS[:4], "test": PETS[4:]}


@pytest.mark.parametrize(
    ("heading", "marks"),
    [
        ("which", [*SPLITS[:5], ""]),
        ("which", [*SPLITS[:5], "tset"]),
        ("which", ["train"] * 4 + ["spare"] * 2),
        ("Usage", ["Training"] * 4 + ["Leaderboard", "PrivateTest"]),
        ("split", [0, 0, 0, 0, 1, 1]),
        ("phase", [0, 0, 0, 0, 1, 1]),
        ("fold", range(6)),
        ("held_out", [0, 0, 0, 0, 1, 1]),
        ("datasplit", ["a", "b"] * 3),
        ("which", ["tr"] * 4 + ["te"] * 2),
        ("split", [""] * 6),
    ],
)
def test_an_unknown_split_is_refused(read, heading, marks):
    text = table(f"file,label,{heading}", PETS, marks)
    with pytest.raises(InputError, match=rf"Row \d .* column {heading}.*--split-column none"):
        read(text)
    assert read(text, split_column="none") == {"test": PETS}
    assert read(table(f"file,label,{heading}", PETS, SPLITS))["test"] == PETS[4:]


def test_two_columns_of_splits_must_agree(read):
    text = table("file,label,split,is_test", PETS, SPLITS, [1, 0, 0, 0, 0, 0])
    with pytest.raises(InputError, match="--split-column"):
        read(text)
    assert read(text, split_column="is_test")["test"] == ["cat"]
    assert read(table("file,label,fold,split", PETS, range(6), SPLITS))["test"] == PETS[4:]


@pytest.mark.parametrize(
    ("header", "choice"),
    [
        ("file,label,class", "label"),
        ("file,TrueLabel,target", "TrueLabel"),
        ("file,species,category", "species"),
        ("file,label,label", "2"),
        ("", "2"),
    ],
)
def test_two_columns_that_could_be_the_labels(read, header, choice):
    text = table(header, PETS, PETS[::-1])
    with pytest.raises(InputError, match=r"could each hold the labels.*--label-column"):
        read(text)
    assert read(text, label_column=choice) == {"test": PETS}


def test_labels_that_repeat_nothing_are_known_by_their_heading(read):
    assert read(table("ImageId,TrueLabel", range(1, 13))) == {"test": list(map(str, range(1, 13)))}


def test_splits_in_a_joined_heading_or_in_the_paths(read, tmp_path):
    for name in ("train", "test"):
        (tmp_path / name).symlink_to(tmp_path)
    in_paths = "file,label\n" + "".join(f"{own}/p{n}.png,{PETS[n]}\n" for n, own in enumerate(SPLITS))
    for text in (table("file,label,istrain", PETS, [1, 1, 1, 1, 0, 0]), in_paths):
        assert read(text) == {"train": PETS[:4], "test": PETS[4:]}


@pytest.mark.parametrize(("labels", "words"), [([1, 2, -100, 3], "no label"), (np.linspace(0.01, 0.9, 12), "measure")])
def test_numbers_that_are_no_classes(read, labels, words):
    with pytest.raises(InputError, match=words):
        read(table("file,label", labels))


def test_a_class_called_train_is_no_split(read):
    assert read(table("file,vehicle", ["car", "train"] * 3)) == {"test": ["car", "train"] * 3}


@pytest.mark.parametrize("mark", ["?", "n/a", "N.A.", "-", "null", "#DIV/0!", "<NA>", "None", "-1"])
def test_a_missing_label_is_no_class(read, mark):
    labels = ["0", "1", mark, "1"]
    with pytest.raises(InputError, match=r"Row 4 .* no label.*--exact-classes"):
        read(table("file,label", labels))
    assert read(table("file,label", labels), exact_classes=True) == {"test": labels}


def test_spellings_that_differ_on_purpose(read):
    for labels in (["C", "C++", "C#", "none"], ["-1", "1"], list("aAbBcCdDeE")):
        assert read(table("file,label", labels)) == {"test": labels}
    with pytest.raises(InputError, match="one class or two"):
        read(table("file,label", "aAb"))
    assert read(table("file,label", "aAb"), exact_classes=True) == {"test": list("aAb")}
    assert read(table("", ["1.000e+00", "1,0", "1.0e+01"], between=";")) == {"test": ["1", "1", "10"]}


def test_a_label_with_a_space_among_spaces(read):
    with pytest.raises(InputError, match=r"Row 3 .* spaces in quotes"):
        read(table("", ["cat", "sea lion"] * 2, between=" "))
    assert read(table("", ["cat", '"sea lion"'], between=" ")) == {"test": ["cat", "sea lion"]}


def test_the_first_row_is_no_header_for_lack_of_its_file(read):
    with pytest.raises(InputError, match="gone: there is no such file"):
        read("gone,cat\n" + table("", PETS, name="p{}"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"sea lion": "1", "cat": "0"}'),
        ("a.json", '{"label2id": {"sea\xa0lion": 1.0, "cat": 0}}'),
        ("a.json", '{"1": ["n02", "sea lion"], "0": ["n01", "cat"]}'),
        ("a.txt", '["cat", "sea lion"]'),
        ("a.txt", "# the classes\n1: sea lion\n0: cat\n"),
        ("a.txt", "0 cat\n1 sea lion\n"),
    ],
)
def test_class_names(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_class_names(tmp_path / name) == ("cat", "sea lion")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"0": "a", "0": "b", "1": "c"}', "twice"),
        ('["a", "", "c"]', "class 1 has no name"),
        ('{"0": "1", "1": "2", "2": "0"}', "both its keys and its values"),
        ('{"a": "1", "b": "2"}', "from 0"),
    ],
)
def test_ambiguous_class_names(tmp_path, text, words):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=words):
        read_class_names(tmp_path / "a.json")
