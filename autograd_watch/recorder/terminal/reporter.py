"""Says on stderr what one run has found, as it trains and at its end."""

from collections.abc import Sequence
from dataclasses import replace

from autograd_watch.checks.engine.coverage import Checked
from autograd_watch.core import console
from autograd_watch.core.config import Config
from autograd_watch.core.errors import ErrorGuard
from autograd_watch.recorder.terminal.pattern_check import PatternCheck
from autograd_watch.recorder.terminal.summary import Summary
from autograd_watch.recorder.terminal.table import Table
from autograd_watch.schema import records
from autograd_watch.schema.findings import Finding, health

_CODES_SHOWN_AT_END = ("crashed", "killed")


class ConsoleReporter:
    """One run's lines on stderr. Each finding is announced once, as soon as it is made."""

    def __init__(self, options: Config, error_guard: ErrorGuard) -> None:
        self._is_quiet = options.console == "quiet"
        self._error_guard = error_guard
        self._summary = Summary()
        self._patterns = PatternCheck(options)
        self._table = Table(options) if options.console == "stats" else None
        self._streams: set[str] = set()
        self._announced: set[tuple[object, ...]] = set()
        self._printed: set[str] = set()
        self._messages: dict[tuple[str, str, int], str] = {}  # By stream, code and step.

    def say(self, message: str) -> None:
        if not self._is_quiet:
            console.say(message)

    def add(self, new: Sequence[records.Record]) -> None:
        """Take in new records, for the summary, the table, and the check of include and exclude."""
        self._streams.update(record.stream for record in new if isinstance(record, records.Stream))
        self._summary.add(new)
        if self._patterns.is_waiting:
            self._error_guard.call("patterns", self._patterns.add, new, self._error_guard)
        if self._table is not None:
            self._error_guard.call("stats", _print_rows, self._table, new)

    def announce(self, findings: Sequence[Finding]) -> None:
        """Print the findings that are new, or whose `_announcement_key` has changed."""
        for finding in self._worth_printing(findings):
            key = _announcement_key(finding)
            if finding.code not in _CODES_SHOWN_AT_END and key not in self._announced:
                self._announced.add(key)
                self._say_once(self._news(finding))

    def _news(self, finding: Finding) -> str:
        """Return a finding's line, without the part of its message that has been printed."""
        key = finding.stream, finding.code, finding.step
        earlier = self._messages.get(key)
        self._messages[key] = finding.message
        if earlier is None or not finding.message.startswith(f"{earlier} "):
            return self.line(finding)
        return self.line(replace(finding, message=f"as above.{finding.message[len(earlier) :]}"))

    def _say_once(self, line: str) -> None:
        if line not in self._printed:
            self._printed.add(line)
            self.say(line)

    def _worth_printing(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        """Notes wait until the run is in trouble, except to say how a printed finding has ended."""
        if health(findings) != "ok":
            return findings
        printed = {key[:2] for key in self._announced}
        return [finding for finding in findings if (finding.stream, finding.code) in printed]

    def line(self, finding: Finding) -> str:
        return finding.line(with_stream=len(self._streams) > 1)

    def sum_up(
        self,
        prefix: str,
        findings: Sequence[Finding] | None,
        not_seen: str,
        checked: Checked | None,
        place: str,
    ) -> None:
        """Print the closing lines.

        `prefix` names a trial or a restart, `not_seen` is what the verdict does not cover, and
        `place` says where the run is. `findings` is None if the diagnosis has failed.
        """
        verdict = "" if findings is None else f" {_verdict(findings, not_seen, checked)}."
        self.say(f"{prefix}{self._summary}{verdict} {place}")
        for finding in self._worth_printing(findings or ()):
            if _announcement_key(finding) not in self._announced:
                self.say(f"  {self._news(finding)}")


def _verdict(findings: Sequence[Finding], not_seen: str, checked: Checked | None) -> str:
    counted = console.count(len(findings), "finding") if findings else "No findings"
    if health(findings) != "ok":
        counted += f" ({', '.join(dict.fromkeys(finding.code for finding in findings))})"
    if not_seen:
        return f"{counted}, but we could not see {not_seen}"
    if checked is None or health(findings) != "ok":
        return counted
    verdict = ", and ".join(filter(None, [checked.passed_in_words(), checked.not_run_in_brief()]))
    if findings:
        verdict += f". `autograd-watch diagnose` shows {console.count(len(findings), 'note')}"
    return verdict


def _announcement_key(finding: Finding) -> tuple[object, ...]:
    """A finding is announced again only if one of these changes. Each stall is a new event."""
    step = finding.step if finding.code == "stalled" else None
    first_layer = finding.where[0] if finding.where else None
    severity = finding.severity
    return finding.stream, finding.code, severity, finding.involves_nonfinite, first_layer, step


def _print_rows(table: Table, new: Sequence[records.Record]) -> None:
    for record in new:
        for line in table.add(record):
            console.say(line)
