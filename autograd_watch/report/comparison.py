"""Compares two runs, called A and B, and presents the result as text or as a page."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from autograd_watch.core.console import count, printable
from autograd_watch.report import content, differences, explanations, page
from autograd_watch.report.digest import Digest, Track
from autograd_watch.report.first_difference import (
    Difference,
    StreamPair,
    steps_with_weights,
    tell_apart,
)
from autograd_watch.report.report_data import ReportData, replay
from autograd_watch.schema import records
from autograd_watch.schema.findings import Finding
from autograd_watch.schema.source import in_words

Read = Callable[[], Iterable[records.Record]]

_MOST_LAYERS = 5  # Listed under a difference.
_MOST_NAMES = 4  # Listed in one sentence.
_PAGE_SHARE = 0.4  # The share of the page's size limit that each run's data may take.
_IGNORED_OPTIONS = (
    "dir tracking_uri experiment run_name offline console plots journal_limit replay_limit".split()
)
_TONES = {"A": "first", "B": "second"}  # The colours of their curves.
# By `Difference.kind`. Any other kind is a "First difference".
_TITLES = {"wide": "Wide gap", "nonfinite": "NaN or Inf"}
# The label, colour scale and hint of the page's two heat maps.
_RATIO_MAP = (
    "Gradient, B over A",
    "ratio",
    "Each gradient's norm in B over that in A. Grey is the same.",
)
_GAP_MAP = (
    "Relative difference",
    "log",
    "Of each gradient's norm, however small. It shows where a difference began and how it grew.",
)


@dataclass(frozen=True)
class ComparedRun:
    """One of the two runs."""

    name: str | None  # Its name in MLflow, if that is not the one in its journal.
    read: Read  # Returns its records from the start. They are read more than once.


class Comparison:
    """The differences between two runs, in their steps, their set-up and their findings.

    Two values agree if their relative difference is at most `tolerance`.
    """

    def __init__(self, a: ComparedRun, b: ComparedRun, tolerance: float) -> None:
        self._runs = a, b
        self._tolerance = tolerance
        self._reports = replay(a.read()), replay(b.read())
        digest_a, digest_b = (report.digest for report in self._reports)
        matched = _match_streams(digest_a.tracks, digest_b.tracks)
        self.pairs = [StreamPair(*tracks, tolerance, 1 / len(matched)) for tracks in matched]
        for pair in self.pairs:
            pair.compare(
                steps_with_weights(_with_tracks(a.read(), digest_a), pair.a),
                steps_with_weights(_with_tracks(b.read(), digest_b), pair.b),
            )
        self.changes = list(self._setup_changes())
        # First differences come before wide gaps and NaNs, and each group is in order of steps.
        self.differences = sorted(
            ((pair, difference) for pair in self.pairs for difference in pair.found.values()),
            key=lambda each: (each[1].kind in _TITLES, each[1].step),
        )

    @property
    def verdict(self) -> str:
        """The result in one sentence."""
        if not (steps := sum(pair.steps for pair in self.pairs)):
            return "The runs have no step in common"
        if not self.differences:
            words = f"The runs agree, to {self._tolerance:g}, in {count(steps, 'common step')}"
            return f"{words}, but {self._cut_short}" if self._cut_short else words
        first = min(
            (difference for _, difference in self.differences),
            key=lambda difference: difference.step,
        )
        layer = f", in {first.layers[0].name}" if first.layers else ""
        return f"The runs part at step {first.step:,}{layer}"

    @property
    def agree(self) -> bool:
        """Whether the runs have common steps, agree in all of them, and are both complete."""
        return self.has_common_steps and not (self.differences or self._cut_short)

    @property
    def _cut_short(self) -> str:
        """The reason why one run's record is incomplete, or an empty string.

        A shorter run counts as complete if it finished, because it was meant to be shorter.
        """
        for pair in self.pairs:
            shorter = 1 if pair.b.last < pair.a.last else 0  # An index into A and B.
            digest = self._reports[shorter].digest
            if pair.a.last != pair.b.last and digest.status != "FINISHED":
                return f"{'AB'[shorter]} is cut short at step {min(pair.a.last, pair.b.last):,}"
        for side, report in zip("AB", self._reports, strict=True):
            if "journal-damaged" in report.digest.notices:
                return f"records are missing from {side}"
        return ""

    def _setup_changes(self) -> Iterator[str]:
        """Yield a phrase for each difference in code, settings, versions, streams or models."""
        a, b = (report.digest for report in self._reports)
        yield from differences.between(a.settings, b.settings)
        if a.start is not None and b.start is not None:
            yield from _changed("", a.start.versions, b.start.versions)
            options = _options(a.start, b.start), _options(b.start, a.start)
            yield from _changed("the option ", *options)
        paired = [track for pair in self.pairs for track in (pair.a, pair.b)]
        for side, digest in (("A", a), ("B", b)):
            if alone := [track.label for track in digest.tracks if track not in paired]:
                yield f"only {side} has the stream {_first_few(alone)}"
        for pair in self.pairs:
            prefix = f"{pair.b.label}: " if len(self.pairs) > 1 else ""
            yield from _changed(prefix, _settings(pair.a), _settings(pair.b))
            yield from _changed_tensors(prefix, pair.a.description, pair.b.description)

    def _run_descriptions(self) -> list[str]:
        """Return a line for each run, with its name, date and verdict."""
        return [
            f"{side}: {run.name or report.name}, {_date(report.digest.began)}, "
            + report.verdict.lower()
            for side, run, report in zip("AB", self._runs, self._reports, strict=True)
        ]

    def _findings(self) -> Iterator[tuple[str, Finding, Track | None]]:
        """Yield each finding, with the words that say which runs have it, and with its track.

        Those that only one run has come first. One that both have is given as it is in B.
        """
        a, b = self._reports
        in_a, in_b = (list(map(_identity, report.findings or ())) for report in (a, b))
        groups = (
            ("only A", a, [each for each in a.findings or () if _identity(each) not in in_b]),
            ("only B", b, [each for each in b.findings or () if _identity(each) not in in_a]),
            ("both", b, [each for each in b.findings or () if _identity(each) in in_a]),
        )
        for whose, report, found in groups:
            for finding in found:
                yield whose, finding, report.digest.track(finding.journal, finding.stream)

    def _finding_lines(self) -> Iterator[str]:
        for whose, finding, _ in self._findings():
            yield f"{whose}: {finding.line(with_stream=len(self.pairs) > 1)}"

    def _finding_cards(self) -> Iterator[content.Data]:
        """Yield the runs' findings in the form that the page lists."""
        for whose, finding, track in self._findings():
            streams = [at for at, pair in enumerate(self.pairs) if track in (pair.a, pair.b)]
            yield {
                "title": f"{whose[0].upper()}{whose[1:]}: {finding.code}",
                "code": finding.code,
                "severity": finding.severity,
                "step": finding.step,
                "where": list(finding.where),
                "message": finding.message,
                "advice": finding.advice,
                "source": "" if finding.source is None else in_words(finding.source),
                **explanations.of(finding.code)._asdict(),
                "stream": streams[0] if streams else 0,
            }

    def text(self) -> str:
        """Return the comparison for the terminal."""
        lines = self._run_descriptions()
        if self.changes:
            lines += ["", "Set-up:", *(f"  {change}" for change in self.changes)]
        lines += ["", f"{self.verdict}."]
        for pair, difference in self.differences:
            stream = f"{pair.b.label}, " if len(self.pairs) > 1 else ""
            lines += [
                "",
                f"{_title(difference)}, {stream}step {difference.step:,}: {difference.message}",
            ]
            lines += [f"  {line}" for line in _layer_lines(difference)]
        if findings := list(self._finding_lines()):
            lines += ["", "Findings:", *(f"  {finding}" for finding in findings)]
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return page.framed(self.html())

    def html(self) -> str:
        """Return the comparison as a page. It is a run's report, with differences as findings."""
        for report in self._reports:
            report.digest.allow(_PAGE_SHARE)
        findings = [
            {
                "title": _title(difference),
                "code": _title(difference).lower(),
                "severity": "error" if difference.kind == "nonfinite" else "warning",
                "step": difference.step,
                "where": [layer.name for layer in difference.layers[:1]],
                "message": difference.message,
                "advice": "; ".join(_layer_lines(difference, 2)),
                "stream": self.pairs.index(pair),
            }
            for pair, difference in self.differences
        ]
        return page.fill(
            {
                "title": "",
                "status": "",
                "health": self._health(),
                "verdict": self.verdict,
                "findings": [*findings, *self._finding_cards()],
                "changes": self.changes,
                "notices": [],
                "streams": [self._stream_data(pair, *self._reports) for pair in self.pairs],
            },
            self.text().splitlines(),
        )

    def _health(self) -> str:
        """Return the word that chooses the verdict's colour."""
        if self.differences:
            return "warning"
        return "ok" if self.agree else "unknown"

    @property
    def has_common_steps(self) -> bool:
        return any(pair.steps for pair in self.pairs)

    def _stream_data(self, pair: StreamPair, one: ReportData, other: ReportData) -> content.Data:
        """Return the page's data for a pair of streams. `one` is run A, and `other` is run B."""
        sides = {"A": pair.a, "B": pair.b}
        charts = [
            {"key": name, "title": title, "hint": "Where one line leaves the other, the runs part."}
            | {"lines": [_line(side, track, name) for side, track in sides.items()]}
            for name, (title, _) in content.CHARTS.items()
            if any(track.curves[name] for track in sides.values())
        ]
        panels = [
            panel | {"tone": _TONES[side]}
            for kind, label in (("grad", "Gradient"), ("weight", "Weight"))
            for side, track in sides.items()
            if (panel := content.panel(track, kind, f"{label} in {side}")) is not None
        ]
        ratios = pair.ratios.cells(range(len(pair.names)))
        # The relative difference. Negative cells are marks for absent values, and are kept.
        with np.errstate(all="ignore"):
            gaps = 1 - np.minimum(ratios.values, 1 / ratios.values)
        gaps = np.where(ratios.values < 0, ratios.values, gaps)
        return {
            "name": pair.b.label,
            "separator": pair.b.description.separator,
            "about": self._run_descriptions(),
            "first": min(pair.a.first, pair.b.first),
            "last": max(pair.a.last, pair.b.last),
            "names": pair.names,
            "details": [],
            "outputs": [],
            "charts": charts,
            "marks": content.marks(pair.a, one.digest.notices, " in A")
            + content.marks(pair.b, other.digest.notices, " in B"),
            "epochs": pair.b.metrics.epochs,
            "maps": [
                content.heat_map(*_RATIO_MAP, ratios),
                content.heat_map(*_GAP_MAP, ratios._replace(values=gaps)),
            ],
            "incidents": [],
            "panels": panels,
            "thinned": content.thinned(pair.a) | content.thinned(pair.b),
        }


def _identity(finding: Finding) -> tuple[object, ...]:
    return finding.code, finding.severity, finding.step, finding.where


def _line(side: str, track: Track, name: str) -> content.Data:
    """Return one run's line in the chart called `name`."""
    return content.line(f"in {side}", track.curves[name]) | {
        "broken": content.nonfinite_ranges(track, name)
    }


def _match_streams(ours: list[Track], theirs: list[Track]) -> list[tuple[Track, Track]]:
    """Pair the two runs' streams by their labels, and those that are left over by their order."""
    named = [(a, b) for a in ours for b in theirs if a.label == b.label]
    taken = [track for pair in named for track in pair]
    rest = ([track for track in side if track not in taken] for side in (ours, theirs))
    return [*named, *zip(*rest, strict=False)]


def _with_tracks(
    run: Iterable[records.Record], digest: Digest
) -> Iterator[tuple[records.Record, Track | None]]:
    """Yield each record with its stream's track, or None if a restart has done its step again."""
    journal = ""
    for record in run:
        if isinstance(record, records.Start):
            journal = record.journal
        track = digest.track(journal, getattr(record, "stream", ""))
        is_current = track is not None and track.is_current(journal, getattr(record, "step", 0))
        yield record, track if is_current else None


def _options(start: records.Start, other: records.Start) -> dict[str, Any]:
    """Return a run's options, without those that only say where its output goes.

    One that is empty is also left out if the other run's release did not have it.
    """
    return {
        name: value
        for name, value in start.options.items()
        if name not in _IGNORED_OPTIONS and (value or name in other.options)
    }


def _settings(track: Track) -> dict[str, str]:
    """Return what is compared of a stream's set-up, under the words that name it in a sentence."""
    stream = track.description
    return {
        "the model": stream.model,
        "the optimizer": stream.optimizer,
        **stream.settings,
        "the last step": f"{track.last:,}",
    }


def _changed(prefix: str, a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[str]:
    """Yield a phrase for each name that has different values in A and B."""
    for name in {**a, **b}:
        values = a.get(name), b.get(name)
        if values[0] != values[1]:
            in_a, in_b = ("unset" if value is None else value for value in values)
            yield f"{prefix}{name} is {in_a} in A and {in_b} in B"


def _changed_tensors(prefix: str, a: records.Stream, b: records.Stream) -> Iterator[str]:
    """Yield phrases that name the tensors that only one run has, or that differ in form."""
    in_a = _shapes_and_dtypes(a)
    in_b = _shapes_and_dtypes(b)
    groups = {
        "only A has": [name for name in in_a if name not in in_b],
        "only B has": [name for name in in_b if name not in in_a],
        "the shape or dtype differs for": [
            name for name in in_a if name in in_b and in_a[name] != in_b[name]
        ],
    }
    for words, names in groups.items():
        if names:
            yield f"{prefix}{words} {_first_few(names)}"


def _shapes_and_dtypes(stream: records.Stream) -> dict[str, tuple[list[int], str]]:
    tensors = zip(stream.names, stream.shapes, stream.dtypes, strict=True)
    return {name: (shape, dtype) for name, shape, dtype in tensors}


def _date(seconds: float) -> str:
    return time.strftime("%d %b %Y, %H:%M", time.localtime(seconds)).lstrip("0")


def _first_few(names: list[str]) -> str:
    """Return the first few names, followed by "and N more" if there are more."""
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def _title(difference: Difference) -> str:
    return _TITLES.get(difference.kind, "First difference")


def _layer_lines(difference: Difference, most: int = _MOST_LAYERS) -> list[str]:
    """Return a line for each of a difference's first layers, with its values in A and B."""
    lines = []
    for layer in difference.layers[:most]:
        text_a, text_b = tell_apart(layer.a, layer.b)
        in_a = "none" if layer.a < 0 else text_a  # A negative value marks an absent one.
        in_b = "none" if layer.b < 0 else text_b
        lines.append(f"{layer.name}: {difference.statistic} {in_a} in A, {in_b} in B")
    if len(difference.layers) > most:
        lines.append(f"and {len(difference.layers) - most:,} more")
    return lines
