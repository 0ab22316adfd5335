"""Steering a run to the largest attack that keeps a clean accuracy."""

import torch
from torch import nn

from traso.data.images import Images
from traso.models.outputs import predict
from traso.models.weights import State
from traso.runtime import Runtime
from traso.runtime.training import TrainingRuntime
from traso.training.addons import mixed_weights
from traso.training.checkpoints import weights_of
from traso.training.resumable import Resumable

_CHECKS = 40
# The change in the attack's size for each unit of accuracy above the aim: at once, and over a whole run.
_PROPORTIONAL, _INTEGRAL = 3.0, 40.0
# The aim is a little above the floor, and at the start allows this much more error, since training will remove it.
_MARGIN, _EARLY_ERROR = 0.003, 0.5
_LEVELS, _BISECTIONS = 32, 5


class AccuracyFloor(Resumable):
    """A proportional-integral controller of `size`, the share of its full size that the attack has."""

    def __init__(self, floor: float, size: float, runtime: Runtime, validation: Images) -> None:
        self._floor, self._runtime, self._validation = floor, runtime, validation
        self.size, self.integral, self.last_check = size, size, 0.0
        self.keeping: State = {}  # the latest weights that kept the floor

    def is_due(self, done: float) -> bool:
        return done >= self.last_check + 1 / _CHECKS

    def steer(self, model: nn.Module, done: float) -> None:
        accuracy = self._accuracy(model, exact=False)
        if accuracy >= self._floor + _MARGIN:
            self.keeping = weights_of(model)
        aim = self._floor + _MARGIN - (1 - self._floor) * _EARLY_ERROR * (1 - done) ** 2
        self.integral = min(max(self.integral + _INTEGRAL * (accuracy - aim) * (done - self.last_check), 0), 1)
        size = min(max(self.integral + _PROPORTIONAL * (accuracy - aim), 0), 1)
        self.size, self.last_check = round(size * _LEVELS) / _LEVELS, done

    def land(self, model: nn.Module) -> None:
        """If the last weights miss the floor, move them as little as is needed towards the latest that kept it."""
        if not self.keeping or self._accuracy(model) >= self._floor:
            return
        last, low, high = weights_of(model), 0.0, 1.0
        for _ in range(_BISECTIONS):
            model.load_state_dict(mixed_weights(last, self.keeping, share := (low + high) / 2))
            low, high = (low, share) if self._accuracy(model) >= self._floor else (share, high)
        model.load_state_dict(mixed_weights(last, self.keeping, high))

    def _accuracy(self, model: nn.Module, *, exact: bool = True) -> float:
        runtime = self._runtime
        TrainingRuntime(runtime).load(model, for_verdicts=exact)

        def hits(block: Images) -> torch.Tensor:
            return predict(runtime.logits(block.read(runtime.device), exact=exact)).cpu() == block.labels

        return float(torch.cat([*runtime.team.share(hits, runtime.blocks(self._validation))]).double().mean())
