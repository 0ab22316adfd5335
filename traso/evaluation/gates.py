"""Limits that a step's figures must keep to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from traso.attacks.findings import ONLY_ASKED
from traso.errors import InputError
from traso.evaluation.result import Evaluation
from traso.rates import Rate
from traso.threats.attacker import Attacker


@dataclass(frozen=True)
class Gates:
    min_clean_accuracy: float | None = None
    min_robust_accuracy: float | None = None
    max_undetected_rate: float | None = None
    max_flagged_rate: float | None = None
    max_drop: float | None = None
    min_corruption_accuracy: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"`{name}` is a fraction from 0 to 1, such as 0.45; got {value:g}.")

    @property
    def need_reliable_attack(self) -> bool:
        return self.min_robust_accuracy is not None or self.max_undetected_rate is not None

    def check_meant_for(self, attacker: Attacker, *, stated: bool) -> None:
        """Refuse to gate on an attacker who only asks, unless the user `stated` that access."""
        if self.max_undetected_rate is not None:
            raise InputError(f"`max_undetected_rate` needs an attacker with gradients, and this one gets {attacker}.")
        if not stated:
            raise InputError(
                f"This attacker gets {attacker}, so the gate would be no bound on one with gradients. "
                f"To gate on it all the same, give `access` {attacker.access}."
            )

    def unmet_by_evaluation(self, result: Evaluation, metrics: Mapping[str, float | None]) -> Iterator[str]:
        """Yield the reason for each gate that is not met. A figure that cannot be believed meets none."""
        yield from _reasons_of_drop(result, met=False)
        for kind, least, rate in (
            ("clean", self.min_clean_accuracy, result.clean_accuracy),
            ("robust", self.min_robust_accuracy, Rate.of(result.robust(result.budget))),
            ("corruption", self.min_corruption_accuracy, result.corruptions.accuracy if result.corruptions else None),
        ):
            if least is None or rate is None:
                continue
            if "one_answer" in result.findings:
                yield f"the {kind} accuracy means nothing: the model gives one answer for every image."
            elif "near_chance" in result.findings:
                yield f"the {kind} accuracy means nothing: the model is right about as often as chance."
            elif rate.count / rate.total < least:
                yield f"the {kind} accuracy is {rate}, below {least:.2%}."
            elif kind == "robust" and not result.reliable and result.doubts != [ONLY_ASKED]:
                yield "the robust accuracy is unreliable."
        if self.max_undetected_rate is None:
            return
        rates = [value for key, value in metrics.items() if key.startswith("undetected_rate") and value is not None]
        if not rates:
            yield "no attack ran on a report image that the model gets right, so there is no undetected rate."
        elif max(rates) > self.max_undetected_rate:
            yield f"the undetected rate is {max(rates):.2%}, above {self.max_undetected_rate:.2%}."
        elif not metrics["reliable"]:
            yield "the attacks, and so the undetected rate, are unreliable."

    def undecided_by_evaluation(self, result: Evaluation) -> Iterator[str]:
        """Yield the reason for each gate that has too few images to be met or missed."""
        for reason in _reasons_of_drop(result, met=None):
            yield f"{reason} Compare on more images, or raise `max_drop`."

    def unmet_by_verdicts(self, flagged: Mapping[str, Rate]) -> Iterator[str]:
        """Yield the reason for each set of images of which too many are flagged."""
        for label, rate in flagged.items():
            if self.max_flagged_rate is not None and (rate.value or 0) > self.max_flagged_rate:
                yield f"of {label}, {rate} are flagged, above {self.max_flagged_rate:.2%}."


def _reasons_of_drop(result: Evaluation, *, met: bool | None) -> Sequence[str]:
    """Return the reasons of the gate against the baseline, if there is one and it went that way."""
    gate = result.comparison.gate if result.comparison else None
    return gate.reasons if gate is not None and gate.met is met else ()
