"""The paper's detector, its ablation, and a control that transforms nothing."""

from collections.abc import Callable

from torch import Tensor

from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.selection import LOWER_SHARES, choose
from traso.detect.detectors.view import View
from traso.detect.transforms.table import Transform, candidates


class Dual:
    """How far one transformation moves the output. Weak examples move more than clean images, and strong ones less."""

    two_sided = True

    def __init__(self, transform: str | Callable[[Tensor], Tensor] | None = None) -> None:
        # A built-in one is kept by name, which can be stored.
        self.transform = str(Transform.parse(transform)) if transform and isinstance(transform, str) else transform

    def fit(self, fitting: Fitting) -> None:
        if self.transform in (None, ""):
            best = choose(fitting, candidates(), LOWER_SHARES if self.two_sided else (0.0,))
            self.finalists = [[str(choice.transform), choice.lower_share, choice.tpr] for choice in best]
            self.transform = str(best[0].transform)
        elif isinstance(self.transform, str):
            Transform.parse(self.transform).check_fits(*fitting.runtime.shape[1:])

    def score(self, view: View) -> Tensor:
        return view.distance(self.transform if callable(self.transform) else Transform.parse(str(self.transform)))


class Single(Dual):
    two_sided = False


class Margin:
    """Minus the margin of the highest logit. A detector that does no better than this has not earned its passes."""

    two_sided = True

    def fit(self, fitting: Fitting) -> None:
        """There is nothing to learn."""

    def score(self, view: View) -> Tensor:
        return -view.margin(view.logits)
