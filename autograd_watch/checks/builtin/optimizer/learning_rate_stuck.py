"""The learning rate stays under a tenth of the one that you gave. That is a note. It is a warning
if a warm-up seems to be stepped once an epoch instead of once a step: the rate rises at most every
10 steps, and needs over 50 such rises. Step the scheduler as often as it expects.

```diff
 warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=100)
-after_epoch = lambda _: warm_up.step()
+optimizer.register_step_post_hook(lambda *_: warm_up.step())
```
"""

from typing import NamedTuple

from autograd_watch.checks import (
    INFO,
    WARNING,
    Check,
    End,
    Outcome,
    Problem,
    Recovered,
    Severity,
    Step,
    evidence,
)
from autograd_watch.checks.builtin._consequences import NO_PROGRESS

_ARRIVED = 0.1  # Of the rate that the scheduler was given.
_STEPS_FALLING = 100
_STEPS_OF_A_REAL_RUN = 200
_RISES_TO_JUDGE = 5
_STEPS_FOR_EACH_RISE = 10
_LONGEST_WARM_UP = 100_000  # Steps.
_MOST_RISES = 50  # No warm-up by epochs takes more.


class _Rise(NamedTuple):
    """The learning rate rose to `rate` after so many updates."""

    updates: int
    rate: float


class LearningRateStuck(Check):
    """Compares the highest learning rate so far with the scheduler's `initial_lr`."""

    code = "learning-rate-stuck"
    steps_needed = 60
    explains = NO_PROGRESS
    explains_as_note = True
    points_at = "scheduler-step"

    def __init__(self) -> None:
        self._peak = 0.0
        self._latest = 0.0
        self._first_rises: list[_Rise] = []
        self._has_fallen = False

    def judge_block(self, steps: list[Step]) -> Outcome | None:
        for updates, step in enumerate(steps, self.history.updates - len(steps)):
            rate = step.highest_lr
            if rate is None:
                return None
            if rate > self._latest and updates and len(self._first_rises) < _RISES_TO_JUDGE:
                self._first_rises.append(_Rise(updates, rate))
            self._has_fallen |= rate < self._latest
            self._peak = max(self._peak, rate)
            self._latest = rate
        has_peaked = self._has_fallen and bool(self._first_rises)
        if self._peak >= _ARRIVED * self._target() or has_peaked:
            return Recovered("It had got going")
        if self._has_fallen and self.history.updates >= _STEPS_FALLING:
            advice = "A LambdaLR's function is to give a factor, and not the rate itself."
            return self._problem(INFO, "It began there, and is falling.", advice)
        return self._judge_warm_up() if len(self._first_rises) == _RISES_TO_JUDGE else None

    def judge_end(self, end: End) -> Problem | None:
        """This is only a note, since a trial run is meant to be short."""
        is_stuck = self._peak < _ARRIVED * self._target() and not self._has_fallen
        if not is_stuck or self.history.updates < _STEPS_OF_A_REAL_RUN or end.status != "FINISHED":
            return None
        if self._first_rises:
            # At such a pace the rate that was given is only a factor, as in the Noam schedule.
            if self.history.updates * self._target() > _LONGEST_WARM_UP * self._peak:
                return None
            return self._problem(
                INFO, "The warm-up is longer than the run.", "Shorten the warm-up."
            )
        return self._problem(INFO, "It never changed.", "Call scheduler.step().")

    def _judge_warm_up(self) -> Problem | None:
        first = self._first_rises[0]
        last = self._first_rises[-1]
        rises_needed = self._target() / ((last.rate - first.rate) / (_RISES_TO_JUDGE - 1))
        is_linear = last.rate < 1.5 * _RISES_TO_JUDGE * first.rate
        steps_each = last.updates // _RISES_TO_JUDGE
        if not (is_linear and steps_each >= _STEPS_FOR_EACH_RISE and rises_needed > _MOST_RISES):
            return None
        return self._problem(
            WARNING,
            f"It rises only every {steps_each:,} steps, and needs {rises_needed:,.0f} rises.",
            "If the warm-up is counted in steps, call scheduler.step() after each one.",
        )

    def _target(self) -> float:
        """Return the rate that the schedule is to reach, or 0 if that cannot be told."""
        target = max((group.initial_lr for group in self.history.groups), default=0.0)
        is_resumed = self.history.latest(evidence.OptimizerResumed) is not None
        # With a base rate of 1, the schedule's function gives the rate itself.
        return 0.0 if target == 1 or is_resumed else target

    def _problem(self, severity: Severity, cause: str, advice: str) -> Problem:
        target = self._target()
        return Problem(
            severity,
            f"the learning rate is stuck at {self._peak:.3g}, far below the {target:.3g} that the "
            f"optimizer was given. {cause}",
            advice,
            step=self.history.first.step if self.history.first else 0,
            numbers={"lr": self._peak, "initial_lr": target},
        )
