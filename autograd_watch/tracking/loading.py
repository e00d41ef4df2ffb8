"""Finds a run's journals, on this machine or in MLflow, and opens them."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autograd_watch import config, errors
from autograd_watch.errors import UserError
from autograd_watch.journal.format import JournalError
from autograd_watch.journal.reader import Reader, find
from autograd_watch.records import End, Notice, Record, Start
from autograd_watch.redact import redact_uri
from autograd_watch.tracking import destination
from autograd_watch.tracking.keys import JOURNALS

if TYPE_CHECKING:
    from autograd_watch.recording import Recording

_RUN_ID = re.compile(r"[0-9a-f]{32}")


def load(run_id_or_path: str | os.PathLike[str], tracking_uri: str | None) -> Recording:
    from autograd_watch.recording import Recording  # It brings pandas, which is slow to import.

    if not isinstance(run_id_or_path, (str, os.PathLike)):
        raise TypeError(f"load() takes a run's id or a journal's path, not {run_id_or_path!r}")
    with journals_of(os.fspath(run_id_or_path), tracking_uri) as journals:
        return Recording(journals)


@contextlib.contextmanager
def journals_of(text: str, tracking_uri: str | None) -> Iterator[list[Path]]:
    """A run's journals, oldest first. A folder of journals stands for its latest run."""
    if runs := local_runs(Path(text).expanduser()):
        yield runs[-1]
        return
    run_id, uri = as_run_id(text), existing_store(tracking_uri)
    with tempfile.TemporaryDirectory() as scratch:
        yield _download(run_id, uri, scratch)


def local_runs(path: Path) -> list[list[Path]]:
    """The journals at `path` by run, the latest run last. One that was resumed has several."""
    runs: dict[object, list[Path]] = {}
    for journal in find(path):
        key: object = journal
        with contextlib.suppress(JournalError):  # It matters only if that run is read.
            key = first_record(journal).destination.get("run_id") or journal
        runs[key] = [*runs.pop(key, []), journal]
    return list(runs.values())


def first_record(journal: Path) -> Start:
    start = next(Reader(journal).read(), None)
    if not isinstance(start, Start):
        raise JournalError(f"{journal} holds no readable start of a run")
    return start


def stream(journals: Sequence[Path]) -> Iterator[Record]:
    """The records, without holding them. Damage is told as a notice."""
    for journal in journals:
        first_record(journal)
        reader, last = Reader(journal), None
        for last in reader.read():
            yield last
        if reader.damage:
            message = f"records are missing from {journal.name}: {'; '.join(reader.damage)}"
            errors.process.warn("journal-damaged", message)
            yield Notice("journal-damaged", message)
            if isinstance(last, End):
                yield last


def as_run_id(text: str) -> str:
    if not _RUN_ID.fullmatch(run_id := text.strip().lower()):
        raise UserError(f"{text!r} is neither a journal's path nor an MLflow run id")
    return run_id


def existing_store(tracking_uri: str | None) -> str:
    """The store's URI. Opening a sqlite file that is not there would create it."""
    uri = destination.tracking_uri(tracking_uri or config.read({}).tracking_uri, os.getcwd())
    database = destination.sqlite_path(uri)
    if database is not None and not database.exists():
        raise UserError(f"there is no MLflow store at {database}. Give the right tracking URI.")
    return uri


def _download(run_id: str, uri: str, scratch: str) -> list[Path]:
    """A run that was resumed has a journal from each process."""
    from mlflow.tracking import MlflowClient

    from autograd_watch.tracking.store import artifacts_at

    def download() -> None:
        client = MlflowClient(uri)
        client.get_run(run_id)
        with artifacts_at(uri):
            if not client.list_artifacts(run_id, JOURNALS):
                raise UserError(f"run {run_id} holds no autograd_watch journal")
            found.extend(find(Path(client.download_artifacts(run_id, JOURNALS, scratch))))

    found: list[Path] = []
    if isinstance(error := errors.attempt(download), UserError):
        raise error
    if error is not None:
        place = redact_uri(uri)
        raise UserError(f"cannot read run {run_id} from {place}. {errors.describe(error)}")
    return found
