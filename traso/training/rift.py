"""RiFT (Zhu et al., 2023): win back clean accuracy by fine-tuning the layer that robustness needs least."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.attacks.methods import plan_attacks
from traso.attacks.verify import generate
from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.errors import InputError
from traso.models.copying import copy_model
from traso.models.weights import State
from traso.runtime import Runtime
from traso.runtime.training import TrainingRuntime
from traso.search.strategy import Search
from traso.threats import Threat
from traso.training.addons import mixed_weights
from traso.training.checkpoints import Checkpoints
from traso.training.loop import Training, TrainingJob
from traso.training.losses import OBJECTIVES
from traso.training.recipe import CHECKPOINTS, SHARED_WITH_RIFT, Recipe
from traso.training.validation import are_unequal, validate

log = logging.getLogger(__name__)
_RADIUS, _ASCENTS = 0.1, 10
_ASCENT_BATCH, _MOST_EXAMPLES = 512, 1024
_SHARES = [share / 10 for share in range(11)]
_TOLERATED_LOSS = 0.005  # of PGD-10 accuracy


@dataclass(eq=False)
class Rift(TrainingJob):
    """Adversarial training for the recipe's `epochs`, if any, and then RiFT. It is used as `Training` is."""

    def __post_init__(self) -> None:
        self.validation = self.validation.cached()
        self._hardening = self._train(self.model, self.recipe) if self.recipe.epochs else None
        self._tuning: Training | None = None
        self.layer: str | None = None
        self.checkpoints = self._hardening.checkpoints if self._hardening else Checkpoints(balanced=False)
        self.history: list[dict[str, float]] = []

    @property
    def searches(self) -> list[Search]:
        return self._hardening.searches if self._hardening else []

    @property
    def features(self) -> dict[str, Tensor]:
        stage = self._hardening or self._tuning
        return stage.features if stage else {}

    @property
    def diverged(self) -> bool:
        return any(stage.diverged for stage in (self._hardening, self._tuning) if stage)

    def __iter__(self) -> Iterator[dict[str, float]]:
        if self._hardening and self.layer is None:
            for figures in self._hardening:
                self.history.append(figures)
                yield figures
        if self.diverged:
            return
        if self._tuning is None:
            self.layer = self._least_critical_layer()
            log.info("Fine-tuning %s, the layer that is least critical to robustness.", self.layer)
            self._tuning = self._tune(self.layer)
        for figures in self._tuning:
            self.history.append(figures | {"epoch": len(self.history) + 1})
            yield self.history[-1]
        self._interpolate(self._tuning.checkpoints["clean"].weights)

    def state_dict(self) -> dict[str, Any]:
        hardening, tuning = (stage.state_dict() if stage else None for stage in (self._hardening, self._tuning))
        return {"hardening": hardening, "tuning": tuning, "layer": self.layer, "history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layer, self.history = state["layer"], state["history"]
        if self._hardening:
            self._hardening.load_state_dict(state["hardening"])
        if self.layer:
            self._tuning = self._tune(self.layer)
            self._tuning.load_state_dict(state["tuning"])

    def _train(self, model: nn.Module, recipe: Recipe) -> Training:
        return Training(model, self.images, self.validation, recipe, self.options, self.seed, self.progress, self.extra)

    def _robust_model(self) -> nn.Module:
        model = copy_model(self.model)
        if self._hardening:
            model.load_state_dict(self._hardening.checkpoints["sum"].weights)
        return model

    def _least_critical_layer(self) -> str:
        # Each layer costs ten passes over these, which a short run on few images cannot afford in full.
        count = min(_MOST_EXAMPLES, max(64, len(self.images) // 40))
        images, model = self.images.sample(count, self.seed), self._robust_model()
        runtime = Runtime(model, images, self.options)
        found = criticalities(runtime, images, self.recipe.budget, self.seed, self.progress)
        if not found:
            raise InputError("RiFT needs a model with a convolution or a linear layer that is not frozen.")
        return min(found, key=found.__getitem__)

    def _tune(self, layer: str) -> Training:
        model, own = self._robust_model().requires_grad_(False), self.recipe
        model.get_submodule(layer).requires_grad_()
        kept = {key: getattr(own, key) for key in SHARED_WITH_RIFT}
        recipe = Recipe("standard", OBJECTIVES["clean"], "fixed", epochs=own.rift_epochs, lr=0.001, schedule="rift")
        return self._train(model, replace(recipe, **kept))

    def _interpolate(self, tuned: State) -> None:
        """Keep the most accurate mixture of the two models that is still about as robust as the first."""
        model = self._robust_model()
        runtime, robust = Runtime(model, self.validation, self.options), model.state_dict()
        mixed = (training := TrainingRuntime(runtime)).trainable()
        mixtures = Checkpoints(balanced=are_unequal(self.images.labels), keep_clean=True)
        least = -1.0
        for number, share in enumerate(_SHARES, 1):
            mixed.model.load_state_dict(mixed_weights(robust, tuned, share))
            training.load(mixed)
            scores = validate(runtime, self.validation, self.recipe.union) | {"rift/share": share}
            accuracy = mixtures.accuracies(scores)[1]
            least = accuracy - _TOLERATED_LOSS if share == 0 else least
            if accuracy >= least:
                mixtures.offer(len(self.history), scores, mixed.model)
            self.progress("mixing", number, len(_SHARES))
        self.checkpoints = Checkpoints(balanced=False)
        self.checkpoints.update(dict.fromkeys(CHECKPOINTS, mixtures["clean"]))
        self.checkpoints.at_full_size = True


def criticalities(
    runtime: Runtime, images: Images, budget: Threat, seed: int = 0, progress: Progress = no_progress
) -> dict[str, float]:
    """For each layer, how far a change of a tenth of its weights' size can raise the loss on PGD-10 examples."""
    runtime.gradients.require_for_training()
    (attack,) = plan_attacks(["pgd-10"], [budget])
    examples = torch.cat([block["images"] for block in generate(runtime, images, attack, seed=seed)])
    batches = list(zip(examples.split(_ASCENT_BATCH), images.labels.split(_ASCENT_BATCH), strict=True))
    model = (training := TrainingRuntime(runtime)).trainable().eval()
    weights = {
        name: layer.weight
        for name, layer in model.model.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear) and isinstance(layer.weight, nn.Parameter)
        if layer.weight.requires_grad
    }
    model.requires_grad_(False)

    def losses(pixels: Tensor, labels: Tensor) -> Iterator[Tensor]:
        """A batch's mean loss, in pieces that fit in memory."""
        for rows in runtime.batches(len(labels)):
            logits = training.forward(model, pixels[rows].to(runtime.device))
            yield F.cross_entropy(logits, labels[rows].to(runtime.device), reduction="sum") / len(labels)

    @torch.no_grad()
    def mean_loss() -> float:
        return sum(float(sum(losses(*batch))) * len(batch[1]) for batch in batches) / len(images)

    @torch.enable_grad()
    def highest_loss(weight: Tensor) -> float:
        original, highest = weight.detach().clone(), before
        weight.requires_grad_()
        for _ in range(_ASCENTS):
            for batch in batches:
                # A layer that eval mode leaves out has no gradient, and fine-tuning it would gain nothing.
                pieces = [torch.autograd.grad(loss, weight)[0] for loss in losses(*batch) if loss.requires_grad]
                if not pieces:
                    weight.requires_grad_(False)
                    return torch.inf
                weight.data += sum(pieces)
            change = weight.data - original
            weight.data.copy_(original + change * (_RADIUS * original.norm() / change.norm()).nan_to_num().clamp_max(1))
            highest = max(highest, mean_loss())
        weight.requires_grad_(False).copy_(original)
        return highest

    with training.arithmetic():
        before, found = mean_loss(), dict[str, float]()
        for name, highest in zip(weights, runtime.team.share(highest_loss, list(weights.values())), strict=True):
            found[name] = highest - before
            progress("weighing layers", len(found), len(weights))
    return found


def start_training(model: nn.Module, images: Images, validation: Images, recipe: Recipe, **how: Any) -> Training | Rift:
    return (Rift if recipe.rift_epochs else Training)(model, images, validation, recipe, **how)
