"""Runs a smoke test inside each process of the script that `autograd-watch check` has started.

The process that has made enough steps closes its journal, and marks the folder as stopped. Every
other process of the script then exits too, so that no launcher goes on to save or waits for ever.

No earlier run is judged or continued, so `resume-mismatch` is not checked. An MLflow run that the
script has started stays open.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from autograd_watch import session
from autograd_watch.core import errors
from autograd_watch.process import abrupt_exit, background
from autograd_watch.smoke import recording
from autograd_watch.smoke.folder import SmokeFolder

VARIABLE = "_AUTOGRAD_WATCH_CHECK"
"""The environment variable in which the command gives its `Request`. `boot` looks for it."""

_POLL_SECONDS = 0.05
_PARENT_EXIT_SECONDS = 0.5  # The time that a parent gets to exit before its child does.
_LEADER_SECONDS = 30.0  # The longest that a rank waits for rank 0 to close the journal.


@dataclass(frozen=True)
class Request:
    """What the command asks of the script's processes."""

    folder: SmokeFolder
    steps: int | None  # None lets the script run to its end.
    command_pid: int

    def as_variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps([str(self.folder.path), self.steps, self.command_pid])}

    @classmethod
    def of_this_process(cls) -> "Request":
        path, steps, command_pid = json.loads(os.environ[VARIABLE])
        return cls(SmokeFolder(Path(path)), steps, command_pid)


def begin() -> None:
    """Make the session that is about to start a smoke test."""
    request = Request.of_this_process()
    stopper = _Stopper(request)
    session.set_smoke_test(
        recording.SmokeRecording(request.folder, request.steps, stopper.stop, {})
    )
    if request.steps is not None:
        stopper.follow_other_processes()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=stopper.follow_other_processes)


class _Stopper:
    """Ends this process, once it or another process of the script has made enough steps."""

    def __init__(self, request: Request) -> None:
        self._folder = request.folder
        self._command_pid = request.command_pid
        self._parent_pid = os.getppid()
        self._is_stopping = False

    def stop(self) -> NoReturn:
        """Close the journal and exit. The training thread calls this."""
        from autograd_watch.capture.core import distributed

        self._is_stopping = True
        try:
            # Torch's `spawn` has its workers interrupted when their parent exits.
            with contextlib.suppress(ValueError):  # Only the main thread can set a handler.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
            is_follower = distributed.several_ranks() and distributed.current().rank != 0
            recording.end_early()
            if is_follower:
                self._wait_until_stopped(_LEADER_SECONDS)
            self._folder.mark_stopped()
            self._let_parent_exit_first()
        finally:
            abrupt_exit.exit_now(0)

    def follow_other_processes(self) -> None:
        """Start a thread that ends this process when another has been stopped."""
        self._parent_pid = os.getppid()  # This process may just have been forked.
        background.BackgroundThread(errors.process.call, "check-stopping", self._follow)

    def _follow(self) -> None:
        self._wait_until_stopped(float("inf"))
        self._let_parent_exit_first()
        if not self._is_stopping:
            # `exit_now` would first kill the workers, which the main thread could react to.
            os._exit(0)

    def _wait_until_stopped(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._folder.is_stopped() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _let_parent_exit_first(self) -> None:
        """Wait for a parent within the script, which would otherwise go on when this one exits."""
        if os.getppid() == self._command_pid:
            return
        # No longer than needed: once the parent has gone, the command removes the folder.
        deadline = time.monotonic() + _PARENT_EXIT_SECONDS
        while os.getppid() == self._parent_pid and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
        # A parent that never imported torch has no thread of ours, and would wait for our result.
        parent = multiprocessing.parent_process()
        if self._is_stopping and parent and parent.pid == os.getppid() and os.name == "posix":
            os.kill(os.getppid(), signal.SIGKILL)
