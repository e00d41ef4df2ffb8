"""The findings of one journal, for whoever reads it. This never runs a user's code.

The stored findings are used, so that every reader agrees and an upgrade changes nothing. The
built-in checks are run again only if the journal stores none, if the reader ignores a code whose
consequences must then stand alone, or if unmerged steps of a killed job were recovered.
"""

from collections.abc import Collection
from dataclasses import asdict, replace

from autograd_watch.checks.ending import Ending
from autograd_watch.checks.engine import older_clues
from autograd_watch.checks.engine.catalog import Catalog, guard_name
from autograd_watch.checks.engine.engine import Engine
from autograd_watch.checks.engine.incidents import Incidents
from autograd_watch.checks.engine.own_findings import finding_of
from autograd_watch.core.codes import CODES, normalized
from autograd_watch.core.config import Config
from autograd_watch.core.errors import ErrorGuard
from autograd_watch.schema import records
from autograd_watch.schema.findings import Finding, in_order


def job_findings(catalog: Catalog, ending: Ending, error_guard: ErrorGuard) -> list[Finding]:
    """Return the findings about how the process ended, stalled or lost records."""
    stream = "" if ending.latest_step is None else ending.latest_step.stream
    found = []
    for check in catalog.job_checks:
        problem = error_guard.call(guard_name(check), check().judge, ending)
        if problem is not None:
            step = ending.next_step if problem.step is None else problem.step
            found.append(replace(finding_of(check.code, problem, step), stream=stream))
    return found


class JournalDiagnosis:
    """Takes the findings that the training process stored, and adds those about the job.

    The built-in checks are run over the records only if the journal is of a release that stored
    no findings, or with `judge_again`.
    """

    def __init__(self, ignore: Collection[str] = (), *, judge_again: bool = False) -> None:
        self.error_guard = ErrorGuard()  # A reader's failures stay with the reader.
        self.ending = Ending()
        self.incidents = Incidents()
        self.streams: dict[str, records.Stream] = {}
        self.warnings: set[str] = set()  # The names of those that the journal holds.
        self.restarted_from: int | None = None  # Its first step, if it follows another journal.
        self._catalog = Catalog()
        self._ignore = set(map(normalized, ignore))
        self._start: records.Start | None = None
        self._stored: list[Finding] = []
        self._found_in_gaps: list[Finding] = []  # By the training process, in steps now lost.
        # An ignored cause no longer holds its consequences, which only the checks can give back.
        self._judges_again = judge_again or bool(ignore)
        self._engine: Engine | None = Engine(self._catalog, self._ignore, self.error_guard)

    def add(self, record: records.Record) -> bool:
        """Take in the next record, and return whether a finding has come, gone or been reworded."""
        has_news = self._follow(record)
        if self._engine is not None:
            has_news |= self._judge(self._engine, record)
        return has_news

    def findings(self) -> list[Finding]:
        """Return all findings, the most severe first and then the earliest."""
        found = [*self._of_training(), *job_findings(self._catalog, self.ending, self.error_guard)]
        kept = [finding for finding in found if normalized(finding.code) not in self._ignore]
        return in_order(replace(finding, journal=self._journal) for finding in kept)

    def as_record(self) -> records.Findings:
        """Return the findings about the training as a journal stores them."""
        sudden = [] if self._engine is None else self._engine.as_record().sudden
        return records.Findings([asdict(finding) for finding in self._of_training()], sudden)

    @property
    def _journal(self) -> str:
        return "" if self._start is None else self._start.journal

    @property
    def _stores_findings(self) -> bool:
        return self._start is not None and self._start.stores_findings

    def _follow(self, record: records.Record) -> bool:
        match record:
            case records.Step():
                return self._follow_step(record)
            case records.Start():
                self._start = record
                self._ignore.update(Config.from_record(record.options).ignore)
                if record.stores_findings and not self._judges_again:
                    self._engine = None
            case records.Stream():
                self.streams[record.stream] = record
            case records.Findings():
                self._stored = list(map(Finding.from_dict, record.findings))
                self._note_incidents(record)
                return True
            case records.Repeats():
                self._stored = [finding.with_repeats(record) for finding in self._stored]
            case records.Notice():
                self.warnings.add(record.name)
            case records.Gap(is_over=True):
                self._found_in_gaps = list(map(Finding.from_dict, record.findings))
        return self.ending.add(record)

    def _follow_step(self, step: records.Step) -> bool:
        continues = self._start is not None and self._start.continues is not None
        if self.ending.latest_step is None and (continues or step.step):
            self.restarted_from = step.step
        self.incidents.add_step(step)
        return self.ending.add_step(step)

    def _judge(self, engine: Engine, record: records.Record) -> bool:
        if isinstance(record, records.Clue) and not self._stores_findings:
            name = f"check-{record.kind}-evidence"
            for clue in self.error_guard.call(name, older_clues.upgraded, record) or ():
                engine.add(clue)
        else:
            engine.add(record)
        has_news = engine.take_changes().has_news
        if has_news:
            self._note_incidents(engine.as_record())
        return has_news

    def _note_incidents(self, record: records.Findings) -> None:
        self.error_guard.call("check-incidents", self.incidents.add_findings, record, self._journal)

    def _of_training(self) -> list[Finding]:
        if self.ending.open_gap is not None:  # The training process saw steps that we do not have.
            return list(map(Finding.from_dict, self.ending.open_gap.findings))
        if self._engine is None:
            return self._stored
        of_users = [finding for finding in self._stored if finding.code not in CODES]
        of_gaps = [finding for finding in self._found_in_gaps if finding.code in CODES]
        # Without the steps that were lost, the checks may see only the aftermath of those.
        known = {(finding.stream, finding.code) for finding in of_gaps}
        others = [each for each in self._engine.findings() if (each.stream, each.code) not in known]
        return [*of_gaps, *others, *of_users]
