"""Where fine-tuning starts, and whether it got anywhere."""

from dataclasses import dataclass

from torch import nn

from traso.data.images import Images
from traso.models.copying import copy_model
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.training import TrainingRuntime
from traso.threats import Threat
from traso.training.batchnorm import adopt_statistics
from traso.training.heads import fit_head, last_layer
from traso.training.validation import is_near_chance, validate

# Shares of a start's clean accuracy that hold under attack: from which it needs no warm-up, and has little to gain.
_ROBUST, _NO_ROOM = 1 / 3, 0.8
_LEAST_GAIN = 0.02


@dataclass(frozen=True)
class Start:
    model: nn.Module
    scores: dict[str, float]  # on the validation images
    is_guessing: bool

    @classmethod
    def of(
        cls,
        model: nn.Module,
        images: Images,
        validation: Images,
        budget: Threat,
        options: RuntimeOptions | None,
        *,
        as_it_is: bool,
        may_fit_head: bool,
    ) -> Start:
        """Score a copy that has the images' statistics. If it only guesses, its last layer is first fitted."""
        runtime = Runtime(model, validation, options)
        scores = validate(runtime, validation, budget)
        if not as_it_is:
            own = TrainingRuntime(runtime).trainable()
            adopt_statistics(own, images, runtime)
            if may_fit_head and is_near_chance(scores, validation.labels, margin=0.15):
                fit_head(last_layer(own, runtime.torch_model.sample[:2]), runtime, images)
                TrainingRuntime(runtime).load(own)
                scores = validate(runtime, validation, budget)
            (model := copy_model(model)).load_state_dict(own.model.state_dict())
        return cls(model, scores, is_near_chance(scores, validation.labels))

    def keeps(self, share: float) -> bool:
        """Whether so much of its accuracy holds under attack. That of a model which only guesses does not count."""
        return not self.is_guessing and self.scores["val/robust_accuracy"] >= share * self.scores["val/clean_accuracy"]

    @property
    def is_robust(self) -> bool:
        return self.keeps(_ROBUST)

    def shortfall(self, scores: dict[str, float], validation: Images) -> str | None:
        """Say what went wrong, if a result with these scores is hardly more robust than the start."""
        clean, after = scores["val/clean_accuracy"], scores["val/pgd_accuracy"]
        before = 0.0 if self.is_guessing else self.scores["val/robust_accuracy"]
        if is_near_chance(scores, validation.labels):
            return f"Fine-tuning left the model guessing, at {clean:.1%} clean accuracy. Try a lower `lr` or `eps`."
        # PGD-10 can be misled, so the ensemble's figure must show the gain too.
        gain = min(after - before, scores["val/robust_accuracy"])
        if gain >= _LEAST_GAIN or (self.keeps(_NO_ROOM) and scores["val/robust_accuracy"] >= _NO_ROOM * before):
            return None
        return (
            f"Fine-tuning left the model hardly more robust, or less: {min(after, scores['val/robust_accuracy']):.1%} "
            f"under attack, from {before:.1%}. Try more `epochs`, `time` or images, another `lr`, or less `eps`."
        )


def has_learnt(model: nn.Module) -> bool:
    """Whether it has been trained before, as far as its norms show: in a new one, all channels are alike."""
    norms = [layer for layer in model.modules() if "Norm" in type(layer).__name__]
    tensors = [getattr(layer, name, None) for layer in norms for name in ("weight", "bias")]
    return any(isinstance(own, nn.Parameter) and own.min() != own.max() for own in tensors)
