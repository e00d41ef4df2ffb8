"""Keeps one run's journal going through write errors and the removal of its folder.

While it cannot be written, records wait in memory up to a limit, and later steps are dropped. If
the folder is removed, it is made again from the open segment. Earlier segments then survive only in
MLflow.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from autograd_watch.core import console, errors
from autograd_watch.core.errors import ErrorGuard
from autograd_watch.core.signals import from_signal_handler, ignoring
from autograd_watch.journal import reserved_space
from autograd_watch.journal.exit_status import ExitStatusFile
from autograd_watch.journal.writer import Writer, make_folder
from autograd_watch.process.disks import FreeSpaceLimit
from autograd_watch.schema import records

FAILED = "journal-failed"
"""The name of the warning that is given while the journal cannot be written."""

_MOST_QUEUED = 32 << 20  # Bytes. Beyond that, steps are dropped until the journal can be written.
_RETRY_SECONDS = 0.5


class JournalOutput:
    """Writes a run's records to its journal, and queues them in memory while writing fails.

    The caller runs `prepare`, `add` and `flush`, in that order, each time that it has records.
    """

    def __init__(
        self,
        journal: Path,
        start: records.Start,
        error_guard: ErrorGuard,
        opened: Callable[[], object],
    ) -> None:
        """Queue `start`. `opened` is called each time that the journal is created or reopened."""
        self.journal = journal
        self.free_space_limit = FreeSpaceLimit(journal.parent)
        self.is_failing = False
        self._dropped_steps = 0
        self.exit_status = ExitStatusFile(journal)
        self._error_guard = error_guard
        self._opened = opened
        self._writer = Writer(journal)
        self._writer.enqueue([start])
        self._is_open = False
        self._next_try = 0.0
        self._next_removal_check = 0.0
        self._seen_removed = False  # Whether the previous check found the journal missing.

    def needs_attention(self) -> bool:
        """Return whether `prepare` has something to repair, even if there are no new records."""
        return self.is_failing or self._writer.was_removed()

    def prepare(self, *, last_chance: bool) -> bool:
        """Open or restore the journal, and write what is queued. Return whether a failure ended.

        After a failure, retries are spaced out. `last_chance` forces a try now.
        """
        was_failing = self.is_failing
        if was_failing and time.monotonic() < self._next_try and not last_chance:
            return False
        self.is_failing = not self._attempt(partial(self._prepare, last_chance))
        has_recovered = was_failing and not self.is_failing
        if has_recovered:
            self._error_guard.withdraw(FAILED)
            with ignoring(OSError):
                reserved_space.reserve(self.journal)  # This erases the records put there meanwhile.
        return has_recovered

    def add(self, found: list[records.Record]) -> None:
        """Queue the records. If the queue is full, drop those that belong to a step.

        This empties `found`, unless a signal handler raises before the records are queued.
        """
        if self.is_failing and self._writer.queued_bytes > _MOST_QUEUED:
            self._dropped_steps += sum(isinstance(record, records.Step) for record in found)
            found[:] = [record for record in found if not hasattr(record, "step")]
        self._writer.enqueue(found)

    def flush(self) -> None:
        """Write the queued records, unless writing is failing. `prepare` does the retrying."""
        if not self.is_failing:
            self.is_failing = not self._attempt(self._write)

    def take_dropped_steps(self) -> int:
        """Return how many steps have been dropped since the last call."""
        steps = self._dropped_steps
        self._dropped_steps = 0
        return steps

    def close(self) -> None:
        """Close the journal because the run has ended. `prepare` reopens it if the run resumes."""
        self._is_open = False
        with ignoring(OSError):
            self.exit_status.remove()
            if not self.is_failing:
                self._writer.close()
                if not reserved_space.files(self.journal):
                    reserved_space.remove(self.journal)

    def release(self) -> None:
        """Close the files without writing to them, as a forked child must."""
        self._writer.close()
        self.exit_status.close()

    def _attempt(self, write: Callable[[], None]) -> bool:
        """Call `write`, and return whether it succeeded. An `OSError` becomes a warning."""
        try:
            write()
        except OSError as error:
            if from_signal_handler(error):
                raise
            self._next_try = time.monotonic() + _RETRY_SECONDS
            self._error_guard.warn(
                FAILED,
                "the journal cannot be written. We keep its records in memory and try again, and "
                f"training is not affected. {errors.describe(error)}",
            )
            return False
        return True

    def _prepare(self, last_chance: bool) -> None:
        # A removed journal is restored from its open file, which a new segment is about to close.
        last_chance |= self._writer.between_segments
        if not self._is_open:
            self._open()
        elif last_chance or time.monotonic() >= self._next_removal_check:
            self._restore_if_removed(last_chance)
        self._write()

    def _open(self) -> None:
        # Even on a nearly full disk, begin a journal that can say why it is empty.
        FreeSpaceLimit(self.journal.parent, share=0.1).check_write(reserved_space.SIZE)
        if not self.journal.is_dir():
            make_folder(self.journal)
        self._writer.flush()
        self._make_side_files()
        self._is_open = True
        self._opened()

    def _write(self) -> None:
        if self._writer.queued_bytes:
            self.free_space_limit.check_write(self._writer.queued_bytes)
            self._writer.flush()

    def _make_side_files(self) -> None:
        """Create the file for the exit status, and the space reserved for a full disk."""
        with ignoring(OSError):  # The journal works without them.
            self.exit_status.open()
            reserved_space.reserve(self.journal)

    def _restore_if_removed(self, last_chance: bool) -> None:
        """Create the journal again, with a warning, if someone has moved or removed it."""
        self._next_removal_check = time.monotonic() + _RETRY_SECONDS
        if not self._writer.was_removed():
            self._seen_removed = False
            return
        # Wait for a second check: a file that appears while `rm -r` is at work makes it fail.
        if not (self._seen_removed or last_chance):
            self._seen_removed = True
            return
        words = f"{console.shell_word(self.journal)} was moved or removed during the run."
        if not self.journal.parent.parent.is_dir():
            self._error_guard.warn("journal-removed", f"{words} So was the folder around it.")
            return
        self._writer.restore()
        self._make_side_files()
        lost = "Its earlier segments are lost here." if self._writer.number else "No step is lost."
        self._error_guard.warn("journal-removed", f"{words} We have made it again. {lost}")
