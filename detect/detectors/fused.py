"""One score from many signals: a learnt part for the attacks that it saw, and clean-only parts for the others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.detectors.budget_examples import budget_examples
from traso.detect.detectors.crops import SIDE, crop_batches
from traso.detect.detectors.fused_signals import DITHER, TRANSFORMS, behaviour, moved_logits
from traso.detect.detectors.fused_training import PLANS, training_examples, training_images
from traso.detect.detectors.fusion import Signals, apply_fusion, fit_fusion
from traso.detect.detectors.grain import fit_grain, grain_signal
from traso.detect.detectors.learning import check_enough
from traso.detect.detectors.selection import moves_logits
from traso.detect.detectors.spectra import cosine_spectrum, fit_filters, matched_spectrum
from traso.detect.detectors.view import View
from traso.detect.detectors.whitening import fit_whitening
from traso.detect.transforms.table import Transform
from traso.errors import InputError, check_choice

# The panels of each stage. Experts that see different signals make different mistakes, which matters most where
# images are few. The pixels also have a say of their own, since a coarse example can behave like a clean image.
_BY_SPECTRA = {"early+cosine+matched": 0.08}, {"early+matched late+cosine late": 0.08, "cosine+matched": 0.025}
_BY_GRAIN = {"early+grain": 0.08}, {"late+grain late+cosine+grain": 0.08, "grain": 0.05}
# Dither moves the logits so little that their rounding, which differs between batches, must be kept out.
_LEAST_SQUARED_SHIFT = 1e-6
_FILTER_VALUES = 1 << 21
_PLAIN_PASSES, _HARDENED_PASSES = 3, 4
# The shares of clean images below which the first stage stands alone, and above which it has no say.
_EXIT_SHARES = (0.7, 0.8)


class Fused:
    """Judges each image by two passes, and takes the others only for one that is not plainly clean.

    The exit is part of the score, which is fixed before calibration, so the guarantee covers it.
    """

    def __init__(self, max_passes: int | None = None, fit_attacks: Sequence[str] = (), variation: bool = True) -> None:
        if max_passes is not None and max_passes < 1:
            raise InputError("`max_passes` must be 1 or more: the image itself takes one.")
        if not isinstance(variation, bool):
            raise InputError(f"`variation` must be True or False; got {variation!r}.")
        fit_attacks = fit_attacks.split(",") if isinstance(fit_attacks, str) else fit_attacks
        self.families = [check_choice(family, PLANS, "attack to fit on") for family in fit_attacks]
        self.max_passes, self.variation = max_passes, variation

    def fit(self, fitting: Fitting) -> None:
        within_budget = {} if self.families else budget_examples(fitting) or {}
        self.transforms = self._suitable_transforms(fitting, is_hardened=bool(within_budget))
        examples = Examples.join([*training_examples(fitting, self.families).values(), *within_budget.values()])
        check_enough(len(fitting.images), len(examples))
        self._fit_pixels(fitting, examples)
        rows, targets, sources = [], [], []
        for is_adversarial, group in training_images(fitting, examples, variation=self.variation):
            rows.append(fitting.measure(self._every_signal, group.images))
            targets.append(torch.full((len(group),), is_adversarial))
            sources.append(group.sources)
        signals = dict(zip(self._widths, torch.cat(rows).split(list(self._widths.values()), 1), strict=True))
        self._learn(signals, torch.cat(targets), torch.cat(sources), len(fitting.images), fitting.seed)

    def score(self, view: View) -> Tensor:
        moved = moved_logits(view, view.images, self.transforms[:1], self.whitening)
        signals = self._first_signals(view, moved)
        first = apply_fusion(self.first, signals)
        if not len(rows := (first > self.exit[0]).nonzero().squeeze(1)):
            return first
        later = moved_logits(view, view.images[rows], self.transforms[1:], self.whitening)
        moved = [*(logits[rows] for logits in moved), *later]
        signals = {name: group[rows] for name, group in signals.items()}
        full = apply_fusion(self.full, signals | {"late": self._behaviour(view.logits[rows], moved)})
        # With no jump at the exit, the rounding of another batch size cannot change a verdict there.
        weight = ((first[rows] - self.exit[0]) / (self.exit[1] - self.exit[0]).clamp_min(1e-9)).clamp_max(1)
        return first.index_put((rows,), first[rows].lerp(full, weight))

    def _suitable_transforms(self, fitting: Fitting, *, is_hardened: bool) -> list[str]:
        """A hardened model's answer hardly moves under the usual ones. Dither, in two passes, shows its examples."""
        passes = self.max_passes or _HARDENED_PASSES
        if is_hardened and passes >= 3 and moves_logits(fitting, Transform.parse(DITHER)):
            return [DITHER, *TRANSFORMS[: passes - 3]]
        return list(TRANSFORMS[: (self.max_passes or _PLAIN_PASSES) - 1])

    def _fit_pixels(self, fitting: Fitting, examples: Examples) -> None:
        """Fit all that looks at the pixels alone. The grain network needs images that hold many crops."""
        some = examples[:: -(-examples.images.numel() // _FILTER_VALUES)]
        clean = fitting.images[some.sources]
        self.whitening, self.filters = fit_whitening(clean), fit_filters(clean, some.images - clean)
        self.grain = {}
        if min(clean.shape[2:]) > 2 * SIDE:
            batches = crop_batches(fitting, examples, variation=self.variation)
            self.grain = fit_grain(batches, clean, self.filters, fitting.seed)

    def _behaviour(self, logits: Tensor, moved: Sequence[Tensor]) -> Tensor:
        return behaviour(logits, moved, _LEAST_SQUARED_SHIFT * (DITHER in self.transforms))

    def _first_signals(self, view: View, moved: Sequence[Tensor]) -> dict[str, Tensor]:
        signals = {"cosine": cosine_spectrum(view.images), "early": self._behaviour(view.logits, moved[:1])}
        if self.grain:
            return signals | {"grain": grain_signal(view.images, self.grain)}
        return signals | {"matched": matched_spectrum(view.images, self.filters)}

    def _every_signal(self, view: View) -> Tensor:
        moved = moved_logits(view, view.images, self.transforms, self.whitening)
        signals = self._first_signals(view, moved) | {"late": self._behaviour(view.logits, moved)}
        self._widths = {name: group.shape[1] for name, group in signals.items()}
        return torch.cat(list(signals.values()), 1)

    def _learn(self, signals: Signals, targets: Tensor, sources: Tensor, unchanged: int, seed: int) -> None:
        """Fit both stages and the exit. The first rows are of the `unchanged` clean images."""
        first, full = _BY_GRAIN if self.grain else _BY_SPECTRA
        self.first, unseen = fit_fusion(signals, first, targets, sources, seed)
        self.full = fit_fusion(signals, full, targets, sources, seed)[0]
        self.exit = unseen[:unchanged].nanquantile(unseen.new_tensor(_EXIT_SHARES))
