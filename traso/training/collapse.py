"""Catching a collapse within an epoch, and undoing it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from traso.attacks.pgd import pgd
from traso.attacks.task import Task
from traso.data.images import Images
from traso.models.weights import State
from traso.runtime import Runtime
from traso.runtime.training import TrainingRuntime
from traso.seeds import generator
from traso.training.checkpoints import weights_of
from traso.training.learner import Learner
from traso.training.pace import Pace
from traso.training.recipe import Recipe
from traso.training.resumable import Resumable

log = logging.getLogger(__name__)
_IMAGES, _STEPS, _STEP_SIZE = 128, 5, 0.4
_SHARE_OF_WORK = 0.02
# A collapse is a fall of so much, of this share of the best, and of so many standard errors.
_LEAST_FALL, _LEAST_SHARE, _STANDARD_ERRORS = 0.08, 0.4, 3
# Accuracies under attacks that differ in size by more than this are not compared.
_SAME_SIZE = 1.15


def has_collapsed(accuracy: float, best: float, images: int) -> bool:
    chance = _STANDARD_ERRORS * math.sqrt(best * (1 - best) / images)
    return best - accuracy > max(_LEAST_FALL, _LEAST_SHARE * best, chance)


def collapses(history: Sequence[Mapping[str, float]], images: int) -> list[int]:
    """List the epochs in which PGD-10 accuracy on so many images collapsed, from its best since the last one."""
    epochs, best = [], 0.0
    for figures in history:
        robust = figures["val/robust_accuracy"]
        if has_collapsed(robust, best, images):
            epochs.append(int(figures["epoch"]))
            best = robust
        best = max(best, robust)
    return epochs


class CollapseGuard(Resumable):
    """Attacks the live model now and then, and goes back to the last sound weights if its accuracy has collapsed.

    The averaged weights, which validation sees, would show it only later.
    """

    def __init__(self, runtime: Runtime, learner: Learner, validation: Images, recipe: Recipe) -> None:
        self._runtime, self._learner, self._budget = runtime, learner, recipe.budget
        self._probe = validation.sample(_IMAGES, seed=0)
        self.best, self.eps, self.next_check = 0.0, 0.0, 0.0  # the best accuracy at about this ε; in passes
        self.sound: State = {}

    def is_due(self, pace: Pace) -> bool:
        return pace.passes >= self.next_check

    def undoes(self, pace: Pace, eps: float) -> bool:
        """Check the model under an attack of this size, and say whether it had to be put back."""
        self.next_check = pace.passes + len(self._probe) * _STEPS / _SHARE_OF_WORK
        if not self.eps / _SAME_SIZE <= eps <= self.eps * _SAME_SIZE:
            self.best, self.eps = 0.0, eps
        accuracy = self._runtime.team.broadcast(self._accuracy(eps))
        if not has_collapsed(accuracy, self.best, len(self._probe)):
            self.best, self.sound = max(self.best, accuracy), weights_of(self._learner.result.model)
            return False
        log.warning(
            "Accuracy under attack collapsed from %.0f%% to %.0f%% at step %d. Training goes back to before that.",
            100 * self.best, 100 * accuracy, pace.step,
        )  # fmt: skip
        self._learner.go_back(self.sound)
        # That best may have been luck, which must not hold the run back for ever.
        self.best = self._runtime.team.broadcast(self._accuracy(eps))
        return True

    def _accuracy(self, eps: float) -> float:
        runtime, labels = self._runtime, self._probe.labels.to(self._runtime.device)
        TrainingRuntime(runtime).load(self._learner.model, for_verdicts=False)
        task = Task(runtime, self._probe.read(runtime.device), labels, replace(self._budget, eps=eps), generator(0))
        examples = pgd(task, _STEPS, _STEP_SIZE * eps)
        return float((runtime.logits(examples, exact=False).argmax(1) == labels).float().mean())
