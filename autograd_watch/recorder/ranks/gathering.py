"""Keeps each step on the leading rank until the other ranks' records of it have arrived.

Steps are matched by how many collectives the default group has begun, and between two collectives
by counting. Gloo counts `send` and `recv` too, so ranks that differ in those give partial steps.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from autograd_watch.journal.rank_steps import RankStep

PATIENCE = 10.0
"""Seconds to wait for a rank. One that is later is not waited for until it sends again."""

_PATIENCE_IF_NEVER_HEARD = 3.0  # Seconds to wait at exit for a rank that never sent a step.

StepKey = tuple[int, int]
"""A step's `Share.clock` and `Share.index`, which are the same on all ranks and sort by time."""

_BEFORE_ALL_STEPS = -1, -1


@dataclass(eq=False)
class PendingStep:
    """One step of one model, with the ranks' records of it that have arrived so far."""

    model: str
    since: float  # When the first of them arrived.
    parts: dict[int, RankStep] = field(default_factory=dict)  # By rank.
    afterwards: list[Callable[[], object]] = field(default_factory=list)  # To call once written.


class _ModelQueue:
    """The pending steps of one model, and how far each rank has come with it."""

    def __init__(self) -> None:
        self.steps: dict[StepKey, PendingStep] = {}
        self.order: list[StepKey] = []  # A heap of the keys of `steps`.
        self.done = _BEFORE_ALL_STEPS  # The last step that was released.
        self.reached: dict[int, StepKey] = {}  # The last step that each rank has sent.
        self.silent: set[int] = set()  # Ranks that were too late, and are not waited for.


class Gathering:
    """Collects all ranks' records of each step, and releases the steps in order."""

    def __init__(self, size: int) -> None:
        self._everyone = frozenset(range(size))
        self._models: dict[str, _ModelQueue] = defaultdict(_ModelQueue)
        # All pending steps, as an ordered set. It keeps the order in which the models took turns.
        self._arrivals: dict[PendingStep, None] = {}
        self._ever_heard: set[int] = set()
        self._gone: set[int] = set()

    def __len__(self) -> int:
        return len(self._arrivals)

    def add(self, part: RankStep, now: float) -> PendingStep | None:
        """Add one rank's records to their step, and return that. Return None if it is too late."""
        share = part.share
        model = self._models[share.model]
        key = share.clock, share.index
        self._ever_heard.add(share.rank)
        self._gone.discard(share.rank)
        model.silent.discard(share.rank)
        model.reached[share.rank] = key
        if key <= model.done:
            return None
        if (step := model.steps.get(key)) is None:
            step = PendingStep(share.model, now)
            model.steps[key] = step
            heapq.heappush(model.order, key)
            self._arrivals[step] = None
        step.parts[share.rank] = part
        return step

    @property
    def all_gone(self) -> bool:
        """Whether every rank that has ever sent a step has left."""
        return self._ever_heard <= self._gone

    def leave(self, rank: int) -> None:
        """Stop waiting for a rank, because it has left."""
        self._gone.add(rank)

    def due(self, now: float, *, ending: bool = False) -> Iterator[PendingStep]:
        """Remove and yield the oldest steps, while they are complete or have waited long enough."""
        while self._arrivals:
            model = self._models[next(iter(self._arrivals)).model]
            key = model.order[0]
            step = model.steps[key]
            absent = self._everyone - step.parts.keys() - model.silent - self._gone
            # A rank that has sent a later step has skipped this one.
            awaited = {rank for rank in absent if model.reached.get(rank, _BEFORE_ALL_STEPS) < key}
            expected = next(iter(step.parts.values())).expected
            if awaited and len(step.parts) < expected:
                give_up_early = ending and awaited.isdisjoint(self._ever_heard)
                timeout = _PATIENCE_IF_NEVER_HEARD if give_up_early else PATIENCE
                if now < step.since + timeout:
                    return
                model.silent |= awaited
            model.done = heapq.heappop(model.order)
            del model.steps[key]
            del self._arrivals[step]
            yield step
