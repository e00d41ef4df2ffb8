"""Makes MLflow's latest value of each metric that of the attempt that survived a restart.

MLflow's SQL and file stores take the point with the highest (step, timestamp, value) as the
latest, and cannot forget a point. So an abandoned point that a store already has can only be
outranked, by a correction: the right value, at the abandoned step, with a later timestamp.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlflow.entities import Run

from autograd_watch.journal.reader import Reader
from autograd_watch.schema import records
from autograd_watch.uploader.mlflow import nonfinite_results
from autograd_watch.uploader.mlflow.attempts import Attempts
from autograd_watch.uploader.mlflow.journal_upload import JournalUpload
from autograd_watch.uploader.mlflow.metrics import Metrics
from autograd_watch.uploader.mlflow.remote import RemoteRun
from autograd_watch.uploader.mlflow.series import Point

# A correction can be a millisecond later than the point that it outranks, which may be a
# correction too. Together they stay within so many milliseconds of the journals' last point.
_CORRECTIONS_MS = 100


class LatestValues:
    """Keeps abandoned points from being sent, and corrects for those that have been sent."""

    def __init__(self, parts: Sequence[JournalUpload]) -> None:
        self._parts = parts
        self._own = parts[-1]
        self._attempts = Attempts()
        self._abandoned: set[Point] = set()  # These may still be waiting to be sent.
        self._own_streams = 0  # How many streams of the last part have been accounted for.
        self._is_due = False  # Whether corrections are to be sent before the part's end.
        self._is_superseded = False  # Whether a later journal continues the last part.

    def add_earlier_part(self, part: JournalUpload) -> None:
        """Take each part but the last, oldest first, once it has been read to its end."""
        self._abandoned |= self._attempts.restart(part.first_steps)
        self._attempts.add(part.all_points)
        part.all_points.clear()

    def leave_out_abandoned(self, later_journals: Sequence[Path]) -> None:
        """Take abandoned points off the parts' waiting lists.

        `later_journals` continue the last part. They are not being delivered with it.
        """
        first_steps = self._own.first_steps
        if len(first_steps) > self._own_streams:
            abandoned = self._attempts.restart(first_steps)
            self._is_due |= bool(abandoned) or not self._own_streams
            self._abandoned |= abandoned
            self._own_streams = len(first_steps)
        self._is_superseded = bool(later_journals)
        if later_journals:
            self._abandoned |= self._abandoned_by(later_journals)
        if self._abandoned:
            for part in self._parts:
                part.leave_out(self._abandoned)
            self._abandoned.clear()

    def _abandoned_by(self, later_journals: Sequence[Path]) -> set[Point]:
        """Return the waiting points that the restarts in those journals abandon."""
        waiting = Attempts()
        for part in self._parts:
            waiting.add([*part.totals, *part.layers])
        abandoned: set[Point] = set()
        for journal in later_journals:
            abandoned |= waiting.restart(_first_steps(journal))
        return abandoned

    def correct(self, run: RemoteRun, metrics: Metrics) -> None:
        """Send corrections when a restart has its first values, and when it has ended.

        Each one is a point that no step gave, so none are sent in between. At the end of any run,
        the results that are NaN or Inf are sent too.
        """
        ended = self._own.end is not None
        # In a run of the user's, the earlier attempt's journal may be on another machine.
        is_restart = len(self._parts) > 1 or any(self._own.first_steps.values())
        if self._is_superseded or not (self._is_due or ended):
            return
        if any(part.totals or part.layers for part in self._parts):
            return  # The store's latest values are about to change.
        nans = self._own.series.nonfinite_results() if ended else {}
        for nan in nans.values():
            nonfinite_results.send(run, metrics, nan)
        if not is_restart:
            return
        # Until its end, the restart may yet give a key that only an abandoned attempt has.
        wanted = self._attempts.placeholders() if ended else {}
        wanted |= self._attempts.latest() | self._own.latest_points | nans
        last_timestamp = max(part.last_timestamp for part in self._parts)
        metrics.send_corrections(_corrections(run.fetch(), wanted, last_timestamp))
        self._is_due = False


def _corrections(run: Run, wanted: Mapping[str, Point], last_timestamp: int) -> list[Point]:
    """Return the points that make the values of `wanted` the run's latest."""
    corrections = []
    for stored in run.data.to_proto().metrics:  # `run.data.metrics` has no steps or timestamps.
        point = wanted.get(stored.key)
        if point is None or stored.step < point.step or _is_same(stored.value, point.value):
            continue
        if stored.timestamp > last_timestamp + _CORRECTIONS_MS:
            continue  # A later process has gone on with the run, and its journal is not here.
        timestamp = max(stored.timestamp + 1, point.timestamp)
        corrections.append(point._replace(step=stored.step, timestamp=timestamp))
    return corrections


def _is_same(stored: float, wanted: float) -> bool:
    return math.isclose(stored, wanted) or (math.isnan(stored) and math.isnan(wanted))


def _first_steps(journal: Path) -> dict[str, int]:
    """Return the journal's first step in each stream, in the order in which they were made."""
    first_steps: dict[str, int] = {}
    for record in Reader(journal).read():
        if isinstance(record, records.Step):
            first_steps.setdefault(record.stream, record.step)
    return first_steps
