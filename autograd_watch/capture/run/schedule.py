"""Decides at which steps a snapshot is taken: the detailed statistics of every tensor.

With the `every` option, snapshots are evenly spaced. Without it, the schedule is each of the first
16 steps, and then eight for each doubling of the step number.

A large model gets fewer early snapshots, and so does a run that follows several short trials.
"""

import bisect

from autograd_watch.capture.core.step_data import Finiteness

_PER_DOUBLING_BITS = 3  # There are 2**3 snapshots for each doubling.
_BRIEF_UNTIL = 128  # From this step on, a run is no longer taken for a short trial.
_THINNED_UNTIL = 1024  # Before this step, a large model has fewer snapshots.
_LARGE_MODELS = (2 * 10**8, 6 * 10**8, 2 * 10**9)  # Parameters. Each size halves those snapshots.


def latest(step: int, every: int | None) -> int:
    """Return the last scheduled step at or before `step`.

    It depends on nothing but the arguments, so every process agrees on it.
    """
    return step - step % _stride(step, every)


def _stride(step: int, every: int | None, halvings: int = 0) -> int:
    """Return the distance between snapshots around `step`. Each halving of them doubles it."""
    if every:
        return every
    doublings = step.bit_length() - 1
    return 1 << max(0, doublings - _PER_DOUBLING_BITS + halvings)


class Schedule:
    """Holds when one stream's next snapshot is due.

    The first step with each kind of non-finite gradient is a snapshot too, whatever is due.
    """

    def __init__(self, every: int | None, *, brief: bool = False) -> None:
        """`brief` is for a run that may be a short trial: at first, one snapshot a doubling."""
        self.due_from = 0  # Any step from this one on is due, so a missed snapshot is made up for.
        self.verdicts_seen: set[Finiteness | None] = {Finiteness.FINITE}
        self.origin = 0  # The step from which the schedule counts.
        self._every = every
        self._brief = brief
        self._halvings = 0

    def set_model_size(self, parameters: int) -> None:
        """Thin the early snapshots of a large model. Ranks agree, since all count the whole."""
        self._halvings = bisect.bisect(_LARGE_MODELS, parameters)

    def taken(self, step: int) -> None:
        """Note that `step` was a snapshot, and work out when the next is due."""
        count = step - self.origin
        halvings = self._halvings if count < _THINNED_UNTIL else 0
        if self._brief and count < _BRIEF_UNTIL:
            halvings = _PER_DOUBLING_BITS
        stride = _stride(count, self._every, halvings)
        self.due_from = step - count % stride + stride

    def take_next(self) -> None:
        """Make the next step a snapshot."""
        self.due_from = 0
