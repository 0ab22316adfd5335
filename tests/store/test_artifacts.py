import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from traso import InputError
from traso.store.hdf5.artifact import Artifact, RowsOnDisk
from traso.store.hdf5.registry import KINDS
from traso.store.hdf5.writer import Writer
from traso.store.workspace.catalog import Store
from traso.store.workspace.scratch import Workspace

VALUES = np.arange(60, dtype=np.float32).reshape(20, 3)


def write(path, pieces=1, values=VALUES, setting=1, inputs=(), run_id=""):
    writer = Writer(path)
    for piece in np.array_split(values, pieces):
        writer.append("values", piece)
    writer.settings |= {"classes": [], "channels": 1, "size": [1, 1], "flips": True, "setting": setting}
    writer.put_all("test/", {"labels": np.array([-1]), "keys": np.array([0]), "images": np.zeros((1, 1, 1, 1), "u1")})
    writer.finish("dataset", inputs, run_id, {"created": run_id})
    return Artifact.open(path)


def test_the_digest_covers_the_content_and_nothing_else(tmp_path):
    first = write(tmp_path / "a.h5")
    assert write(tmp_path / "b.h5", pieces=3, run_id="other").digest == first.digest
    changes = [{"values": VALUES + 1}, {"values": VALUES.reshape(10, 6)}, {"setting": 2}, {"inputs": [first]}]
    assert len({first.digest, *(write(tmp_path / f"{n}.h5", **change).digest for n, change in enumerate(changes))}) == 5


def test_a_large_array_is_checked_piece_by_piece_to_its_last_row(tmp_path, monkeypatch):
    monkeypatch.setattr("traso.store.hdf5.artifact._PIECE_BYTES", 90)
    write(tmp_path / "a.h5").verify()
    with h5py.File(shutil.copy(tmp_path / "a.h5", tmp_path / "b.h5"), "r+") as file:
        file["values"][-1, -1] = 0
    with pytest.raises(InputError, match="digest"):
        Artifact.open(tmp_path / "b.h5").verify()


@given(st.lists(st.integers(0, 19), min_size=1, max_size=30))
def test_rows_come_in_the_order_asked(rows):
    with h5py.File.in_memory() as file:
        assert np.array_equal(RowsOnDisk(file.create_dataset("v", data=VALUES))[np.array(rows)], VALUES[rows])


def virtual(file):
    layout = h5py.VirtualLayout((20, 3), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "values", (20, 3))
    file.create_virtual_dataset("more", layout)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda f: f["values"].__setitem__(3, 0), "digest"),
        (lambda f: f.attrs.__setitem__("settings", f.attrs["settings"].replace("true", "false")), "digest"),
        (lambda f: f.attrs.__setitem__("format_version", 99), "Upgrade"),
        (lambda f: f.attrs.__setitem__("inputs", '{"model": ["../../x"]}'), "not valid"),
        (lambda f: f.attrs.__delitem__("kind"), "not a whole"),
        (lambda f: f.__setitem__("group/more", h5py.ExternalLink("other.h5", "/")), "links"),
        (lambda f: f.create_dataset("more", (4,), "u1", external=[("other.bin", 0, 4)]), "another file"),
        (virtual, "another file"),
        (lambda f: f.create_dataset("more", (10**12,), "f4", chunks=(100,)), "declares more"),
    ],
)
def test_an_edited_artifact_is_refused(tmp_path, edit, words):
    with h5py.File(write(tmp_path / "a.h5").path, "r+") as file:
        edit(file)
    with pytest.raises(InputError, match=words):
        Artifact.open(tmp_path / "a.h5").tensor("values")


def test_one_wrong_bit_on_which_the_hdf5_library_never_returns_is_refused(tmp_path):
    """This is what the second reader, pyfive, is for. Once h5py returns too, it can go."""
    content = bytearray(write(path := tmp_path / "a.h5").path.read_bytes())
    # The size of the first text in the global heap, which then ends in the heap's empty part.
    content[content.index(b"GCOL") + 25] ^= 1 << 3
    path.write_bytes(content)
    code = "import h5py, sys; file = h5py.File(sys.argv[1]); print(flush=True); dict(file.attrs)"
    with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
        finally:
            process.kill()
    with pytest.raises(InputError, match="not a whole"):
        Artifact.open(path)


def test_a_cut_off_artifact_is_refused_and_then_replaced(tmp_path):
    store, draft = Store(tmp_path / "store"), write(tmp_path / "a.h5")
    path = store.add(draft.path, draft.kind, draft.digest).path
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="not a whole"):
        Artifact.open(path)
    assert np.array_equal(store.add(write(tmp_path / "b.h5").path, draft.kind, draft.digest).tensor("values"), VALUES)


def test_an_artifact_that_exists_is_reused_and_becomes_the_newest(tmp_path):
    store = Store(tmp_path / "store")
    for number, setting in enumerate((1, 2, 1)):
        draft = write(tmp_path / f"{number}.h5", setting=setting, run_id=str(number))
        store.add(draft.path, draft.kind, draft.digest)
    copied = Store(shutil.copytree(store.root, tmp_path / "copy", copy_function=shutil.copyfile))
    assert [artifact.run_id for artifact in copied.newest_first()] == ["0", "1"]
    assert copied.find(draft.digest[:8]).digest == copied.find(draft.name).digest == draft.digest


def test_a_journal_keeps_finished_work_until_the_job_is_done(tmp_path):
    computed = []

    def job(name, fail):
        with Workspace(tmp_path) as workspace, workspace.journal(name) as journal:
            value = journal("first", lambda: computed.append(name) or {"value": torch.tensor([len(computed)])})
            if fail:
                raise KeyboardInterrupt
            return int(value["value"])

    with pytest.raises(KeyboardInterrupt):
        job("a", fail=True)
    assert (job("b", fail=False), job("a", fail=False), computed) == (2, 1, ["a", "b"])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_every_kind_is_readable_with_plain_h5py(chain):
    artifacts = chain["sweep"].record["artifacts"]
    assert set(artifacts) == set(KINDS)
    files = {
        kind: h5py.File(path[1] if kind == "adversarial" else path, locking=False) for kind, path in artifacts.items()
    }
    for kind, file in files.items():
        assert (file.attrs["kind"], file.attrs["format_version"], len(file.attrs["run_id"])) == (kind, 1, 32)
    adversarial, dataset = files["adversarial"], files["dataset"]
    assert json.loads(adversarial.attrs["inputs"]) == {
        kind: [files[kind].attrs["digest"]] for kind in ("model", "dataset")
    }
    change = adversarial["images"][:] - dataset["test/images"][:][adversarial["source_index"][:]]
    assert (adversarial["images"].dtype, adversarial["images"].shape) == (np.float32, (898, 1, 8, 8))
    assert np.allclose(np.abs(change).max((1, 2, 3)), adversarial["distance"][:])
    assert adversarial["distance"][:].max() <= 0.1 + 1e-6
    assert (adversarial["predictions"][:] != adversarial["labels"][:])[adversarial["success"][:]].all()
    assert files["detections"]["flagged"][:].sum() == chain["detect"].metrics["flagged"]
    assert files["strategy"]["records/epoch"][:].tolist() == [0, 3]
    assert files["strategy"]["searches/1/population"].shape == (*files["strategy"]["searches/1/fitness"].shape, 3)
