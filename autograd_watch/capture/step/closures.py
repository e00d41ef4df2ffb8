"""Follows `optimizer.step(closure)`, whose gradients are made inside the step."""

from collections.abc import Callable
from typing import Any

from autograd_watch.capture.core.loop import TrainingLoop
from autograd_watch.capture.step import measuring
from autograd_watch.capture.step.guards import Guards
from autograd_watch.capture.step.tracker import OptimizerTracker


class ClosureStep:
    """Reads one step's gradients after the first call of its closure that makes any.

    L-BFGS calls its closure again and again. Of those later calls only the last loss is kept.
    """

    def __init__(
        self,
        tracker: OptimizerTracker,
        optimizer: Any,
        guards: Guards,
        read: Callable[[OptimizerTracker], None],
    ) -> None:
        """The tracker's step has been opened. `read` has it read its gradients."""
        self._tracker = tracker
        self._optimizer = optimizer
        self._guards = guards
        self._read = read
        self._has_read = False
        self._layout = tracker.source.params.layout
        self._weight_versions = self._layout.weight_versions() if guards.may_stop else None

    @staticmethod
    def is_needed(tracker: OptimizerTracker, guards: Guards) -> bool:
        """Say whether to wait for the closure, and not take the gradients that are there already.

        SAM is handed gradients, and has moved the weights by the time it calls the closure. So a
        guard that would stop those gradients must act first.
        """
        return not (tracker.losses.passes and guards.would_stop(tracker))

    def after_call(self, loop: TrainingLoop) -> bool:
        """The closure has returned. Say whether the guards let the step go on."""
        tracker = self._tracker
        step = tracker.step
        is_first = not self._has_read
        if is_first:
            self._read(tracker)
            has_norms = step is not None and step.data.grads.norms is not None
            self._has_read = tracker.losses.passes > 0 or has_norms
        elif step is not None and tracker.losses.passes:
            step.data.last_loss = measuring.fetch_loss(tracker.losses.total, step.params.backend)
        # Once the weights have moved, as in a line search, it is too late to call the step off.
        before = self._weight_versions
        in_time = before is not None and before == self._layout.weight_versions()
        return self._guards.allow(
            tracker, self._optimizer, loop, in_time=in_time, just_read=is_first
        )
