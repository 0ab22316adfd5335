"""Whether a model's gradients can be followed, and if not, which surrogate's can."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from traso.errors import InputError, suppress_failure
from traso.runtime.agreement import Response, same_logits
from traso.runtime.bpda import BPDA
from traso.runtime.squashing import Squashing
from traso.runtime.surrogate import Surrogate, uncompiled
from traso.runtime.twin import Twin
from traso.seeds import generator
from traso.torch_internals.backward_graph import has_custom_backward
from traso.torch_internals.kernels import without_kernels

# Short enough for any network to be nearly linear along it, and long enough to clear float32's rounding.
_SHORT_STEP, _SHORT_STEP_VALUES = 0.25 / 255, 3 * 32 * 32
_PLAUSIBLE_RATIO = (0.2, 5.0)
_LONG_STEPS = (2 / 255, 8 / 255, 32 / 255, 128 / 255)
_PROBES = 8
# Models put floors of 1e-6 or less under their probabilities.
_NEAR_FLOOR = -13
# How many times as far as the model's own gradient each must lead, since an attack should stay as published if it can.
_HANDICAPS = {
    Surrogate(): 1.0,
    Surrogate(bpda=True): 1.1,
    Surrogate(skip_preprocessing=True): 1.25,
    Surrogate(bpda=True, temperature=0.3): 3.0,
    Surrogate(bpda=True, temperature=1.0): 3.3,
}


@dataclass(frozen=True)
class Gradients:
    """What was found out about a model's gradients."""

    surrogate: Surrogate = Surrogate()  # noqa: RUF009 (it is frozen)
    usable: bool = True  # with the surrogate
    has_cuts: bool = False  # whether some operation cuts the gradient off, if only on a path that matters little
    is_constant: bool = False  # whether the outputs hardly change, as those of a deep or zeroed new model
    lacking: str = ""  # why it has none at all

    def require(self, remedy: str) -> None:
        if self.lacking:
            raise InputError(f"The model has no gradients, since {self.lacking}. {remedy}")
        if not self.usable:
            raise InputError(
                "The model hides its gradients, and traso found no way around that, so an attack that follows them "
                f"would fail and make it look robust. {remedy}"
            )

    def require_for_training(self) -> None:
        """Refuse masked gradients, unless the outputs are constant: such a model may only be untrained."""
        if not self.is_constant:
            self.require("Train it without the operation that hides them, and put that back afterwards.")


def examine_gradients(twin: Twin, response: Response) -> Gradients:
    """Test the gradients in the model's `response`, and choose a surrogate. Sound ones cost about three passes."""
    seen = _inspect(twin, response.images[:1])
    base = Surrogate(finite=not seen.is_finite, skip_squashing=seen.is_squashed and _may_saturate(twin, response))
    predicts = _predicts(twin, response)
    if predicts and not (seen.has_cuts or seen.has_custom_backward):
        return Gradients(base)
    probes = _Probes(twin, response)
    if probes.is_constant:
        return Gradients(replace(base, bpda=seen.has_cuts), usable=False, has_cuts=seen.has_cuts, is_constant=True)
    handicaps = {
        replace(surrogate, finite=base.finite, skip_squashing=base.skip_squashing): handicap
        for surrogate, handicap in _HANDICAPS.items()
        if not (predicts and surrogate.temperature)
    }
    surrogate, gains = probes.best(handicaps)
    usable = predicts or probes.beats_chance(gains)
    return Gradients(surrogate if usable else base, usable, seen.has_cuts)


@dataclass
class _Seen:
    has_cuts: bool = False
    has_custom_backward: bool = False
    is_squashed: bool = False
    is_finite: bool = True


@torch.enable_grad()
def _inspect(twin: Twin, image: Tensor) -> _Seen:
    """Watch one pass over an image with black and white areas."""
    image, third = image.clone(), max(1, image.shape[3] // 3)
    image[..., :third], image[..., -third:] = 0, 1
    seen, bpda = _Seen(), BPDA(image.requires_grad_())
    with suppress_failure():
        with uncompiled(), without_kernels(), bpda, Squashing() as squashing:
            logits = twin(image)
        seen.has_custom_backward, seen.is_squashed = has_custom_backward(logits), squashing.explains(logits)
        (gradient,) = torch.autograd.grad(logits.topk(2).values.diff().sum(), image)
        seen.is_finite = bool(gradient.isfinite().all())
    seen.has_cuts = bpda.intervened
    return seen


def _may_saturate(twin: Twin, response: Response) -> bool:
    """Whether the outputs may saturate: a softmax's logarithms do only at a floor, and a sigmoid does sooner."""
    logits, is_sigmoid = response.logits, twin.model.reading.scale == "sigmoids"
    return is_sigmoid or logits.shape[1] == 2 or bool(logits.abs().max() <= 1) or bool(logits.min() < _NEAR_FLOOR)


@torch.no_grad()
def _predicts(twin: Twin, response: Response) -> bool:
    """Whether a short step along the gradient moves the margin about as far as the gradient says."""
    images, gradient = response.images, response.gradient.view_as(response.images)
    # In a larger image, the same step in every pixel would be a longer one.
    step = _SHORT_STEP * min(1, _SHORT_STEP_VALUES / images[0].numel())
    ahead = (images + step * gradient.sign()).clamp(0, 1)
    actual = (twin(ahead).gather(1, response.pair) - response.logits.gather(1, response.pair)).diff()[:, 0]
    ratio = actual / (gradient * (ahead - images)).sum((1, 2, 3))
    return bool(((ratio > _PLAUSIBLE_RATIO[0]) & (ratio < _PLAUSIBLE_RATIO[1])).float().mean() >= 0.75)


class _Probes:
    """Points near the sample, at which long steps along each surrogate's gradient are tried."""

    def __init__(self, twin: Twin, response: Response) -> None:
        rows = torch.arange(_PROBES) % len(response.images)
        self._noise = torch.randn(response.images[rows].shape, generator=generator("probes")).to(response.images)
        self._twin, self._pair, self._batch_size = twin, response.pair[rows], len(response.images)
        # Off the grid of 8-bit values, on which a defence's steps may all lie.
        self._points = (response.images[rows] + self._noise.roll(1, 0) / 255).clamp(0, 1)

    @property
    @torch.no_grad()
    def is_constant(self) -> bool:
        logits = self._logits(torch.cat([self._points, self._noise.sigmoid()]))
        return same_logits(logits, logits[:1].expand_as(logits))

    def best(self, handicaps: dict[Surrogate, float]) -> tuple[Surrogate, Tensor]:
        """The surrogate whose gradient leads furthest, and its gains. Each length of step counts alike."""
        gains = torch.stack([self._gains(surrogate) for surrogate in handicaps])
        totals = gains.sum(2).cpu()
        merits = (totals / totals.abs().amax(0).clamp_min(1e-30)).sum(1) / torch.tensor(list(handicaps.values()))
        return list(handicaps)[number := int(merits.argmax())], gains[number]

    def beats_chance(self, gains: Tensor) -> bool:
        """Whether at some length of step most probes gain, and by twice what random directions change."""
        by_chance = self._changes(self._noise.sign()).abs().sum(1)
        return bool(((gains.sum(1) > 2 * by_chance) & ((gains > 0).float().mean(1) >= 0.75)).any())

    def _gains(self, surrogate: Surrogate) -> Tensor:
        """The gains in margin along a surrogate's gradient. One that the model cannot run with gains nothing."""
        model = partial(self._twin, surrogate=surrogate)
        with suppress_failure():
            batches = zip(self._points.split(self._batch_size), self._pair.split(self._batch_size), strict=True)
            gradient = torch.cat([Response.of(model, points, pair).gradient for points, pair in batches])
            return self._changes(gradient.view_as(self._points).sign())
        return self._points.new_zeros(len(_LONG_STEPS), _PROBES)

    @torch.no_grad()
    def _changes(self, direction: Tensor) -> Tensor:
        """The change in each probe's margin, from a step back to a step ahead, for each length of step."""

        def margins(step: float) -> Tensor:
            return self._logits((self._points + step * direction).clamp(0, 1)).gather(1, self._pair).diff()[:, 0]

        return torch.stack([margins(step) - margins(-step) for step in _LONG_STEPS]).nan_to_num(0.0, 0.0, 0.0)

    def _logits(self, images: Tensor) -> Tensor:
        return torch.cat([self._twin(batch) for batch in images.split(self._batch_size)])
