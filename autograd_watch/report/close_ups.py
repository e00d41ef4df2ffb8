"""Chooses the unthinned steps that the page shows around each sudden finding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autograd_watch.checks.engine.incidents import Incident
from autograd_watch.checks.growth import USUAL_STEPS, first_growth
from autograd_watch.report.digest import Track, columns_for
from autograd_watch.report.report_data import ReportData
from autograd_watch.schema.findings import Finding
from autograd_watch.schema.records import Step

_MOST_CELLS = 200_000  # In the heat maps of all close-ups together.
_MOST_STEPS = USUAL_STEPS * 3 // 2  # Two thirds of a close-up's steps come before its finding.


@dataclass(frozen=True)
class FirstToMove:
    """The tensors whose gradients were the first to grow far, or to become NaN or Inf."""

    step: int
    ratios: dict[int, float | None]  # To the usual norm, by position. None stands for NaN or Inf.


@dataclass(frozen=True)
class CloseUp:
    """The steps around one finding."""

    track: Track
    code: str  # It is empty if the page does not list the finding.
    step: int
    steps: list[Step]
    first_to_move: FirstToMove | None


def of_run(data: ReportData) -> list[CloseUp]:
    """Return the close-ups of all the run's streams."""
    digest = data.digest
    listed = data.findings or ()
    subjects = [(each, finding) for each in data.incidents for finding in _subjects(each, listed)]
    tensors = sum(len(track.positions()) for track in digest.tracks)
    room = _MOST_CELLS * sum(track.share for track in digest.tracks)
    width = min(_MOST_STEPS, columns_for(tensors * len(subjects), room))
    close_ups = []
    for incident, finding in subjects:
        track = digest.track(finding.journal, finding.stream)
        if track is None or finding.code in track.options.ignore:
            continue
        # Steps that were done again after a restart are left out.
        steps = [step for step in incident.steps if track.is_current(finding.journal, step.step)]
        at = sum(step.step < finding.step for step in steps)
        if at < len(steps):
            steps = steps[: at + width // 3]
            moved = _first_to_move(track, steps, finding.step)
            code = finding.code if finding in listed else ""
            shown = steps[max(0, at - width * 2 // 3) :]
            close_ups.append(CloseUp(track, code, finding.step, shown, moved))
    return close_ups


def _subjects(incident: Incident, listed: Sequence[Finding]) -> list[Finding]:
    """Return the listed findings that the incident covers, or else the one that began it.

    That one may since have been withdrawn, or folded into its cause.
    """
    return list(filter(incident.covers, listed)) or [incident.finding]


def _first_to_move(track: Track, steps: Sequence[Step], since: int) -> FirstToMove | None:
    """Return the growth that the checks have seen, unless a NaN or Inf came before it."""
    growth = first_growth(steps, since, len(track.description.names))
    failure = next(_failures(track, steps, since), None)
    if growth is None or (failure is not None and failure.step < growth.step):
        return failure
    return FirstToMove(growth.step, dict(growth.ratios))


def _failures(track: Track, steps: Sequence[Step], since: int) -> Iterator[FirstToMove]:
    """Yield each step from `since` on with a NaN or Inf, other than a scaler's overflow."""
    for step in steps:
        failed = np.flatnonzero(np.isnan(track.rms_of(step))).tolist()
        if step.step >= since and failed:
            yield FirstToMove(step.step, dict.fromkeys(failed))
