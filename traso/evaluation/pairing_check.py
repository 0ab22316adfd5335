"""Whether a model and its data are paired as they should be, by trying the usual alternatives on a sample."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from traso.data.dataset import Dataset
from traso.data.images import Images
from traso.errors import InputError
from traso.evaluation.alternatives import Alternative, Sample, alternatives, harmless_changes, learnt_order
from traso.rates import Agreement, Rate, binomial_tail
from traso.runtime import Runtime

log = logging.getLogger(__name__)
# How a user says these things of a model, as a command or a call.
Spelling = Callable[[Mapping[str, Any]], str]
_FIRST_LOOK, _LONGEST_FIRST_LOOK, _ERRORS_TO_SEE = 32, 128, 5
# No test on fewer images can reach even the second level.
_LEVEL, _LOWER_LEVEL, _FEWEST = 1e-4, 1e-2, 7
# What an alternative must gain, as a share of the images and of the errors; and how far above chance it must be.
_LEAST_GAIN, _LEAST_MENDED, _LEAST_KAPPA = 0.03, 0.15, 0.25
_VAST_GAIN, _AT_ONCE = 0.4, 8
# On a large model, an alternative that gains less than this so far is not worth more passes.
_PROMISING = 0.07


def as_call(facts: Mapping[str, Any]) -> str:
    return f"traso.classifier(model, {', '.join(f'{key}={value!r}' for key, value in facts.items())})"


def check_pairing(
    runtime: Runtime,
    model: nn.Module,
    images: Images,
    source: tuple[Dataset, str] | None = None,
    spell: Spelling = as_call,
) -> None:
    """Refuse a pairing if a usual alternative to something that the user did not state is clearly more accurate.

    `source` is the data set and the split that the images are all of, if they can be framed and labelled anew.
    """
    if not images.are_labelled or len(sample := Sample(runtime, images)) < _FEWEST:
        return
    present, every = sample.present, torch.arange(len(sample))
    found = [own for own in alternatives(sample, model, source) if _is_better(sample, own, present, every)]
    if not found and (order := learnt_order(sample, model, source)):
        found = [order] if _is_better(sample, order, present, every[len(every) // 2 :]) else []
    rows = every[: max(runtime.block_size, _LONGEST_FIRST_LOOK // 2)]
    best = _most_accurate([own for family in found for own in (*family.variants(), family)], rows)
    if best and not _are_adversarial(sample, best, rows):
        now, then = (Rate.of(own.hits(rows)) for own in (present, best))
        raise InputError(
            f"The model gets {now.count} of {now.total} images right, but {then.count} {best.how}. "
            f"To take that: {best.instead or spell(best.take)}. To go on as it is: {spell(best.keep)}"
        )
    rows = every[:_FIRST_LOOK]
    agreement = Agreement.of(present.predictions(rows), present.labels[rows], runtime.classes)
    if len(rows) == _FIRST_LOOK and agreement.is_near_chance:
        log.warning(
            "The model gets %d of %d clean images right, which is near chance. "
            "Check its weights, `mean`, `std` and `classes`.",
            int(present.hits(rows).sum()),
            len(rows),
        )


def _is_better(sample: Sample, new: Alternative, old: Alternative, rows: Tensor) -> bool:
    """A paired sign test on ever more of the rows, which gives up as soon as `new` falls behind.

    It runs on the errors of `old` first. A right pairing has few, and an alternative mends fewer.
    """
    count = _FIRST_LOOK
    while count < min(len(rows), _LONGEST_FIRST_LOOK) and (~old.hits(rows[:count])).sum() < _ERRORS_TO_SEE:
        count *= 2
    while True:
        seen = rows[:count]
        hits = old.hits(seen)
        wins, losses = int(new.hits(seen[~hits]).sum()), 0
        needed = max(_LEAST_GAIN * len(seen), _LEAST_MENDED * int((~hits).sum()))
        to_go_on = max(needed / 2, _PROMISING * len(seen)) if sample.is_costly else needed / 2
        # On the first few images it need only mend some, and break no more.
        bearable = wins - (to_go_on if count > _FIRST_LOOK else 0 if wins else 1)
        for some in seen[hits].split(_AT_ONCE):
            losses += int((~new.hits(some)).sum()) if losses <= bearable else 0
        if losses > bearable:
            return False
        if wins - losses >= needed and _is_clear(sample, new, old, seen, binomial_tail(wins, wins + losses, 0.5)):
            return True
        if count >= len(rows):
            return False
        count *= 2


def _is_clear(sample: Sample, new: Alternative, old: Alternative, rows: Tensor, p_value: float) -> bool:
    """A few images are enough if the gain is vast."""
    before, after = (Agreement.of(own.predictions(rows), own.labels[rows], sample.classes) for own in (old, new))
    # A model that knows nothing can be right more often, by favouring a larger class.
    if after.kappa < max(_LEAST_KAPPA, before.kappa + _LEAST_GAIN):
        return False
    # And on images of one class, by giving that answer to all.
    if len(new.labels.unique()) == 1 and (before.is_near_chance or after.kappa < before.kappa + _LEAST_KAPPA):
        return False
    is_vast = after.kappa >= before.kappa + _VAST_GAIN and after.p_value < _LEVEL
    return p_value < (_LOWER_LEVEL if is_vast else _LEVEL)


def _are_adversarial(sample: Sample, best: Alternative, rows: Tensor) -> bool:
    """Whether a harmless change gains half as much. Almost any change mends such images, whatever the pairing."""
    halfway = (sample.present.hits(rows).sum() + best.hits(rows).sum()) / 2
    return any(changed.hits(rows).sum() >= halfway for changed in harmless_changes(sample))


def _most_accurate(candidates: list[Alternative], rows: Tensor) -> Alternative | None:
    """The first, and so most usual, of those that the best does not clearly beat. Most are dropped on a few rows."""
    if not candidates:
        return None
    for some in (rows[:_FIRST_LOOK], rows):
        hits = [own.hits(some) for own in candidates]
        best = max(hits, key=lambda own: int(own.sum()))
        beaten = [binomial_tail(int((best & ~own).sum()), int((best != own).sum()), 0.5) < _LOWER_LEVEL for own in hits]
        candidates = [own for own, is_beaten in zip(candidates, beaten, strict=True) if not is_beaten]
    return candidates[0]
