"""How far a run has come: by its steps, or by the clock."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from traso.runtime import Runtime
from traso.training.resumable import Resumable

# Seconds since the step began.
Clock = Callable[[], float]
# The clock is read about so often in a run. A GPU must finish its queue for that.
_READINGS = 500
# Of the run, between two readings. However short its time, it then goes through its schedules.
_LONGEST_STRIDE = 1 / 8
# Shares of the time: the most that the closing ensemble gets, and what writing the result gets.
_ENSEMBLE_SHARE, _WRITING_SHARE = 0.05, 0.005


def stopwatch() -> Clock:
    started = time.monotonic()
    return lambda: time.monotonic() - started


class Pace(Resumable):
    """Counts the steps of a run of known length, and the work in them. Every schedule follows `done`."""

    def __init__(self, steps: int) -> None:
        self.step, self.steps, self.done = 0, steps, 0.0
        self.passes = 0.0  # gradient passes of one image, searches included

    def advance(self, passes: float) -> None:
        self.step, self.passes = self.step + 1, self.passes + passes
        self.done = self.step / self.steps

    def ends_within(self, steps: float) -> bool:
        """Whether the run is known to have no more steps left than these."""
        return self.steps - self.step <= steps

    def pause(self) -> None:
        """Leave what happens until the end of the next step out of any estimate of speed."""

    @property
    def passes_left(self) -> float:
        """The work that there is still time for, once the last epoch has been validated."""
        return math.inf


class TimedPace(Pace):
    """Ends a run at a given time, whatever its steps and searches come to cost, or sooner after `most_steps`.

    `steps` is its latest estimate.
    It keeps back time for the passes of the last `validation` and, up to a twentieth, of the closing `ensemble`.
    """

    def __init__(
        self, seconds: float, most_steps: float, clock: Clock, runtime: Runtime, validation: float, ensemble: float
    ) -> None:
        super().__init__(1)
        self._most_steps = most_steps
        self.spent = self.learning = 0.0  # seconds: in all, and since each process's first step
        self.timed_steps, self.timed_passes = 0, 0.0  # those within `learning`
        self._seconds, self._clock, self._runtime = seconds, clock, runtime
        self._validation, self._ensemble = validation, ensemble
        self._spent_before, self._next_reading = 0.0, 0
        self._last: tuple[int, float] | None = None  # the step and the passes at the last reading

    def advance(self, passes: float) -> None:
        self.step, self.passes = self.step + 1, self.passes + passes
        if self.step >= self._next_reading:
            self._read_clock()
        self.done = max(self.done, self.step / self._most_steps)

    def _read_clock(self) -> None:
        before, self.spent = self.spent, self._now()
        last, self._last = self._last, (self.step, self.passes)
        if last is None:
            # Setting up and the first step are slow, and should not use up the start of the schedules.
            return
        self.learning += self.spent - before
        self.timed_steps += self.step - last[0]
        self.timed_passes += self.passes - last[1]
        a_step, a_pass = self.learning / self.timed_steps, self.learning / self.timed_passes
        ensemble = min(self._ensemble * a_pass, _ENSEMBLE_SHARE * self._seconds)
        left = (1 - _WRITING_SHARE) * self._seconds - self._validation * a_pass - ensemble - self.spent
        taken = self.spent - before
        done = 1.0 if left < a_step else self.done + (1 - self.done) * taken / (taken + left)
        self.done = min(done, self.done + _LONGEST_STRIDE)
        self.steps = int(min(self.step + max(0, left / a_step), self._most_steps))
        self._next_reading = self.step + min(self.timed_steps, self.steps // _READINGS, self.steps - self.step)

    def ends_within(self, steps: float) -> bool:
        return self.timed_steps > 0 and super().ends_within(steps)

    def pause(self) -> None:
        self._last, self._next_reading = None, 0

    @property
    def passes_left(self) -> float:
        left = (1 - _WRITING_SHARE) * self._seconds - self._now()
        return max(0, left) * self.timed_passes / self.learning if self.learning else math.inf

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"spent": self._spent_before + self._clock()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._spent_before = self.spent

    def _now(self) -> float:
        if self._runtime.device.type != "cpu":
            torch.accelerator.synchronize(self._runtime.device)
        return self._spent_before + self._runtime.team.broadcast(self._clock())
