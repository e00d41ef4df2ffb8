"""The uploader process: follows journals and delivers them until the training process ends."""

import contextlib
import gc
import json
import os
import queue
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autograd_watch import errors
from autograd_watch.redact import redact, redact_uri
from autograd_watch.tracking.processes import is_running

if TYPE_CHECKING:
    from autograd_watch.tracking.delivery import Delivery

_POLL_SECONDS = 1.0
_LONGEST_BACKOFF = 30.0
# How long to keep trying once training is over: briefly if someone is waiting for us.
_RETRY_WHILE_AWAITED, _RETRY_ALONE = 3.0, 60.0
# How long the training process should wait at exit for a sign of progress.
_PATIENCE_FIRST, _PATIENCE_REMOTE, _PATIENCE_EMBEDDED = 5.0, 8.0, 60.0


def main(trainer: int) -> None:
    """`trainer` is the id of the training process."""
    gc.disable()  # Until MLflow has loaded. A short run's exit waits for that.
    events = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints belongs in the log.
    os.write(events, b"\n")
    commands: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(commands, trainer), daemon=True).start()
    loop = _Loop(events, commands)
    loop.tell("started", pid=os.getpid())
    if (error := errors.attempt(loop.run)) is not None:
        loop.complain("uploader-failed", "the uploader failed.", error)
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    loop.tell("ended")
    os._exit(0)  # The user is waiting, and unloading MLflow takes half a second.


def _read_commands(commands: "queue.SimpleQueue[dict[str, Any]]", trainer: int) -> None:
    began = time.time()
    for line in sys.stdin.buffer:
        commands.put(json.loads(line))
    # A script that has only closed its descriptors goes on training, and we go on delivering.
    while os.name == "posix" and is_running(trainer, since=began):
        time.sleep(_POLL_SECONDS / 10)
    commands.put({"orphaned": True})


class _Loop:
    def __init__(self, events: int, commands: "queue.SimpleQueue[dict[str, Any]]") -> None:
        self._events, self._commands = events, commands
        self._logged: set[str] = set()
        self._give_up_after: float | None = None
        self._outcomes: dict[str, str | None] = {}

    def tell(self, event: str, **fields: object) -> None:
        with contextlib.suppress(OSError):  # Nobody is listening any more.
            os.write(self._events, json.dumps({"event": event, **fields}).encode() + b"\n")

    def complain(self, name: str, message: str, error: Exception) -> None:
        if (cause := errors.describe(error)) not in self._logged and len(self._logged) < 100:
            self._logged.add(cause)
            with contextlib.suppress(OSError):  # The disk may be full.
                sys.stderr.write(redact("".join(traceback.format_exception(error))))
            self.tell("warning", name=name, message=f"{message} {cause}")

    def run(self) -> None:
        from autograd_watch.tracking.delivery import Delivery

        jobs: dict[str, _Job] = {}

        def begin(journal: str, uri: str) -> None:
            listener = _Listener(self, journal, uri)
            jobs[journal] = _Job(Delivery(Path(journal), uri, listener), listener)

        idle = False
        while jobs or self._give_up_after is None:
            for command in self._take(_POLL_SECONDS if idle else 0):
                if "follow" in command and command["follow"] not in jobs:
                    journal, uri = command["follow"], command["tracking_uri"]
                    if (error := errors.attempt(partial(begin, journal, uri))) is not None:
                        self.complain("delivery", "a journal cannot be delivered.", error)
                elif "follow" not in command and self._give_up_after is None:
                    awaited, self._outcomes = "close" in command, command.get("close", {})
                    self._give_up_after = _RETRY_WHILE_AWAITED if awaited else _RETRY_ALONE
                    for job in jobs.values():
                        job.failing_since, job.next_try = None, 0.0
            idle = True
            for journal, job in list(jobs.items()):
                if time.monotonic() >= job.next_try:
                    if self._advance(job):
                        del jobs[journal]
                    idle = idle and not (job.delivery.behind and job.failing_since is None)

    def _take(self, wait: float) -> list[dict[str, Any]]:
        taken = []
        with contextlib.suppress(queue.Empty):
            taken.append(self._commands.get(timeout=wait))
            while True:
                taken.append(self._commands.get_nowait())
        return taken

    def _advance(self, job: "_Job") -> bool:
        """Whether we are through with this journal."""
        over = self._give_up_after is not None
        outcome = self._outcomes.get(job.listener.journal) or "KILLED" if over else None
        error = errors.attempt(lambda: job.delivery.advance(outcome))
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        now = time.monotonic()
        if error is None:
            job.failing_since = None
            if job.delivery.done:
                self.tell("delivered", journal=job.listener.journal)
            return job.delivery.done
        place = redact_uri(job.listener.uri)
        self.complain(
            "delivery", f"cannot deliver to {place}. We keep the journal and try again.", error
        )
        job.failing_since = job.failing_since or now
        failing_for = now - job.failing_since
        job.next_try = now + min(failing_for / 2, _LONGEST_BACKOFF)
        return self._give_up_after is not None and failing_for >= self._give_up_after


class _Listener:
    """Passes a delivery's news to the training process."""

    def __init__(self, loop: _Loop, journal: str, uri: str) -> None:
        self._loop, self.journal, self.uri = loop, journal, uri
        self.progress(_PATIENCE_FIRST)

    def progress(self, patience: float = _PATIENCE_REMOTE) -> None:
        embedded = self.uri.startswith("sqlite:")
        self._loop.tell("progress", patience=_PATIENCE_EMBEDDED if embedded else patience)

    def run(self, run_id: str, url: str | None, where: str) -> None:
        self._loop.tell("run", journal=self.journal, run_id=run_id, url=url, where=where)

    def warning(self, name: str, message: str) -> None:
        self._loop.tell("warning", name=name, message=message, journal=self.journal)


class _Job:
    def __init__(self, delivery: "Delivery", listener: _Listener) -> None:
        self.delivery, self.listener = delivery, listener
        self.failing_since: float | None = None
        self.next_try = 0.0
