"""The paper's detector, its ablation, and a control that transforms nothing."""

from collections.abc import Callable

from torch import Tensor

from traso.detect.calibration.fitting import ENOUGH, Fitting
from traso.detect.detectors.budget_examples import budget_examples
from traso.detect.detectors.distance import joint_distance
from traso.detect.detectors.selection import LOWER_SHARES, choose
from traso.detect.detectors.view import View
from traso.detect.transforms.table import parse_transforms


class Dual:
    """How far transformations move the output. Weak examples move more than clean images, and strong ones less."""

    two_sided = True

    def __init__(self, transform: str | Callable[[Tensor], Tensor] | None = None) -> None:
        # A built-in one is kept by name, which can be stored.
        is_named = transform and isinstance(transform, str)
        self.transform = "+".join(map(str, parse_transforms(str(transform)))) if is_named else transform

    def fit(self, fitting: Fitting) -> None:
        if self.transform in (None, ""):
            if sum(map(len, fitting.given.values())) < ENOUGH and (own := budget_examples(fitting)):
                # They also decide the share of each tail.
                fitting.examples = fitting.given | own
            best = choose(fitting, LOWER_SHARES if self.two_sided else (0.0,))
            self.finalists = [[str(choice), choice.lower_share, choice.tpr] for choice in best]
            self.transform = str(best[0])
        elif isinstance(self.transform, str):
            for transform in parse_transforms(self.transform):
                transform.check_fits(*fitting.runtime.shape[1:])

    def score(self, view: View) -> Tensor:
        transforms = [self.transform] if callable(self.transform) else parse_transforms(str(self.transform))
        return joint_distance([view.distance(transform) for transform in transforms])


class Single(Dual):
    two_sided = False


class Margin:
    """Minus the margin of the highest logit. A detector that does no better than this has not earned its passes."""

    two_sided = True

    def fit(self, fitting: Fitting) -> None:
        """There is nothing to learn."""

    def score(self, view: View) -> Tensor:
        return -view.margin(view.logits)
