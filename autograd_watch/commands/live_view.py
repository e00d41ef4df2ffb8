"""`autograd-watch ui --live`, which serves a report that keeps up with a running run."""

from __future__ import annotations

import argparse
import contextlib
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from autograd_watch.commands import common
from autograd_watch.core import console

if TYPE_CHECKING:
    from autograd_watch.report.live import ReportSource
    from autograd_watch.report.report_data import ReportData

_BETWEEN_LOOKS = 0.5  # Seconds, while the folder has no run.
_BETWEEN_DOWNLOADS = 10.0  # Seconds. The uploader sends a journal no more often.


def serve(args: argparse.Namespace, address: tuple[str, int], place: dict[str, str]) -> int:
    """Serve the report until Ctrl-C or SIGTERM. The link that is printed opens it at `place`."""
    from autograd_watch.report import places
    from autograd_watch.report.live import LiveServer

    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), LiveServer(address, _source(args)) as server:
            run = "the latest run in this folder" if args.run is None else "the run"
            console.say(f"this report keeps up with {run}. Ctrl-C stops it.")
            link = f"http://{address[0]}:{server.server_port}/report.html"
            print(f"{link}#{places.encoded(place)}" if place else link, flush=True)
            server.serve_forever()
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _source(args: argparse.Namespace) -> ReportSource:
    """Return the source of the run that was asked for, or else of the latest, once there is one."""
    if args.run is not None:
        return _source_of(args.run, args.tracking_uri)
    if _newest_journal() is None:
        folder = str(common.journal_folder().absolute())
        console.say(f"there is no run in {folder!r} yet. Waiting for one. Ctrl-C stops this.")
    while _newest_journal() is None:
        time.sleep(_BETWEEN_LOOKS)
    return _LatestRun()


def _source_of(run: str, tracking_uri: str | None) -> ReportSource:
    """Return a function that gives the run's new data, or None while there is none.

    A journal on this machine is preferred: it is ahead of the store's copy, and needs no download.
    """
    from autograd_watch.journal import chunks
    from autograd_watch.report.live import JournalFollower
    from autograd_watch.store import naming

    local = naming.local_run(run) if tracking_uri is None else None
    found = local or naming.resolve(run, tracking_uri)
    # A list is of journals on disk. One that is in chunks has to be joined before each reading.
    if isinstance(found, list) and not any(map(chunks.exist, found)):
        return JournalFollower(found[0])
    return _Downloads(run, tracking_uri)


class _LatestRun:
    """A `ReportSource` that moves on to each new run in the folder of journals."""

    def __init__(self) -> None:
        self._source: ReportSource = lambda: None
        self._newest: Path | None = None

    def __call__(self) -> ReportData | None:
        newest = _newest_journal()
        if newest not in (None, self._newest):
            self._source = _source_of(str(common.journal_folder()), None)
            self._newest = newest
        return self._source()


def _newest_journal() -> Path | None:
    """Return the folder's newest journal that has a first record. A new one is empty at first."""
    from autograd_watch.journal import lineage
    from autograd_watch.journal.reader import find

    return max(lineage.starts(find(common.journal_folder(), newest=2)), default=None)


class _Downloads:
    """A `ReportSource` that loads the whole run again at intervals, until the run has ended."""

    def __init__(self, run: str, tracking_uri: str | None) -> None:
        self._run = run
        self._tracking_uri = tracking_uri
        self._due = 0.0  # The `time.monotonic()` of the next download.

    def __call__(self) -> ReportData | None:
        from autograd_watch.report.report_data import replay
        from autograd_watch.store import loading, naming

        if time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + _BETWEEN_DOWNLOADS
        with loading.journals_of(self._run, self._tracking_uri) as journals:
            data = replay(loading.stream(journals))
        if data.digest.status != "RUNNING":
            self._due = float("inf")
        return replace(data, run_name=naming.name_in_store(self._run, self._tracking_uri))
