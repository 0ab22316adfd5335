"""The standard AutoAttack takes hours over all the pairs, so its verdicts and passes are kept."""

import json
import time
from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.measuring import PEER_BATCH, for_peer, is_right, timed
from benchmarks.pairs import Pair
from traso.attacks.autoattack import NORM_NAMES


@dataclass(frozen=True)
class Stage:
    """One of AutoAttack's four attacks, on what those before it left."""

    robust: list[int]  # the images that it left
    forward: dict[str, int]  # calls of the model, by batch size
    backward: dict[str, int]
    model_share: float  # of its processor time; the rest is the library's own arithmetic


class _Counted(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.seconds = for_peer(model), 0.0
        self.forward_calls, self.backward_calls = Counter[str](), Counter[str]()
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        start, seen = time.process_time(), images.view_as(images)
        logits = self.model(seen)
        self.seconds += time.process_time() - start
        self.forward_calls[str(len(images))] += 1
        if seen.requires_grad:
            # AutoAttack fails on a model that passes no gradient, unless it is given one of zero.
            logits = logits + 0 * seen.flatten(1)[:, :1]
            logits.register_hook(self._begin_backward)
            seen.register_hook(self._end_backward)
        return logits

    def _begin_backward(self, gradient: Tensor) -> None:
        self.backward_calls[str(len(gradient))] += 1
        self._start = time.process_time()

    def _end_backward(self, gradient: Tensor) -> None:
        self.seconds += time.process_time() - self._start


def autoattack_stages(pair: Pair, folder: Path) -> list[Stage]:
    """APGD-CE, APGD-T, FAB-T and Square; each is run only if `folder` does not have it."""
    model, images, labels = pair.load()
    stages, rows = [], is_right(model, images, labels).nonzero().squeeze(1)
    for name in ("apgd-ce", "apgd-t", "fab-t", "square"):
        path = folder / "autoattack" / f"{pair.name} {name}.json"
        if not path.exists():
            counted, start = _Counted(model), time.process_time()
            adversary = AutoAttack(counted, norm=NORM_NAMES[type(pair.budget)], eps=pair.budget.eps, seed=0)
            adversary.attacks_to_run = [name]
            if len(rows):
                examples = adversary.run_standard_evaluation(images[rows], labels[rows], batch_size=PEER_BATCH)[0]
            share = counted.seconds / (time.process_time() - start) or 1.0
            left = rows[is_right(model, examples, labels[rows])] if len(rows) else rows
            path.parent.mkdir(exist_ok=True)
            stage = Stage(left.tolist(), dict(counted.forward_calls), dict(counted.backward_calls), share)
            path.write_text(json.dumps(asdict(stage)))
        stages.append(Stage(**json.loads(path.read_text())))
        rows = torch.tensor(stages[-1].robust, dtype=torch.long)
    return stages


def seconds_in_model(stages: list[Stage], model: nn.Module, images: Tensor) -> list[float]:
    """What each stage's passes take now, from timing each kind of pass at several batch sizes."""
    largest = max(int(size) for stage in stages for size in stage.forward)
    sizes = sorted({min(1 << power, largest) for power in range(PEER_BATCH.bit_length())})
    counted = _Counted(model)

    def one_pass(size: int, *, backward: bool) -> None:
        batch = images[:size].clone().requires_grad_(backward)
        with torch.set_grad_enabled(backward):
            logits = counted(batch)
        if backward:
            torch.autograd.grad(logits.sum(), batch)

    forward, both = (
        np.array([timed(partial(one_pass, size, backward=backward), repeats=4)[1] for size in sizes])
        for backward in (False, True)
    )

    def total(calls: dict[str, int], each: np.ndarray) -> float:
        return sum(count * float(np.interp(int(size), sizes, each)) for size, count in calls.items())

    return [total(stage.forward, forward) + total(stage.backward, both - forward) for stage in stages]
