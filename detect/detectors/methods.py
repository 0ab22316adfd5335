"""The table of detection methods, and how they are asked for."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.dnr import NeuralRejection
from traso.detect.detectors.dual import Dual, Margin, Single
from traso.detect.detectors.feature_squeezing import FeatureSqueezing
from traso.detect.detectors.fused import Fused
from traso.detect.detectors.kd_bu import KernelDensity
from traso.detect.detectors.mahalanobis import Mahalanobis
from traso.detect.detectors.nss import SceneStatistics
from traso.detect.detectors.scorer import Scorer
from traso.detect.detectors.sfad import Selective
from traso.detect.detectors.view import View
from traso.errors import InputError, blame_input, check_choice, look_up
from traso.functions import name_of, signature_of, unwrapped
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
# Their score is the KL distance under one transformation.
OF_ONE_TRANSFORM = ("dual", "single")


@dataclass(frozen=True)
class DetectionMethod:
    """Makes scorers: of a built-in class, of one in a user's file, or of a class or an instance from Python."""

    name: str  # a key of METHODS, FILE.py:NAME without the file's folder, or the name of the object's class
    source: SourceFile | None = None
    given: Any = None  # the object

    @classmethod
    def named(cls, spec: str | Callable[..., Scorer] | Scorer) -> DetectionMethod:
        if not isinstance(spec, str):
            return cls(name_of(spec), given=spec)
        if not names_file(spec):
            return cls(check_choice(spec, METHODS, "detection method"))
        source, name = read_reference(spec)
        return cls(f"{source.path.name}:{name}", source)

    def new(self, settings: Mapping[str, Any] | None = None) -> Scorer:
        """Make a scorer, with `settings` as the arguments of its class. An instance takes none, and is copied."""
        kind = self.source.load(self.name.rpartition(":")[2]) if self.source else self.given
        kind = look_up(self.name, METHODS, "detection method") if kind is None else kind
        if inspect.isfunction(unwrapped(kind)):
            return _Unfitted(partial(kind, **settings or {}))
        if not all(callable(getattr(unwrapped(kind), part, None)) for part in ("fit", "score")):
            raise InputError(f"{self.name} must be a function of a view, or a class with the methods fit and score.")
        make: Callable[..., Any] = kind if inspect.isclass(unwrapped(kind)) else lambda: copy.deepcopy(kind)
        if unknown := [key for key in settings or {} if key not in signature_of(make).parameters]:
            raise InputError(f"The method {self.name} takes no `{unknown[0]}`. Leave it out.")
        with blame_input(f"Cannot make {self.name}"):
            return make(**settings or {})


class _Unfitted:
    """A function of a view, as a method that learns nothing."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def fit(self, fitting: Fitting) -> None:
        pass

    def score(self, view: View) -> Tensor:
        return self._function(view)
