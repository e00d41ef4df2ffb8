"""Keeps the steps around each sudden fault, layer by layer, to show which layer moved first."""

from collections import deque
from dataclasses import dataclass, field, replace

from autograd_watch.checks.history import WINDOW
from autograd_watch.core.codes import INFO
from autograd_watch.schema import records
from autograd_watch.schema.findings import Finding

_MOST_INCIDENTS = 6
_MOST_FOR_NOTES = 2
_STEPS_AFTER = 20


@dataclass
class Incident:
    """A sudden finding, with the steps before it and a few after."""

    finding: Finding
    steps: list[records.Step]
    steps_to_come: int = _STEPS_AFTER
    # The code and step of each sudden finding that began within these steps.
    covered: set[tuple[str, int]] = field(default_factory=set)

    def covers(self, finding: Finding) -> bool:
        """Say whether that is one of the sudden findings that began within these steps."""
        own = self.finding
        is_same_stream = (finding.journal, finding.stream) == (own.journal, own.stream)
        return is_same_stream and (finding.code, finding.step) in self.covered


class Incidents:
    """Collects the incidents of one journal."""

    def __init__(self) -> None:
        self.found: list[Incident] = []
        # By stream. A finding comes after the whole block of steps in which it was made.
        self._recent: dict[str, deque[records.Step]] = {}

    def add_step(self, step: records.Step) -> None:
        if step.stream not in self._recent:
            self._recent[step.stream] = deque(maxlen=WINDOW + records.MOST_STEPS_IN_A_BLOCK)
        self._recent[step.stream].append(step)
        for incident in self.found:
            if incident.steps_to_come and step.stream == incident.finding.stream:
                incident.steps.append(step)
                incident.steps_to_come -= 1

    def add_findings(self, record: records.Findings, journal: str) -> None:
        for stored in sorted(record.sudden, key=lambda stored: stored["found_at"]):
            finding = replace(Finding.from_dict(stored), journal=journal)
            if self._has_room(finding) and self._around(finding) is None:
                self._keep(finding, stored["found_at"])
            if (incident := self._around(finding)) is not None:
                incident.covered.add((finding.code, finding.step))

    def _has_room(self, finding: Finding) -> bool:
        return len(self.found) < (_MOST_FOR_NOTES if finding.severity == INFO else _MOST_INCIDENTS)

    def _around(self, finding: Finding) -> Incident | None:
        """Return the first incident that has the finding's step."""
        for kept in self.found:
            has_step = kept.steps[0].step <= finding.step <= kept.steps[-1].step
            if has_step and kept.finding.stream == finding.stream:
                return kept
        return None

    def _keep(self, finding: Finding, found_at: int) -> None:
        recent = self._recent.get(finding.stream, ())
        before = [step for step in recent if step.step <= found_at][-WINDOW:]
        after = [step for step in recent if step.step > found_at][:_STEPS_AFTER]
        if before and before[0].step <= finding.step:
            self.found.append(Incident(finding, before + after, _STEPS_AFTER - len(after)))
