"""Keeps a run's findings up to date in MLflow: tags, description, `findings.json` and incidents."""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mlflow.entities import RunTag

from autograd_watch.checks.engine.run_diagnosis import RunDiagnosis
from autograd_watch.core.config import Config
from autograd_watch.core.console import printable
from autograd_watch.core.errors import ErrorGuard
from autograd_watch.report import tables
from autograd_watch.report.report_data import verdict
from autograd_watch.schema import findings, records
from autograd_watch.schema.findings import Finding
from autograd_watch.store import links
from autograd_watch.store.keys import ARTIFACTS, FINDINGS, INCIDENTS, latest_copy
from autograd_watch.uploader.mlflow import description, run_colours
from autograd_watch.uploader.mlflow.artifacts import Artifacts
from autograd_watch.uploader.mlflow.remote import RemoteRun

_HEALTH_TAG = "watch.health"
_CODES_TAG = "watch.findings"
_UNSEEN_TAG = "watch.unseen"
_END_TAG = "watch.end"
_OPTIONAL_TAGS = {_UNSEEN_TAG, _END_TAG}  # They are deleted when there is nothing to say.
_UNKNOWN = "unknown"


class FindingsUploader:
    """Diagnoses the records of one delivery, and sends MLflow whatever has changed."""

    def __init__(self, starts: Sequence[records.Start], error_guard: ErrorGuard) -> None:
        """`starts` are the first records of the journals that will be added, the oldest first."""
        self.error_guard = error_guard
        self.diagnosis = RunDiagnosis()
        self.owns_run = False  # A run that the user started keeps its description and colour.
        # Whether a finding has come, gone or been reworded. A new count waits for the next refresh.
        self.urgent = True
        self._start = starts[-1]
        self.journals = {start.journal for start in starts}
        self._others: list[Finding] | None = None  # Of the run's other journals, once downloaded.
        self._tags_sent: dict[str, str] = {}
        self._findings_sent: list[Finding] | None = None
        self._description_sent = ""
        self._optional_tags_set: set[str] = set()
        self._steps_sent: dict[int, int] = {}  # By an incident's index: how many steps it had.
        self._streams: set[str] = set()

    def add(self, record: records.Record) -> None:
        if isinstance(record, records.Stream):
            self._streams.add(record.stream)
        self.urgent |= bool(self.error_guard.call("diagnosis", self.diagnosis.add, record))

    def add_damage(self, words: str) -> None:
        """Add a notice that the latest journal is damaged, unless it has one."""
        if "journal-damaged" not in self.diagnosis.latest.warnings:
            self.add(records.Notice("journal-damaged", words))

    def findings(self) -> list[Finding]:
        """Return the findings of this delivery's journals and of the run's others, in order."""
        others = self._others or []
        older = [finding for finding in others if finding.journal < self._start.journal]
        own = self.error_guard.call("diagnosis", self.diagnosis.findings, older) or []
        return findings.in_order([*own, *(f for f in others if f not in older)])

    def has_died_of_nan(self) -> bool:
        """Say whether the last update was not finite. The script may still have exited with 0."""
        last = self.diagnosis.latest.ending.latest_step
        if last is None or last.finite or last.skipped:
            return False
        return findings.health(self.findings()) == findings.ERROR

    def send_tags(self, run: RemoteRun) -> None:
        """Update the run's tags and colour. The first call downloads other journals' findings."""
        if "diagnosis" in self.error_guard.failed:  # No verdict is better than a false "ok".
            return
        if self._others is None:
            stored = run.as_found.data.tags
            self._others = self._download_others(run) if stored.get(_CODES_TAG) else []
            self._optional_tags_set = _OPTIONAL_TAGS & stored.keys()
        found = self.findings()
        codes = ", ".join(dict.fromkeys(finding.code for finding in found))
        optional = {
            _UNSEEN_TAG: self.diagnosis.blind_spots(),
            _END_TAG: self.diagnosis.latest.ending.in_words(),
        }
        health = findings.health(found)
        if health == "ok" and self.diagnosis.in_doubt:
            health = _UNKNOWN
        tags = {_HEALTH_TAG: health, _CODES_TAG: codes}
        tags |= {name: printable(text) for name, text in optional.items() if text}
        if tags != self._tags_sent:
            colour = self._colour_tag(run, health)
            run.log_each("tags", [RunTag(*tag) for tag in (tags | colour).items()])
            # A tag can cease to apply when the run is restarted, or its exit status becomes known.
            for name in self._optional_tags_set - tags.keys():
                run.refusal(partial(run.client.delete_tag, run.id, name))
            self._optional_tags_set = _OPTIONAL_TAGS & tags.keys()
            self._tags_sent = tags

    def _colour_tag(self, run: RemoteRun, health: str) -> dict[str, str]:
        """Return the colour's tag if it is to change. A colour that the user chose is kept."""
        if not self.owns_run or health == self._tags_sent.get(_HEALTH_TAG):
            return {}
        current = run.fetch() if self._tags_sent else run.as_found
        if not run_colours.is_replaceable(current.data.tags.get(run_colours.TAG)):
            return {}
        return {run_colours.TAG: run_colours.choose(run, health)}

    def describe(self, run: RemoteRun, report: str) -> None:
        """Update the run's description. `report` is the latest report's name in the store."""
        found = None if "diagnosis" in self.error_guard.failed else self.findings()
        end = self.diagnosis.latest.ending.end
        status = "RUNNING" if end is None else end.status
        checked = self.error_guard.call("diagnosis", self.diagnosis.checked)
        headline = verdict(found, self.diagnosis.blind_spots(), status, checked)
        link = links.report_page(run.as_found.info.experiment_id, run.id, report)
        text = description.text(headline, found or (), link, with_stream=len(self._streams) > 1)
        if self.owns_run and text != self._description_sent:
            description.update(run, text)
            self._description_sent = text

    def send_files(self, run: RemoteRun, artifacts: Artifacts, ended: bool) -> None:
        """Upload `findings.json` and each incident's CSV file, if they have changed."""
        if "diagnosis" in self.error_guard.failed or self._others is None:
            return
        if not (ended or artifacts.takes_drafts):
            return
        if (found := self.findings()) != self._findings_sent:
            artifacts.put(f"{ARTIFACTS}/{FINDINGS}", findings.as_json(found).encode())
            self._findings_sent = found
        for at, (incident, stream) in enumerate(self.diagnosis.incidents()):
            if self._steps_sent.get(at) != len(incident.steps):
                options = Config.from_record(self._start.options)
                table = tables.of_incident(incident, stream.names, options)
                # Its finding may yet be folded into another, so the name has no code.
                path = f"{INCIDENTS}/{at + 1}-around-step-{incident.finding.step}.csv"
                artifacts.put(path, table.encode(errors="backslashreplace"))
                self._steps_sent[at] = len(incident.steps)

    def _download_others(self, run: RemoteRun) -> list[Finding]:
        """Return the findings in the stored `findings.json` that come from other journals."""
        paths = [each.path for each in run.client.list_artifacts(run.id, ARTIFACTS)]
        path = latest_copy(f"{ARTIFACTS}/{FINDINGS}", paths)
        if path is None:
            return []
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(run.client.download_artifacts(run.id, path, scratch))
            stored = json.loads(file.read_text(encoding="utf-8"))
        return [f for f in map(Finding.from_dict, stored) if f.journal not in self.journals]
