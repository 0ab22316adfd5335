"""Learning rates, as a share of the peak at each fraction of the run, so that a short run has them all."""

import math
from collections.abc import Callable

import numpy as np

SCHEDULES: dict[str, Callable[[float], float]] = {
    "lr1": lambda done: 0.1 ** int(4 * done),
    "lr2": lambda done: 0.1 ** ((done >= 0.5) + (done >= 0.75)),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "one-cycle": lambda done: float(np.interp(done, (0, 0.3, 1), (0.04, 1, 0))),
}
