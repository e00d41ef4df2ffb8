"""Works out which of a run's checks could be made, so that a green verdict says what it covers.

Checks of several ranks, two optimizers, a restart or a checkpoint are counted only in runs that
have those. A check that has looked and found no layer of its kind has passed.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from autograd_watch.checks.check import Check, ModelCheck, Need
from autograd_watch.checks.context import GraphSummary
from autograd_watch.checks.engine.catalog import Catalog, overrides
from autograd_watch.core.codes import normalized
from autograd_watch.core.console import count
from autograd_watch.schema import evidence, metrics, records
from autograd_watch.schema.findings import Finding

_TOO_FEW_STEPS = "too few steps"
_FAILED = "an error in the check"
# Why a check could not run, by what it needs. A check with another unmet need does not apply.
_REASONS: dict[Need, str] = {
    "graph": "a compiled or hidden graph",
    "calls": "calls that could not be traced",
    "raw-gradients": "gradients that are changed after backward",
    "loader": "no DataLoader",
    "evaluation": "no evaluation",
    "evaluation-data": "no evaluation on a second DataLoader",
    "validation-loss": "no validation loss",
}
_PREREQUISITES: dict[Need, tuple[Need, ...]] = {
    "evaluation-data": ("evaluation", "loader"),
    "validation-loss": ("evaluation",),
}
_SHOWN_BY: dict[str, Need] = {
    evidence.CallsTraced.journal_name: "calls",
    evidence.Evaluated.journal_name: "evaluation",
    evidence.EvaluationData.journal_name: "evaluation-data",
    evidence.CheckpointRestored.journal_name: "restart",
    evidence.ParametersSaved.journal_name: "checkpoint",
    evidence.SecondUpdate.journal_name: "two-optimizers",
    evidence.ReplicaDifference.journal_name: "ranks",
}


@dataclass(frozen=True)
class Checked:
    """The codes of the checks that were made and found nothing, and of those that were not made."""

    passed: list[str]
    not_run: dict[str, list[str]]  # By the reason.

    def passed_in_words(self) -> str:
        return f"{count(len(self.passed), 'check')} passed"

    def not_run_in_brief(self) -> str:
        """Return a phrase such as "3 could not run (too few steps; no evaluation)", or nothing."""
        total = sum(map(len, self.not_run.values()))
        return f"{total:,} could not run ({'; '.join(self.not_run)})" if total else ""

    def not_run_in_full(self) -> list[str]:
        return [
            f"Not checked, because of {reason}: {', '.join(codes)}."
            for reason, codes in self.not_run.items()
        ]


def describe(catalog: Catalog, ignore: Collection[str]) -> dict[str, Any]:
    """Return the checks of a training as `Start.checks` holds them."""
    found: dict[str, Any] = {}
    for check in catalog.stream_checks:
        if normalized(check.code) not in ignore:
            steps, needs = found.get(check.code, (0, []))
            found[check.code] = [max(steps, check.steps_needed), needs or _needs_of(check)]
    return found


def _needs_of(check: type[Check]) -> list[Need]:
    needs: list[Need] = [check.needs] if isinstance(check.needs, str) else list(check.needs)
    if issubclass(check, ModelCheck) and overrides(check, "observe", ModelCheck):
        needs.append("graph")
    if check.needs_raw_gradients:
        needs.append("raw-gradients")
    return needs


class Coverage:
    """Takes a run's records, and notes what they have given the checks to judge."""

    def __init__(self, checks: Mapping[str, Any] | None = None) -> None:
        self._checks = checks or {}
        self._journals = 0
        self._updates: Counter[tuple[int, str]] = Counter()  # By journal and stream.
        self._available: set[str] = set()

    def add(self, record: records.Record) -> None:
        if isinstance(record, records.Step):
            self._updates[self._journals, record.stream] += not record.skipped
            if record.data_wait is not None:
                self._available.add("loader")
            if record.caveat != "gradients-edited":
                self._available.add("raw-gradients")
        elif isinstance(record, records.Clue):
            if record.kind in _SHOWN_BY:
                self._available.add(_SHOWN_BY[record.kind])
            elif record.kind == GraphSummary.journal_name and not record.facts.get("is_compiled"):
                self._available.add("graph")
        elif isinstance(record, (records.Epoch, records.Logged)):
            if any(map(metrics.may_be_validation_loss, record.metrics)):
                self._available.add("validation-loss")
        elif isinstance(record, records.Start):
            self._journals += 1
            self._checks = record.checks

    def result(self, findings: Iterable[Finding], warnings: Collection[str]) -> Checked | None:
        """Return None for a run of a release that did not record its checks."""
        if not self._checks:
            return None
        found = {code for finding in findings for code in (finding.code, *finding.consequences)}
        updates = max(self._updates.values(), default=0)
        checked = Checked([], {})
        for code, (steps, needs) in sorted(self._checks.items()):
            missing = [need for need in needs if need not in self._available]
            reason = None
            if code in found or any(need not in _REASONS for need in missing):
                continue
            if f"check-{code}-failed" in warnings:
                reason = _FAILED
            elif updates < steps:
                reason = _TOO_FEW_STEPS
            elif missing:
                reason = self._reason(missing[0])
            if reason is None:
                checked.passed.append(code)
            else:
                checked.not_run.setdefault(reason, []).append(code)
        return checked

    def _reason(self, need: Need) -> str:
        """Give the most basic thing that is missing, so that few reasons are listed."""
        missing = [each for each in _PREREQUISITES.get(need, ()) if each not in self._available]
        return _REASONS[missing[0] if missing else need]
