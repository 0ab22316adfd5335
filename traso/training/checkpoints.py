"""The weights worth keeping from a run."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from traso.models.weights import State


@dataclass(frozen=True)
class Checkpoint:
    epoch: int  # epochs trained
    scores: dict[str, float]
    weights: State


class Checkpoints(dict[str, Checkpoint]):
    """The best weights by PGD-10 accuracy (`adv`) and by that plus clean (`sum`), the `final` and the `early`."""

    def __init__(self, *, balanced: bool, keep_clean: bool = False) -> None:
        """`keep_clean` adds `clean`, which has the best clean accuracy."""
        super().__init__()
        self._contests = ["adv", "sum", "clean"] if keep_clean else ["adv", "sum"]
        self._prefix = "val/balanced_" if balanced else "val/"
        self.stopped_early = False

    def accuracies(self, scores: dict[str, float]) -> tuple[float, float]:
        """The clean and the robust accuracy that choose."""
        return scores[f"{self._prefix}clean_accuracy"], scores[f"{self._prefix}robust_accuracy"]

    def offer(self, epoch: int, scores: dict[str, float], model: nn.Module) -> None:
        weights = {key: value.detach().cpu().contiguous().clone() for key, value in model.state_dict().items()}
        new = self["final"] = Checkpoint(epoch, scores, weights)
        if not self.stopped_early:
            self["early"] = new
        for name in self._contests:
            if name not in self or self._merit(name, new) >= self._merit(name, self[name]):
                self[name] = new

    def state_dict(self) -> dict[str, Any]:
        return {"kept": {name: vars(kept) for name, kept in self.items()}, "stopped_early": self.stopped_early}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update({name: Checkpoint(**kept) for name, kept in state["kept"].items()})
        self.stopped_early = state["stopped_early"]

    def _merit(self, name: str, checkpoint: Checkpoint) -> tuple[float, float]:
        clean, robust = self.accuracies(checkpoint.scores)
        return {"adv": (robust, clean), "sum": (clean + robust, robust), "clean": (clean, robust)}[name]
