"""`detect` on a user's files, and the table that it writes."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import traso
from tests.pictures import save_digits


@pytest.fixture
def detect(cli, chain):
    return lambda *given: cli("detect", "--detector", chain["calibrate"].output, "--csv", "verdicts.csv", *given)


def column(name):
    return {row["file"]: row[name] for row in csv.DictReader(Path("verdicts.csv").read_text().splitlines())}


@pytest.mark.parametrize("limit", [(), ("--limit", 3)])
def test_index_means_the_same_for_images_and_for_data(detect, digits_test, tmp_path, limit):
    save_digits(digits_test[:6], tmp_path / "in")[1].write_bytes(b"")
    detect("--images", "in", "--on-error", "skip", *limit)
    indices = column("index")
    detect("--data", "in", "--on-error", "skip", *limit)
    assert column("index") == indices
    assert indices.items() <= {f"000{n}.png": str(i) for n, i in enumerate([0, -1, 1, 2, 3, 4])}.items()


def test_12_bit_files_get_the_verdicts_of_their_8_bit_twins(cli, chain, detect, digits_test, tmp_path):
    paths = save_digits(digits_test[:4], tmp_path / "in")
    detect("--images", "in")
    expected = column("distance")
    for path in paths:
        Image.fromarray(np.rint(np.asarray(Image.open(path)) / 255 * 4095).astype(np.uint16)).save(path)
    assert detect("--images", "in").refused("--pixel-range", "0,4095")
    assert cli("import-data", "in").refused("--pixel-range", "0,4095")
    stored = cli("import-data", "in", "--pixel-range", "0,4095").output
    for given in (("--images", "in", "--pixel-range", "0,4095"), ("--data", stored)):
        assert (detect(*given).status, column("distance")) == (0, expected)
    guard = traso.load_guard(chain["calibrate"].output)
    with pytest.raises(traso.InputError, match="pixel_range"):
        guard(paths)
    guard.pixel_range = (0, 4095)
    assert guard(paths).distance.tolist() == pytest.approx(list(map(float, expected.values())), abs=1e-5)


def test_an_edited_file_of_verdicts_is_kept(detect):
    assert detect("--limit", 2).status == detect("--limit", 3).status == 0
    written = (path := Path("verdicts.csv")).read_bytes()
    for edited in (written.replace(b"p_value", b"p_value,checked"), written.replace(b"clean", b"mine", 1)):
        path.write_bytes(edited)
        assert detect("--limit", 3).refused("edited", "left alone")
        assert path.read_bytes() == edited
    path.unlink()
    assert detect("--limit", 3).status == 0
