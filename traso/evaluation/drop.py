"""Whether accuracy fell by more than is allowed, as far as the images can tell."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from traso.errors import InputError
from traso.evaluation.difference import Difference

# No number of images resolves a limit of zero, so no interval need be narrower than this to each side.
_FINEST = 0.01
# More images may disagree a little more often, and the advice should still hold.
_SPARE = 1.25


@dataclass(frozen=True)
class DropVerdict:
    met: bool | None  # None: there are too few images to tell
    reasons: Sequence[str] = ()  # where it is met, what the images could not rule out

    def __bool__(self) -> bool:
        return bool(self.met)

    @property
    def title(self) -> str:
        return {True: "met", False: "not met", None: "too few images to tell"}[self.met]


def judge_drop(differences: Mapping[str, Difference], max_drop: float) -> DropVerdict:
    """Judge each figure by its 95% interval.

    A drop is too large only if the whole interval says so. An interval that straddles the limit passes if it is narrow
    enough to tell the limit from no drop at all; how wide it is hardly depends on the luck of the sample.
    """
    if not 0 <= max_drop <= 1:
        raise InputError(f"`max_drop` is a fraction from 0 to 1, such as 0.02; got {max_drop:g}.")
    limit, needed = f"{100 * max_drop:g} points", max(max_drop, _FINEST)
    moved = {name: f"the {name} accuracy changed by {own}" for name, own in differences.items()}
    if fallen := [name for name, own in differences.items() if own.interval[1] < -max_drop]:
        return DropVerdict(False, [f"{moved[name]}, a drop of more than {limit}." for name in fallen])
    unsure = {name: own for name, own in differences.items() if own.interval[0] < -max_drop}
    if not (wide := [name for name, own in unsure.items() if own.half_width > needed]):
        return DropVerdict(
            True, [f"{moved[name]}, so a drop of more than {limit} is possible, but not shown." for name in unsure]
        )
    name = max(wide, key=lambda name: unsure[name].half_width)
    enough = _rounded_up(round(_SPARE * unsure[name].images_for(needed)))
    reason = f"{unsure[name].total:,} images are too few to tell a drop of {limit} from noise: {moved[name]}."
    return DropVerdict(None, [f"{reason} That takes about {enough:,}."])


def _rounded_up(count: int) -> int:
    """Round up to two digits."""
    unit = 10 ** max(0, len(str(count)) - 2)
    return math.ceil(count / unit) * unit
