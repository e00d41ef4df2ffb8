"""Recognises sound practices that look like faults. `History` offers the results to checks.

Each can be misjudged either way. What a practice excuses:

- A policy loss, reweighted loss terms, or a growing accumulation window: the loss's level, so there
  is no divergence or plateau.
- Adversarial training: spikes are notes, and a divergence must be far larger.
- Q-learning: the loss may grow with its targets.
- A restart of the schedule, unfreezing, or a new loss term: the spike that follows is a note.
- A learning-rate finder that is written by hand: whatever happens meanwhile is a note.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

_STEPS_TO_COMPARE = 5  # Passes of one step, or of neighbouring ones, may be of different tasks.
_TARGETS_COMPARED = 3  # Batches.
_TARGET_GROWTH = 1.5
_OWN_STEPS_EACH = 20  # In adversarial training, the other side steps at least this often.


class TermWeights:
    """Notices that the weights of a loss's terms are changing, as when a penalty is ramped up."""

    def __init__(self) -> None:
        self.are_changing = False
        # By the number of terms: the count of updates when they were noted, and their shares.
        self._earlier: dict[int, tuple[int, list[float]]] = {}

    def add(self, weights: Sequence[float], updates: int) -> None:
        total = sum(map(abs, weights))
        if len(weights) < 2 or not total > 0:
            return
        shares = [weight / total for weight in weights]
        noted_at, earlier = self._earlier.setdefault(len(shares), (updates, shares))
        if updates - noted_at >= _STEPS_TO_COMPARE:
            self.are_changing = not np.allclose(shares, earlier, rtol=1e-3, atol=0)
            self._earlier[len(shares)] = updates, shares


class Opponents:
    """Notices that optimizers with other losses take turns with this one, as in a GAN."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._needed = window // _OWN_STEPS_EACH
        # This stream's count of updates at each of the opponents' latest steps.
        self._their_steps: deque[int] = deque(maxlen=self._needed)
        self._their_updates: dict[str, int] = {}  # By stream, as of its last turn.

    def add_turn(self, stream: str, their_updates: int, own_updates: int) -> None:
        """Note that another stream has made one or more steps since this one's last."""
        steps = their_updates - self._their_updates.get(stream, their_updates - 1)
        self._their_updates[stream] = their_updates
        self._their_steps.extend([own_updates] * min(steps, self._needed))

    def are_active(self, own_updates: int) -> bool:
        recent = sum(at >= own_updates - self._window for at in self._their_steps)
        return recent >= max(1, min(own_updates, self._window) / _OWN_STEPS_EACH)


class Targets:
    """Notices that a regression's targets are growing, as they do in Q-learning."""

    def __init__(self) -> None:
        self.have_grown = False
        self._first: list[float] = []
        self._latest: deque[float] = deque(maxlen=_TARGETS_COMPARED)

    def add(self, size: float) -> None:
        if len(self._first) < _TARGETS_COMPARED:
            self._first.append(size)
        else:
            self._latest.append(size)
            is_full = len(self._latest) == _TARGETS_COMPARED
            self.have_grown |= is_full and min(self._latest) > _TARGET_GROWTH * max(self._first)
