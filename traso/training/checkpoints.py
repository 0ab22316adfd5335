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
    """`adv` has the best PGD-10 accuracy, `sum` the best clean plus PGD-10, `final` the last weights, and
    `early` those at which early stopping fired, or the last ones if it never did."""

    def __init__(self, *, balanced: bool) -> None:
        super().__init__()
        self._prefix = "val/balanced_" if balanced else "val/"
        self.stopped_early = False

    def offer(self, epoch: int, scores: dict[str, float], model: nn.Module) -> None:
        weights = {key: value.detach().cpu().contiguous().clone() for key, value in model.state_dict().items()}
        new = self["final"] = Checkpoint(epoch, scores, weights)
        if not self.stopped_early:
            self["early"] = new
        for name in ("adv", "sum"):
            if name not in self or self._merit(name, new) >= self._merit(name, self[name]):
                self[name] = new

    def state_dict(self) -> dict[str, Any]:
        return {"kept": {name: vars(kept) for name, kept in self.items()}, "stopped_early": self.stopped_early}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update({name: Checkpoint(**kept) for name, kept in state["kept"].items()})
        self.stopped_early = state["stopped_early"]

    def _merit(self, name: str, checkpoint: Checkpoint) -> tuple[float, float]:
        clean, robust = (checkpoint.scores[f"{self._prefix}{kind}_accuracy"] for kind in ("clean", "robust"))
        return (robust, clean) if name == "adv" else (clean + robust, robust)
