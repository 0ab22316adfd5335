"""A model with its detector as an MLflow model, which answers for encoded image files."""

import base64
import math
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.metadata import requires
from pathlib import Path
from typing import Any

import torch

import traso
from traso.detect.guard import Guard
from traso.errors import InputError
from traso.models.examination import Examination
from traso.models.formats.table import LIBRARIES
from traso.models.outputs import Logits
from traso.models.probe import Probe, probe_images
from traso.store.bundling import Bundle, least_bundle
from traso.store.hdf5 import Artifact
from traso.store.kinds import detector as stored_detector
from traso.store.kinds import model as stored_model
from traso.store.tracking import mlflow_link
from traso.store.versions import installed_versions
from traso.usercode import SourceFile

_OPENCV_BUILDS = ("opencv-python-headless", "opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless")
_ANSWERS = {
    "prediction": "long",
    "class": "string",
    "flagged": "boolean",
    "verdict": "string",
    "p_value": "double",
    "distance": "double",
    "error": "string",
}


def save_for_serving(folder: Path, model: Artifact, detector: Artifact, scratch: Path) -> tuple[Guard, list[Bundle]]:
    """Save an MLflow model, with traso's code and those of the user's files that it needs. Returns those too."""
    guard = Guard(stored_model.read_model(model), stored_detector.read_detector(detector))
    probe, bundles = probe_images(guard.detector.shape), []
    expected, reading = guard(probe).distance, guard.detector.reading_of(guard.model)
    examination = Examination(reading, Probe.of(Logits(guard.model, reading).eval(), probe.shape[1:]))

    def model_answers(source: SourceFile) -> bool:
        return examination.holds_for(stored_model.read_model(model, lambda *_: iter([source])))

    def detector_answers(source: SourceFile) -> bool:
        found = Guard(guard.model, stored_detector.read_detector(detector, lambda *_: iter([source])))(probe)
        return torch.allclose(found.distance, expected, equal_nan=True)

    (data := scratch / "guard").mkdir(parents=True)
    checks: dict[str, dict[str, Callable[[SourceFile], bool]]] = {}
    for artifact, kind, check in ((model, stored_model, model_answers), (detector, stored_detector, detector_answers)):
        shutil.copyfile(artifact.path, data / f"{artifact.kind}.h5")
        if not (needed := kind.needed_file(artifact)):
            continue
        # The model and the detector may come from one file.
        reference = artifact.settings.get("method") or artifact.settings["model"]["architecture"]
        (own := checks.setdefault(needed[0], {}))[reference.rpartition(":")[2]] = check
        if (bundle := least_bundle(needed, own, scratch / "trials")) is None:
            raise InputError(
                f"Away from its folder, {needed[1]} fails or answers otherwise, so it cannot be served. Have it name "
                'each file that it reads from its own place, as in Path(__file__).parent / "config.json", '
                f"and make the {artifact.kind} again."
            )
        source = bundle.write(data / needed[0])
        (data / f"{needed[0]}.txt").write_text(source.path.relative_to(data).as_posix(), encoding="utf-8")
        bundles.append(bundle)
    mlflow_link.configure()
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    columns = Schema([ColSpec(kind, name, required=name != "distance") for name, kind in _ANSWERS.items()])
    # It asks for an example input, which would have to be one of the user's images.
    with warnings.catch_warnings(action="ignore"):
        pyfunc.save_model(
            str(folder),
            loader_module=__name__,
            data_path=str(data),
            # traso is on no package index, where its name would find someone else's package.
            signature=ModelSignature(Schema([ColSpec("binary", "image")]), columns),
            code_paths=[str(_copy_of_traso(scratch / "traso"))],
            pip_requirements=_requirements(stored_model.read_card(model).architecture),
        )
    return guard, bundles


def _copy_of_traso(folder: Path) -> Path:
    """Copy the package as one tree, which a clone without symbolic links is not."""
    parts = ("cli", "detect", "store")
    shutil.copytree(Path(traso.__file__).parent, folder, ignore=shutil.ignore_patterns(*parts))
    for name in parts:
        shutil.copytree(import_module(f"traso.{name}").__path__[0], folder / name)
    return folder


class _Served:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def predict(self, table: Any, params: Any = None) -> Any:
        import pandas as pd

        files = list(map(_content, table["image"]))
        if not files:
            return pd.DataFrame(columns=list(_ANSWERS))
        found, classes = self._guard(files), self._guard.classes
        answers = {key: own for key, own in vars(found).items() if key in _ANSWERS}
        columns = {key: own if isinstance(own, list) else own.tolist() for key, own in answers.items()}
        columns["class"] = [classes[n] if 0 <= n < len(classes) else "" for n in columns["prediction"]]
        # JSON has no NaN.
        columns["distance"] = pd.Series([d if math.isfinite(d) else None for d in columns["distance"]], dtype=object)
        return pd.DataFrame({name: columns[name] for name in _ANSWERS})


def _content(file: Any) -> bytes:
    """Decode a request's file to bytes and nothing else, since the guard would take a text for a path on the server."""
    with suppress(ValueError, TypeError):
        return base64.b64decode(file) if isinstance(file, str) else bytes(memoryview(file))
    return b""


def _load_pyfunc(path: str) -> _Served:
    """Load the model for MLflow, which calls this by name. Whoever serves one has chosen to run the code in it."""
    data = Path(path)

    def bundled(digest: str, *rest: Any) -> Iterator[SourceFile]:
        yield replace(SourceFile.read(data / (data / f"{digest}.txt").read_text(encoding="utf-8")), is_copy=True)

    model = stored_model.read_model(Artifact.open(data / "model.h5"), bundled)
    detector = stored_detector.read_detector(Artifact.open(data / "detector.h5"), bundled)
    guard = Guard(model, detector, on_error="skip")
    # A model that answers otherwise on this machine is refused now, and not at the first request.
    guard(probe_images(detector.shape))
    return _Served(guard)


def _requirements(architecture: str) -> list[str]:
    """Pin the libraries as they are installed, since other versions of Pillow or torch could move a verdict."""
    names = [re.split(r"[^\w.-]", line)[0] for line in requires("traso") or () if "extra ==" not in line]
    names += {"timm": ["timm"], **LIBRARIES}.get(architecture.partition(":")[0], ())
    found = installed_versions(names)
    # OpenCV's four builds are numbered alike, and a server has no screen.
    for number in installed_versions(_OPENCV_BUILDS).values():
        found[_OPENCV_BUILDS[0]] = number
    pinned = {name: f"{name}=={number.partition('+')[0]}" for name, number in found.items()}
    return [pinned.get(name, name) for name in dict.fromkeys([*names, *found])]
