"""Steps that have been measured and not yet written. They are written in order.

An accelerator's figures arrive a step or more later. Quick steps wait too, for a quarter of a
second, because writing many together costs a fraction of writing each with cold caches.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from autograd_watch import errors
from autograd_watch.measure.transit import Post

_GATHERING, _IDLE = 0.25, 0.25  # Seconds.
_LONGEST_WAIT = 10.0  # For a device at the end. It may have hung or crashed.

Locked = Callable[[str, Callable[[], object]], object]
"""Calls a function as a part of ours, guarded, while no other thread is in our code."""


class Backlog:
    def __init__(self, locked: Locked) -> None:
        self._locked = locked
        self._waiting: deque[tuple[Post | None, Callable[[], object]]] = deque()
        self._due = 0.0
        self._timer: threading.Thread | None = None

    def add(self, post: Post | None, write: Callable[[], object], *, urgent: bool) -> None:
        self._waiting.append((post, write))
        if urgent or post is not None or time.monotonic() >= self._due:
            self.write_arrived()
        if self._waiting and self._timer is None:
            self._timer = threading.Thread(target=self._when_idle, name=__name__, daemon=True)
            self._timer.start()

    def write_arrived(self, wait: float = 0.0) -> None:
        while self._waiting:
            post, write = self._waiting[0]
            if post is not None and not post.arrived(wait):
                break
            self._waiting.popleft()
            if post is not None:
                post.deliver()
            write()
        self._due = time.monotonic() + _GATHERING

    def write_all(self) -> None:
        self.write_arrived(_LONGEST_WAIT)
        if self._waiting:
            errors.warn("device-silent", "the last steps are left out: the device never ran them.")
            self._waiting = deque(item for item in self._waiting if item[0] is None)
            self.write_arrived()

    def _when_idle(self) -> None:
        """Training may pause, hang or be killed after any step."""
        while True:
            time.sleep(_IDLE)
            if not self._locked("steps", self._write_if_left):
                return

    def _write_if_left(self) -> bool:
        if time.monotonic() < self._due:
            return True
        if not self._waiting:
            self._timer = None
            return False
        self.write_arrived()
        return True
