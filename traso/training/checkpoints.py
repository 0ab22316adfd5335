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


def weights_of(model: nn.Module) -> State:
    return {key: value.detach().cpu().contiguous().clone() for key, value in model.state_dict().items()}


class Checkpoints(dict[str, Checkpoint]):
    """The best weights by PGD-10 accuracy (`adv`) and by that plus clean (`sum`), the `final` and the `early`."""

    def __init__(self, *, balanced: bool, keep_clean: bool = False, floor: float | None = None) -> None:
        """`keep_clean` adds `clean`, the most accurate. A `floor` adds `floor`, the most robust that keeps it."""
        super().__init__()
        self._contests = ["adv", "sum", *(["clean"] if keep_clean else []), *(["floor"] if floor else [])]
        self._prefix, self._floor = "val/balanced_" if balanced else "val/", floor or 0.0
        self.stopped_early = False
        self.at_full_size = False  # whether they are from after the attack had grown

    def accuracies(self, scores: dict[str, float]) -> tuple[float, float]:
        """The clean and the robust accuracy that choose."""
        return scores[f"{self._prefix}clean_accuracy"], scores[f"{self._prefix}robust_accuracy"]

    def offer(self, epoch: int, scores: dict[str, float], model: nn.Module, *, at_full_size: bool = True) -> None:
        """Enter an epoch's weights. Those from before the attack was `at_full_size` stay only until the next."""
        if not self.at_full_size:
            self.clear()
        self.at_full_size = at_full_size
        new = self["final"] = Checkpoint(epoch, scores, weights_of(model))
        if not self.stopped_early or "early" not in self:
            self["early"] = new
        for name in self._contests:
            if name not in self or self._merit(name, new) >= self._merit(name, self[name]):
                self[name] = new

    def state_dict(self) -> dict[str, Any]:
        kept = {name: vars(kept) for name, kept in self.items()}
        return {"kept": kept, "stopped_early": self.stopped_early, "at_full_size": self.at_full_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update({name: Checkpoint(**kept) for name, kept in state["kept"].items()})
        self.stopped_early, self.at_full_size = state["stopped_early"], state["at_full_size"]

    def _merit(self, name: str, checkpoint: Checkpoint) -> tuple[float, float]:
        clean, robust = self.accuracies(checkpoint.scores)
        floored = min(checkpoint.scores["val/clean_accuracy"], self._floor)
        merits = {"adv": (robust, clean), "sum": (clean + robust, robust), "clean": (clean, robust)}
        return (merits | {"floor": (floored, robust)})[name]
