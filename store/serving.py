"""A model with its detector as an MLflow model, which answers for encoded image files."""

import base64
import math
import re
import shutil
import warnings
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import requires, version
from pathlib import Path
from typing import Any

import traso
from traso.detect.guard import Guard
from traso.store import detector as stored_detector
from traso.store import mlflow_link, trust
from traso.store import model as stored_model
from traso.store.artifact import Artifact
from traso.usercode import SourceFile

_ANSWERS = {
    "prediction": "long",
    "class": "string",
    "flagged": "boolean",
    "verdict": "string",
    "p_value": "double",
    "distance": "double",
    "error": "string",
}


def save_for_serving(folder: Path, model: Artifact, detector: Artifact, scratch: Path) -> Guard:
    """It holds all the code that it needs: traso's own, and the user's files."""
    guard = Guard(stored_model.read_model(model), stored_detector.read_detector(detector))
    (data := scratch / "guard").mkdir(parents=True)
    for artifact, kind in ((model, stored_model), (detector, stored_detector)):
        shutil.copyfile(artifact.path, data / f"{artifact.kind}.h5")
        if needed := kind.needed_file(artifact):
            source = trust.lay_out(trust.recall(*needed), needed[2], data / needed[0])
            (data / f"{needed[0]}.txt").write_text(source.path.relative_to(data).as_posix(), encoding="utf-8")
    mlflow_link.configure()
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    answers = Schema([ColSpec(kind, name, required=name != "distance") for name, kind in _ANSWERS.items()])
    # It asks for an example input, which would have to be one of the user's images.
    with warnings.catch_warnings(action="ignore"):
        pyfunc.save_model(
            str(folder),
            loader_module=__name__,
            data_path=str(data),
            # traso is on no package index, where its name would find someone else's package.
            code_paths=[str(Path(traso.__file__).parent)],
            signature=ModelSignature(Schema([ColSpec("binary", "image")]), answers),
            pip_requirements=_requirements(stored_model.read_card(model).architecture),
        )
    return guard


class _Served:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def predict(self, table: Any, params: Any = None) -> Any:
        import pandas as pd

        files = list(map(_content, table["image"]))
        if not files:
            return pd.DataFrame(columns=list(_ANSWERS))
        found, classes = self._guard(files), self._guard.classes
        columns = {key: own if isinstance(own, list) else own.tolist() for key, own in vars(found).items()}
        columns["class"] = [classes[n] if 0 <= n < len(classes) else "" for n in columns["prediction"]]
        # JSON has no NaN.
        columns["distance"] = pd.Series([d if math.isfinite(d) else None for d in columns["distance"]], dtype=object)
        return pd.DataFrame({name: columns[name] for name in _ANSWERS})


def _content(file: Any) -> bytes:
    """Bytes and nothing else, since the guard would take a text for the path of a file on the server."""
    with suppress(ValueError, TypeError):
        return base64.b64decode(file) if isinstance(file, str) else bytes(memoryview(file))
    return b""


def _load_pyfunc(path: str) -> _Served:
    """MLflow calls this by its name. Whoever serves an MLflow model has chosen to run the code in it."""
    data = Path(path)

    def bundled(digest: str, name: str, neighbours: Mapping[str, str]) -> SourceFile:
        return SourceFile.read(data / (data / f"{digest}.txt").read_text(encoding="utf-8"))

    model = stored_model.read_model(Artifact.open(data / "model.h5"), bundled)
    return _Served(
        Guard(model, stored_detector.read_detector(Artifact.open(data / "detector.h5"), bundled), on_error="skip")
    )


def _requirements(architecture: str) -> list[str]:
    """As they are installed, since other versions of Pillow or torch could move a verdict."""
    names = [re.split(r"[^\w.-]", line)[0] for line in requires("traso") or () if "extra ==" not in line]
    return [
        f"{name}=={version(name).partition('+')[0]}" for name in (*names, *["timm"] * architecture.startswith("timm:"))
    ]
