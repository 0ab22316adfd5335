"""The table of detection methods, and how they are asked for by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from traso.detect.detectors.dnr import NeuralRejection
from traso.detect.detectors.dual import Dual, Margin, Single
from traso.detect.detectors.feature_squeezing import FeatureSqueezing
from traso.detect.detectors.fused import Fused
from traso.detect.detectors.kd_bu import KernelDensity
from traso.detect.detectors.mahalanobis import Mahalanobis
from traso.detect.detectors.nss import SceneStatistics
from traso.detect.detectors.scorer import Scorer
from traso.detect.detectors.sfad import Selective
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
class DetectionMethod:
    name: str  # a key of METHODS, or FILE.py:NAME without the file's folder
    source: SourceFile | None = None

    @classmethod
    def named(cls, spec: str) -> "DetectionMethod":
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
