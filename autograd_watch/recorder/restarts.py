"""Decides whether a new training continues an earlier run.

It does if a new process of the same script, in the same folder, begins with the weights, optimizer
state and learning rate that the run saved. It never takes over a run that is still training, nor
undoes steps of one that finished.

When in doubt, it does not continue the run: a wrong join would hide a failure, and a missed one
only splits a curve.

So nothing is continued at a prompt or in an unnamed notebook, if two runs or two steps saved the
same weights, or if a run on another machine may still be training. Weights that were cast,
resharded or averaged have another fingerprint, and begin a new run.
"""

import itertools
import json
import os
import platform
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from autograd_watch.capture.run.sink import NewStream
from autograd_watch.core.signals import ignoring
from autograd_watch.journal import checkpoints, finalize, lineage
from autograd_watch.journal.checkpoints import Checkpoint, StreamMark
from autograd_watch.journal.reader import find, tail
from autograd_watch.process.processes import is_running, pid_namespace
from autograd_watch.schema.records import Destination, End, Start, Step

_MOST_JOURNALS = 500  # Only the newest are searched.
_IDLE_SECONDS = 6 * lineage.HEARTBEAT  # A journal left untouched for so long has no writer.
# The factor by which a restart's learning rate may differ from the saved ones. A script may set
# the next step's rate only after it has loaded the checkpoint.
_RATE_MARGIN = 1.5


class Restart(NamedTuple):
    """How a new training relates to earlier runs. The default means that it is unrelated."""

    checkpoint: Checkpoint | None = None  # The checkpoint whose weights it begins with.
    continues: str | None = None  # The name of the first journal of the run that it continues.
    cut_short: bool = False  # Whether the checkpoint's run failed to finish.
    continues_numbering: bool = False  # Whether it counts steps on from the checkpoint's.


class ScriptIdentity(NamedTuple):
    """What a restart must have in common with the run that it continues."""

    source: str  # The script's path.
    program: str | None  # Empty for a script's file. For a notebook or command, a digest if known.
    folder: str  # The working folder.
    target: Destination  # Where in MLflow the run goes, without credentials.

    def matches(self, journal: Path) -> bool:
        """Return whether that journal has the same script, folder and destination."""
        start = lineage.first_record(journal)
        same_script = self.program is not None and start.program == self.program
        if not same_script or (start.source, start.folder) != (self.source, self.folder):
            return False
        if self.target.run_id is not None:
            return lineage.run_id(journal, start) == self.target.run_id
        # A run that has moved is looked for where it began, as its restart begins there too.
        return Destination.of(start.moved_from or start.destination) == self.target

    def is_copy_of(self, journal: Path) -> bool:
        """Return whether this is that journal's script, in a project that was copied or moved."""
        start = lineage.first_record(journal)
        script = start.source.removeprefix(start.folder)
        same_script = script == self.source.removeprefix(self.folder)
        return same_script and self.program == start.program == "" and start.folder != self.folder


class EarlierJournals:
    """The journals that were in the journal folder when a training began."""

    def __init__(self, root: Path, identity: ScriptIdentity, own_journals: Collection[str]) -> None:
        """List the journals in `root`.

        `own_journals` are the paths of those that this process wrote. Their runs are never joined
        here, because `RunRouter` decides when this process returns to a run of its own.
        """
        self._identity = identity
        self._own_journals = own_journals
        self._journals = find(root, newest=_MOST_JOURNALS)

    def look_up(self, stream: NewStream, step: int | None, may_join: bool) -> Restart:
        """Return how a new stream relates to these journals, and claim the run that it continues.

        `step` is the number of its first step, if a framework or the user has given one.
        """
        found = self._find_checkpoint(stream.fingerprint)
        mark = None if found is None else found.mark_of(stream.fingerprint())
        if found is None or mark is None:
            return Restart()
        parts = lineage.journals_of_run(found.journal)
        resumes = (
            may_join
            and _matches_state(stream, mark)
            and (found.is_unique or step is not None)  # Otherwise the step to resume at is unknown.
            and not _would_undo_a_finish(parts, found)
        )
        joins = resumes and self._identity.matches(found.journal)
        continues = self._join(parts) if joins else None
        continues_numbering = continues is not None or (
            resumes and self._identity.is_copy_of(found.journal)
        )
        cut_short = not _has_finished(parts[-1])
        return Restart(found, continues, cut_short, continues_numbering)

    def _find_checkpoint(self, fingerprint: Callable[[], str]) -> Checkpoint | None:
        """Return the latest checkpoint of these weights, or None if it is absent or ambiguous."""
        saved = list(filter(checkpoints.exist, self._journals))
        wanted = fingerprint() if saved else ""  # Computing it reads the weights.
        each = [checkpoints.latest_with(journal, wanted) for journal in saved if wanted]
        matches = sorted(filter(None, each), key=lambda checkpoint: checkpoint.time)
        known = lineage.starts([match.journal for match in matches])
        matches = [match for match in matches if match.journal in known]
        # Prefer this script's own checkpoints.
        matches = [m for m in matches if self._identity.matches(m.journal)] or matches
        if not matches:
            return None
        # Runs with one seed have the same weights. If they ran in turn, the later one has
        # replaced the earlier one's file. If they overlapped, we cannot tell whose this is.
        newest = known[matches[-1].journal]
        others = [
            m for m in matches if lineage.root_of(known[m.journal]) != lineage.root_of(newest)
        ]
        return None if any(other.time > newest.time for other in others) else matches[-1]

    def _join(self, parts: list[Path]) -> str | None:
        """Claim the run with these journals, and return the name of its first journal.

        Return None if the run is this process's own, or if another process trains it or has claimed
        it.
        """
        last = lineage.first_record(parts[-1])
        if str(parts[-1]) in self._own_journals:
            return None
        if _is_training(parts[-1], last) or not _claim(parts[0]):
            return None
        return lineage.root_of(last)


def _matches_state(stream: NewStream, mark: StreamMark) -> bool:
    """Return whether the stream's step, optimizer state and learning rate fit the checkpoint."""
    is_at_its_step = stream.step is None or abs(mark.next_step - stream.step) <= 1
    return (
        is_at_its_step
        and stream.optimizer_loaded
        and stream.state_fingerprint() == mark.figures.get("state")
        and _is_near_saved_rates(stream.rate, mark.figures["rates"])
    )


def _is_near_saved_rates(rate: object, saved: list[float]) -> bool:
    """Return whether a learning rate could follow the last few rates before the checkpoint.

    The margin is wider if those were changing fast, as in a warm-up. An unknown rate passes.
    """
    if not (isinstance(rate, float) and saved):
        return True
    lowest_above_zero = min((each for each in saved if each > 0), default=1.0)
    margin = _RATE_MARGIN * max(1.0, max(saved) / lowest_above_zero)
    return min(saved) / margin <= rate <= max(saved) * margin


def _has_finished(journal: Path) -> bool:
    """Return whether the journal ends with the status FINISHED."""
    last = [*tail(journal), *finalize.closing_records(journal)][-1]
    return isinstance(last, End) and last.status == "FINISHED"


def _would_undo_a_finish(parts: list[Path], checkpoint: Checkpoint) -> bool:
    """Return whether resuming from this checkpoint would redo steps of a run that finished.

    A finished run can be continued only from its very end, and only once.
    """
    since = parts[parts.index(checkpoint.journal) :]
    if not any(map(_has_finished, since)):
        return False
    return len(since) > 1 or _stepped_beyond(checkpoint.journal, checkpoint)


def _is_training(journal: Path, start: Start) -> bool:
    """Return whether the journal has not ended and its process is still alive."""
    ended = lineage.end_of(journal) is not None
    return not (ended or lineage.writer_is_gone(journal, start, _IDLE_SECONDS))


def _stepped_beyond(journal: Path, checkpoint: Checkpoint) -> bool:
    """Return whether the journal has steps after the checkpoint."""
    reached = {mark.stream: mark.next_step for mark in checkpoint.marks}
    steps = [record for record in tail(journal) if isinstance(record, Step)]
    return any(step.step >= reached.get(step.stream, 0) for step in steps)


def _claim(journal: Path) -> bool:
    """Claim the run whose first journal this is. Return False if another process has.

    Several processes may start from one checkpoint at once, and only one may continue its run. Each
    restart creates the next numbered file, and creating a file is atomic.
    """
    for number in itertools.count(1):
        path = lineage.claim_path(journal, number)
        with ignoring(FileExistsError), open(path, "x", encoding="ascii") as file:
            json.dump([platform.node(), os.getpid(), pid_namespace()], file)
            return True
        if _is_claim_in_force(path):
            break
    return False


def _is_claim_in_force(claim_path: Path) -> bool:
    """Return whether a claim is recent, and belongs to another process that may be alive.

    An older claim does not count: its process has a journal by then, which `_is_training` sees.
    """
    made = claim_path.stat().st_mtime
    if time.time() - made > _IDLE_SECONDS:
        return False
    with ignoring(ValueError):  # The file may be half written.
        host, pid, *namespace = json.loads(claim_path.read_text(encoding="ascii"))
        if [host, *namespace] == [platform.node(), pid_namespace()]:
            return pid != os.getpid() and is_running(pid, since=made)
    return True
