"""Artifacts as Python objects."""

from pathlib import Path

from traso.detect.guard import Guard
from traso.disk import home_path
from traso.errors import InputError
from traso.evaluation.result import Evaluation
from traso.models.building import open_model
from traso.models.classifier import Classifier
from traso.runtime.isolation import isolated
from traso.store.hdf5 import Artifact
from traso.store.kinds.detector import check_guards, read_detector
from traso.store.kinds.evaluation import read_evaluation
from traso.store.kinds.model import read_model
from traso.store.workspace.catalog import Store, is_artifact_file, note_use


@isolated()
def load_model(path: str | Path) -> Classifier:
    """Load a model as a module that takes raw pixels. Its `network` takes normalised ones.

    Args:
        path: A model artifact, or anything else that `--model` takes, such as "hf:NAME" or an ONNX file.
    """
    if not is_artifact_file(home_path(path)):
        return open_model(str(path))
    return read_model(_open(path, "model"))


@isolated()
def load_guard(detector: str | Path, model: str | Path | None = None, *, on_error: str = "stop") -> Guard:
    """Load a detector artifact with its model, which by default is found beside it, as in a store."""
    artifact = _open(detector, "detector")
    guarded = _open(model, "model") if model else Store(artifact.path.parent).ancestor(artifact, "model")
    if guarded is None:
        raise InputError(f"The model of {detector} is not beside it. Give its path as well.")
    check_guards(artifact, guarded)
    note_use(guarded)
    return Guard(read_model(guarded), read_detector(artifact), on_error=on_error)


def load_evaluation(path: str | Path) -> Evaluation:
    """Load an evaluation artifact, with every verdict. It can be the `baseline` of `evaluate`."""
    return read_evaluation(_open(path, "evaluation"))


def _open(path: str | Path, kind: str) -> Artifact:
    if (artifact := Artifact.open(home_path(path))).kind != kind:
        raise InputError(f"{path} is of kind {artifact.kind}, and no {kind}.")
    note_use(artifact)
    return artifact
