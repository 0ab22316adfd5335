"""Learning rates, as a share of the peak at each fraction of the run, so that a short run has them all."""

import math
from collections.abc import Callable

import numpy as np


def _drops(*fractions: float) -> Callable[[float], float]:
    return lambda done: 0.1 ** sum(done >= fraction for fraction in fractions)


SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "one-cycle": lambda done: float(np.interp(done, (0, 0.3, 1), (0.04, 1, 0))),
    "lr1": _drops(0.25, 0.5, 0.75),
    "lr2": _drops(0.5, 0.75),
    # Those of the methods' authors. The first three count from 1, so "at epoch 75" is after 74 epochs.
    "trades": _drops(74 / 76),
    "mart": _drops(74 / 120, 89 / 120, 99 / 120),
    "fat": lambda done: _drops(59 / 120, 89 / 120)(done) * (0.5 if done >= 109 / 120 else 1),
    "mail": _drops(75 / 120, 90 / 120, 100 / 120),
    "rift": _drops(0.5),
    "triangle": lambda done: 1 - abs(2 * done - 1),
}
