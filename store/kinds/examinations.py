"""A model's examination, as JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from traso.errors import blame_input
from traso.models.examination import Examination
from traso.models.outputs import Reading
from traso.models.probe import Probe
from traso.store.hdf5 import Artifact
from traso.store.hdf5.digest import to_json
from traso.store.hdf5.schema import StoredExamination


def encode_examination(examination: Examination) -> dict[str, Any]:
    return asdict(examination.reading) | asdict(examination.probe)


def examination_in(artifact: Artifact, store: Path | None = None) -> Examination | None:
    """Read a model's or a detector's examination. That of a model examined only on first use is in the `store`."""
    if saved := artifact.provenance.get("examination"):
        return _decode(saved)
    if store is None or not (path := examination_path(store, artifact.digest)).is_file():
        return None
    with blame_input(f"{path} is damaged", "Remove it."):
        return _decode(StoredExamination.model_validate_json(path.read_bytes()).model_dump())


def keep_examination(store: Path, model: Artifact, examination: Examination, draft: Path) -> None:
    draft.write_text(to_json(encode_examination(examination)), encoding="utf-8")
    (path := examination_path(store, model.digest)).parent.mkdir(exist_ok=True)
    draft.replace(path)


def examination_path(store: Path, digest: str) -> Path:
    return store / "examinations" / f"{digest}.json"


def _decode(saved: dict[str, Any]) -> Examination:
    reading = Reading(saved["part"], saved["width"], saved["scale"], saved["batches"])
    return Examination(reading, Probe(tuple(saved["shape"]), tuple(map(tuple, saved["scores"]))))
