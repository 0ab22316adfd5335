"""The table of detection methods, and how they are asked for by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from traso.detect.scorers.density import KernelDensity
from traso.detect.scorers.dual import Dual, Margin, Single
from traso.detect.scorers.fused import Fused
from traso.detect.scorers.mahalanobis import Mahalanobis
from traso.detect.scorers.rejection import NeuralRejection
from traso.detect.scorers.scene import SceneStatistics
from traso.detect.scorers.scorer import Scorer
from traso.detect.scorers.selective import Selective
from traso.detect.scorers.squeezing import FeatureSqueezing
from traso.errors import InputError, blame_input, look_up
from traso.usercode import SourceFile, names_file, read_reference

METHODS: dict[str, Callable[..., Scorer]] = {
    "dual": Dual,
    "single": Single,
    "fused": Fused,
    "fs": FeatureSqueezing,
    "kd-bu": KernelDensity,
    "nss": SceneStatistics,
    "dnr": NeuralRejection,
    "sfad": Selective,
    "mahalanobis": Mahalanobis,
    "margin": Margin,
}


@dataclass(frozen=True)
class Method:
    name: str  # a key of METHODS, or FILE.py:NAME without the file's folder
    source: SourceFile | None = None

    @classmethod
    def named(cls, spec: str) -> "Method":
        if not names_file(spec):
            look_up(spec, METHODS, "detection method")
            return cls(spec)
        source, name = read_reference(spec)
        return cls(f"{source.path.name}:{name}", source)

    def new(self, settings: Mapping[str, Any] | None = None) -> Scorer:
        """`settings` are the arguments of its class."""
        name = self.name.rpartition(":")[2]
        kind = self.source.load(name) if self.source else look_up(self.name, METHODS, "detection method")
        if not all(callable(getattr(kind, part, None)) for part in ("fit", "score")):
            raise InputError(f"{self.name} must be a class with the methods fit and score.")
        if unknown := [key for key in settings or {} if key not in inspect.signature(kind).parameters]:
            raise InputError(f"--method {self.name} takes no --{unknown[0].replace('_', '-')}. Leave it out.")
        with blame_input(f"Cannot make {self.name}"):
            return kind(**settings or {})
