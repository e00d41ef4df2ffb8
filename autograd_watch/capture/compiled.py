"""Updates inside `torch.compile`, which no step hook reports as they happen.

The gradients are read straight after backward, and the step is recorded once Dynamo has told
us that it was made.
"""

import weakref
from functools import partial

from autograd_watch import errors
from autograd_watch.capture import dynamo
from autograd_watch.capture.fit import Fit
from autograd_watch.capture.reading import Reading
from autograd_watch.capture.runs import Runs
from autograd_watch.capture.steps import Step, watchable
from autograd_watch.capture.updaters import Updater

_MOST_TRIES, _MOST_FULL_TRIES = 256, 8


class Compiled:
    """Optimizers whose step, clipping or unscaling runs inside a compiled graph."""

    def __init__(self) -> None:
        self._tries: weakref.WeakKeyDictionary[Updater, int] = weakref.WeakKeyDictionary()
        self._backward_seen = False
        self._waiting: dict[Updater, tuple[Step, list[int]]] = {}
        # While a compiled step runs its closure: those whose first backward pass has been read.
        self._closure: set[Updater] | None = None

    def after_backward(self, updater: Updater, runs: Runs, fit: Fit) -> None:
        self._backward_seen = True
        known = updater.compiled
        if not (known or dynamo.in_use()) or not watchable(updater.parameters(), fit):
            return
        if self._closure is not None:
            if updater in self._closure:
                return
            self._closure.add(updater)
        step = Step(updater, runs, fit)
        self._waiting[updater] = step, updater.versions()
        # Until its first step we cannot know whether an optimizer is compiled. One that has
        # stepped in the open, or seems never to step, is not read twice on the off chance.
        tries = self._tries[updater] = self._tries.get(updater, 0) + 1
        if known:
            step.locate()
        if known or (updater.stream is None and tries <= _MOST_TRIES):
            step.read_gradients(may_snapshot=known or tries <= _MOST_FULL_TRIES)
            step.read_weights()

    def stepping_in_the_open(self, updater: Updater, *, skipped: bool) -> Reading | None:
        """What was read after backward, if compiled code has edited the gradients since."""
        step, _ = self._waiting.pop(updater, (None, None))
        if self._waiting:
            own = set(map(id, updater.parameters()))
            for other in [u for u in self._waiting if own.issuperset(map(id, u.parameters()))]:
                del self._waiting[other]  # A wrapper of this optimizer, or one that it replaced.
                self._tries[other] = _MOST_TRIES
        if not dynamo.traced.edited:
            if not skipped:  # A loss scaler skips in the open even when the step is compiled.
                updater.compiled = False
            return None
        updater.compiled = True
        return _explained(Reading() if step is None else step.reading, updater)

    def settle(self, *, lr_is_current: bool = False, at_backward: bool = False) -> None:
        """Record the steps that compiled code has made."""
        stepped, dynamo.traced.stepped = dynamo.traced.stepped, False
        if not stepped and self._closure is None:
            return
        # With a closure, the news of a step comes before its backward pass and its update.
        inside = at_backward and not dynamo.traced.open_steps and dynamo.inside_a_step()
        if inside and not stepped:
            return
        one_is_over = self._closure is not None or not inside
        self._closure = set() if inside else None
        moved = [u for u, (_, versions) in self._waiting.items() if u.versions() != versions]
        # Fused kernels and `.data` change weights without a trace.
        if not moved and one_is_over and len(self._waiting) == 1:
            moved = list(self._waiting)
        if stepped and not inside and not self._backward_seen:
            errors.warn(
                "compiled-unseen",
                "an optimizer steps inside torch.compile after no backward pass that we can see. "
                "Those steps are not recorded.",
            )
        recorded: set[int] = set()
        for updater in sorted(moved, key=lambda u: not u.compiled):
            step, _ = self._waiting.pop(updater)
            own = set(map(id, updater.parameters()))
            if own and own <= recorded:
                continue
            recorded |= own
            updater.compiled = True
            reading = _explained(step.reading, updater)
            # We saw the rate before the step and see it after. If they differ, either may be it.
            if own:
                reading.when(updater.lr(), partial(_check_rate, reading, lr_is_current))
            step.record()

    def forget(self) -> None:
        """A new backward pass begins."""
        dynamo.traced.edited = False
        if self._waiting:
            self._waiting = {u: w for u, w in self._waiting.items() if u.parameters()}

    def mark_skipped(self, updater: Updater) -> None:
        if updater in self._waiting:
            self._waiting[updater][0].reading.skipped = True


def _check_rate(reading: Reading, is_current: bool, lr: float | None) -> None:
    if lr != reading.lr:
        reading.lr = lr if is_current else None


def _explained(reading: Reading, updater: Updater) -> Reading:
    if not reading.norms and reading.caveat is None:
        reading.put("loss", updater.window.loss())
        reading.note("compiled-unread")
    reading.note("compiled-step")
    return reading
