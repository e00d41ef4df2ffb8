"""Builds the data that the report's page shows, with the hint that explains each chart.

The result is JSON for the scripts in `web/`, except that arrays are `Numbers`. A `Track` is the
thinned history of one stream, that is, of one optimizer. An incident, or `CloseUp`, is the steps
around a finding, which are kept unthinned.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autograd_watch.checks.engine.coverage import Checked
from autograd_watch.core.console import count
from autograd_watch.report import close_ups, explanations
from autograd_watch.report.close_ups import CloseUp
from autograd_watch.report.digest import Digest, Track
from autograd_watch.report.histograms import MEASURES
from autograd_watch.report.packing import Numbers
from autograd_watch.report.report_data import ReportData
from autograd_watch.report.thinning import Cells, Curve, Grid, Spans
from autograd_watch.schema import metrics
from autograd_watch.schema.columns import SNAPSHOT_KINDS
from autograd_watch.schema.findings import Finding
from autograd_watch.schema.loss_terms import UNEXPLAINED
from autograd_watch.schema.records import Step
from autograd_watch.schema.source import in_words

Data = dict[str, Any]

# The mantissa bits that are kept of each kind of number: enough for what the page prints.
_CURVE_BITS = 20  # Four digits.
_FIGURE_BITS = 16  # Three digits.
_CELL_BITS = 8  # Two digits.
_BAR_BITS = 4  # A histogram's bars are only drawn.
_MOST_ABANDONED = 20  # Restarts whose abandoned curves are drawn.
_ENDS = "highest", "lowest"

# Each chart's title and hint, by the field of `Step` that it draws.
CHARTS = {
    "loss": ("Loss", "It usually falls. A step up that stays is worse than a spike."),
    "grad_norm": (
        "Gradient norm",
        "Of all gradients together. A steady climb or a spike often comes before the loss moves.",
    ),
    "lr": (
        "Learning rate",
        "Trouble that begins near its peak suggests that the peak is too high.",
    ),
    "loss_scale": (
        "Loss scale",
        "It halves at each overflow. A fall that does not stop is a fault.",
    ),
}
_MODEL_NORM = "Whole model's norm", "Of the gradients of all optimizers that apply this loss."
_PASSES = (
    "Backward passes",
    "How many each step summed. Unless the script divides by that, loss and norm rise with it.",
)
_MAGNITUDES = {
    "activation": (
        "Activation size",
        "The largest RMS that goes into a normalisation. It grows when the rate is too high.",
    ),
    "attention_logit": (
        "Attention logit",
        "The largest in a sample. In the hundreds, attention is stuck on single tokens.",
    ),
}
_NOTABLE_GROWTH = 50
_STEP_TIME = "Step time", "In seconds, by the host's clock. Evaluating and saving show as spikes."
_MOST_MAIN_TERMS = 4  # The charts of further terms are folded away.
# Each heat map's label, colour scale and hint, by the name of its grid in `Track.grids`.
_SNAPSHOT_MAPS = {
    "zeros": (
        "Zero share",
        "share",
        "The share of each gradient that is exactly zero. A row that nears 100% is dying.",
    ),
    "update_ratio": (
        "Update ratio",
        "log",
        "How far one step moves the weights, against their size. Around 1e-3 is usual.",
    ),
    "weight_norm": (
        "Weight norm",
        "log",
        "A row that keeps brightening has weights that run away.",
    ),
    "output_rms": ("Activation RMS", "log", "The typical size of each module's output."),
    "dead": (
        "Dead units",
        "share",
        "The share of a module's units that gave zero for a whole batch.",
    ),
}
_RMS_HINT = (
    "The typical size of a gradient's elements. An odd row is a layer in trouble, "
    "and an odd column is a bad step."
)


def of_run(data: ReportData) -> Data:
    """Return all the data of a run's page."""
    digest = data.digest
    trial = digest.trial
    notices = list(digest.notices.values())
    if digest.left_out:
        notices.append(f"the journal has {count(digest.left_out, 'more stream')}.")
    journal = None if digest.start is None else digest.start.journal
    around_findings = close_ups.of_run(data)
    streams = [
        of_track(track, [each for each in around_findings if each.track is track], digest.notices)
        for track in digest.tracks
    ]
    return {
        "title": data.name + (f", trial {trial.number} ({trial.state})" if trial else ""),
        "script": data.script,
        "began": digest.began,
        "asOf": digest.as_of,
        "run": data.run_id or journal,
        "mlflowPage": data.report_page,
        "ending": data.ending,
        "main": digest.main(),
        "status": digest.status.lower(),
        "health": data.health,
        "verdict": data.verdict,
        "findings": [_finding(finding, digest) for finding in data.findings or ()],
        "notices": notices,
        "notRun": None if data.checked is None else _not_run(data.checked),
        "settings": [[name, str(value)] for name, value in digest.settings.items()],
        "streams": streams,
    }


def _not_run(checked: Checked) -> Data:
    summary = checked.not_run_in_brief()
    return {"summary": f"Of the checks, {summary}", "lines": checked.not_run_in_full()}


def _finding(finding: Finding, digest: Digest) -> Data:
    """Return one entry of the page's list of findings."""
    track = digest.track(finding.journal, finding.stream)
    message = finding.message
    if finding.count > 1 and finding.last_step is not None:
        message += f" Seen {finding.count:,} times, last at step {finding.last_step:,}."
    return {
        "code": finding.code,
        "severity": finding.severity,
        "step": finding.step,
        "where": finding.where,
        "source": "" if finding.source is None else in_words(finding.source),
        "message": message,
        "advice": finding.advice,
        **explanations.of(finding.code)._asdict(),
        "stream": None if track is None else digest.tracks.index(track),
    }


def of_track(track: Track, incidents: Sequence[CloseUp], notices: dict[str, str]) -> Data:
    """Return the page's data for one stream. `notices` are the run's warnings, by name."""
    description = track.description
    positions = track.positions()
    incident_steps = [step for incident in incidents for step in incident.steps]
    maps = [
        heat_map("Gradient RMS", "log", _RMS_HINT, track.rms.cells(positions)) | {"everyStep": True}
    ]
    for name, words in _SNAPSHOT_MAPS.items():
        if name in track.grids:
            kind = "activation" if name in ("output_rms", "dead") else "grad"
            rows = {"rows": "outputs" if kind == "activation" else "names", "atSnapshots": True}
            cells = track.grids[name].cells(track.positions(kind))
            maps.append(heat_map(*words, cells) | rows | {"key": name})
    panels = (panel(track, name, kind.title) for name, kind in SNAPSHOT_KINDS.items())
    return {
        "name": track.label,
        "about": [
            f"{description.model or 'bare tensors'}, {description.optimizer}",
            count(len(description.names), "tensor"),
            count(track.steps - sum(restart.redone for restart in track.restarts), "step"),
            *([count(len(track.restarts), "restart")] if track.restarts else []),
        ],
        "separator": description.separator,
        "first": track.first,
        "last": max([track.last, *(restart.reached for restart in track.restarts)]),
        "restarts": [restart.step for restart in track.restarts],
        "names": track.names(),
        "details": [
            f"{'×'.join(map(str, description.shapes[at])) or 'scalar'} {description.dtypes[at]}"  # noqa: RUF001
            for at in positions
        ],
        "outputs": track.names("activation"),
        "charts": _charts(track, incident_steps)
        + _metric_charts(track)
        + _magnitude_charts(track)
        + _speed_charts(track),
        "marks": marks(track, notices),
        "epochs": track.metrics.epochs,
        "maps": maps,
        "incidents": list(map(_incident, incidents)),
        "panels": list(filter(None, panels)),
        "thinned": thinned(track),
    }


def _charts(track: Track, incident_steps: Sequence[Step]) -> list[Data]:
    """Return the main charts. The incidents' steps are put back into their thinned curves."""

    def step_line(name: str, label: str) -> Data:
        return line(label, track.curves[name], [(s.step, getattr(s, name)) for s in incident_steps])

    charts = []
    for name, (title, hint) in CHARTS.items():
        if name == "grad_norm" and track.curves["grad_norm_clipped"]:
            lines = [step_line(name, "before clipping"), step_line("grad_norm_clipped", "after")]
        elif name == "lr" and "group_lrs" in track.varied:
            lines = [line(f"{end} group", track.curves[f"{end}_lr"]) for end in _ENDS]
        elif track.curves[name]:
            lines = [step_line(name, "")]
        else:
            continue
        chart = {"key": name, "title": title, "hint": hint, "lines": lines}
        charts.append(
            chart
            | {"abandoned": _abandoned_lines(track, name), "broken": nonfinite_ranges(track, name)}
        )
    derived = {"model_grad_norm": _MODEL_NORM}
    if "passes" in track.varied:
        derived["passes"] = _PASSES
    for name, (title, hint) in derived.items():
        if track.curves[name]:
            lines = [line("", track.curves[name])]
            charts.append({"key": name, "title": title, "hint": hint, "lines": lines})
    return charts


def nonfinite_ranges(track: Track, name: str) -> list[list[int]]:
    """Return the ranges of steps at which a curve's value was NaN or Inf, and not just absent."""
    return track.nonfinite_in[name].ranges if name in track.nonfinite_in else []


def _metric_charts(track: Track) -> list[Data]:
    """Return the charts of the script's own numbers, and of the terms of its loss.

    The page folds away those marked "further": all but one validation figure and the first terms.
    """
    curves = {name: curve for name, curve in track.metrics.curves.items() if curve}
    validation = sorted(filter(metrics.is_validation, curves), key=metrics.is_loss, reverse=True)
    charts: list[Data] = []
    for name, curve in curves.items():
        is_main = name in validation[:1]
        overfits = "If it rises while the training loss falls, the model overfits."
        hint = overfits if is_main and metrics.is_loss(name) else ""
        chart = {"key": f"metric {name}", "title": name, "hint": hint, "lines": [_sampled(curve)]}
        charts.append(chart | {"further": not is_main})
    for at, (name, curve) in enumerate(track.metrics.terms.items()):
        hint = f"Its value before weighting. {_weight_in_words(track.metrics.term_weights[name])}"
        if name == UNEXPLAINED:
            hint = "The loss, less its known terms. It may be a term that has no gradient."
        chart = {"key": f"term {name}", "title": f"Term: {name}", "hint": hint}
        if curve:
            charts.append(chart | {"lines": [_sampled(curve)], "further": at >= _MOST_MAIN_TERMS})
    return charts


def _sampled(curve: Curve) -> Data:
    """Return the line of a curve that has points only at the steps at which it was measured."""
    return line("", curve) | {"sampled": True}


def _magnitude_charts(track: Track) -> list[Data]:
    """These are folded away, unless one has grown far beyond where it began."""
    charts: list[Data] = []
    for name, (title, hint) in _MAGNITUDES.items():
        if track.curves[name]:
            _, values = track.curves[name].points(())
            has_grown = bool(values.max() > _NOTABLE_GROWTH * max(values[0], 1.0))
            chart = {"key": name, "title": title, "hint": hint, "further": not has_grown}
            charts.append(chart | {"lines": [line("", track.curves[name])]})
    return charts


def _weight_in_words(weights: Curve) -> str:
    _, values = weights.points(())
    values = values[np.isfinite(values)]
    if not len(values):
        return ""
    lowest, highest = f"{values.min():.4g}", f"{values.max():.4g}"
    if lowest == highest:
        return f"Its weight in the loss is {lowest}."
    return f"Its weight varies from {lowest} to {highest}, and is {values[-1]:.4g} at the end."


def _speed_charts(track: Track) -> list[Data]:
    charts: list[Data] = []
    if track.curves["samples_per_second"]:
        lines = [line("", track.curves["samples_per_second"])]
        chart = {"key": "samples", "title": "Samples a second", "hint": "", "lines": lines}
        charts.append(chart | {"further": True})
    if track.curves["seconds"]:
        labels = {"seconds": "in all", "data_wait": "for data"}
        lines = [line(labels[name], track.curves[name]) for name in labels if track.curves[name]]
        title, hint = _STEP_TIME
        charts.append(
            {"key": "time", "title": title, "hint": hint, "lines": lines, "further": True}
        )
    return charts


def _abandoned_lines(track: Track, name: str) -> list[Data]:
    """Return a line for the first attempt at each stretch of steps that a restart did again."""
    stretches = [restart.abandoned[name] for restart in track.restarts if name in restart.abandoned]
    return [
        {"steps": Numbers(steps), "values": Numbers(values, _CURVE_BITS)}
        for steps, values in stretches[-_MOST_ABANDONED:]
        if len(steps)
    ]


def line(label: str, curve: Curve, extra: Sequence[tuple[int, float | None]] = ()) -> Data:
    """Return one line of a chart. `extra` has further pairs of a step and a value to draw."""
    steps, values = curve.points(extra)
    return {"label": label, "steps": Numbers(steps), "values": Numbers(values, _CURVE_BITS)}


def marks(track: Track, notices: dict[str, str], suffix: str = "") -> list[Data]:
    """Return the ranges of steps that the charts highlight, each kind with its legend's label."""

    def mark(kind: str, words: str, spans: Spans, reason: str = "") -> Data:
        label = f"{count(spans.count, 'step')} {words}{suffix}"
        return {"kind": kind, "label": label, "reason": reason, "ranges": spans.ranges}

    found = [mark("nonfinite", "with NaN or Inf", track.nonfinite)]
    found.append(mark("skipped", "skipped", track.skipped))
    for name, spans in track.caveats.items():
        found.append(mark("caveat", f"marked {name}", spans, notices.get(name, "")))
    again = [[each.step, each.reached] for each in track.restarts if each.redone]
    label = f"{count(sum(each.redone for each in track.restarts), 'step')} done again{suffix}"
    found.append({"kind": "redone", "label": label, "reason": "", "ranges": again})
    return [each for each in found if each["ranges"]]


def heat_map(label: str, scale: str, hint: str, cells: Cells) -> Data:
    """Return a heat map of tensors by steps. `scale` is "log", "share" or "ratio"."""
    return {"label": label, "scale": scale, "hint": hint, "rows": "names"} | _cells(cells)


def _cells(cells: Cells) -> Data:
    values = Numbers(cells.values, _CELL_BITS)
    return {"first": Numbers(cells.first), "last": Numbers(cells.last), "values": values}


def _incident(close_up: CloseUp) -> Data:
    """Return a close-up's heat map of gradient RMS, with one column for each step."""
    track = close_up.track
    grid = Grid(len(close_up.steps) + 1)
    for step in close_up.steps:
        grid.add(step.step, track.rms_of(step))
    incident = {"code": close_up.code, "step": close_up.step, "firstToMove": _movers(close_up)}
    return incident | _cells(grid.cells(track.positions()))


def _movers(close_up: CloseUp) -> Data | None:
    """Return the step at which tensors first moved, and the row and the ratio of each."""
    moved = close_up.first_to_move
    if moved is None:
        return None
    rows = {position: row for row, position in enumerate(close_up.track.positions())}
    shown = [[rows[at], ratio] for at, ratio in moved.ratios.items() if at in rows]
    return {"step": moved.step, "rows": shown}


def panel(track: Track, kind: str, label: str) -> Data | None:
    """Return all the histograms and statistics of one kind of snapshot, or None if there are none.

    There is one row for each tensor at each step. The rows are sorted by tensor, which compresses
    better than by step. `historyOf` in web/data.js reads them.
    """
    steps = [step for step in track.histograms.kept_steps() if kind in step.kinds]
    if not steps:
        return None
    parts = [step.kinds[kind] for step in steps]
    # For each row: its tensor's position, its number of bins, and the index of its step.
    positions = np.concatenate([part.positions for part in parts])
    sizes = np.concatenate([part.sizes for part in parts])
    columns = np.repeat(np.arange(len(parts)), [len(part.positions) for part in parts])
    row_order = np.argsort(positions, kind="stable")
    bin_order = np.argsort(np.repeat(positions, sizes), kind="stable")
    bins = np.concatenate([part.bins for part in parts]).astype(int)[bin_order]
    figures = {
        name: Numbers(np.concatenate([part.figures[name] for part in parts])[row_order])
        for name in parts[0].figures
        if all(name in part.figures for part in parts)
    }
    for name in figures.keys() & MEASURES:  # Counts stay exact.
        figures[name] = replace(figures[name], bits=_FIGURE_BITS)
    return {
        "kind": kind,
        "label": label,
        "names": track.names(kind),
        "perDoubling": track.histograms.per_doubling,
        "steps": [step.step for step in steps],
        "scales": [part.scale for part in parts],
        "tensors": Numbers(np.searchsorted(track.positions(kind), positions[row_order])),
        "columns": Numbers(columns[row_order]),
        "sizes": Numbers(sizes[row_order]),
        "gaps": Numbers(np.diff(bins, prepend=0)),  # Differences compress better than the bins.
        "counts": Numbers(np.concatenate([part.counts for part in parts])[bin_order], _BAR_BITS),
        "figures": figures,
    }


def thinned(track: Track) -> Data:
    """Return the notes that say what has been thinned out.

    Call this last, because reading a curve or the histograms can thin them further.
    """
    kept = len(track.histograms.kept_steps())
    seen = track.histograms.seen
    width = max(curve.width for curve in track.curves.values())
    notes = {}
    if width > 1:
        notes["curves"] = (
            f"Thinned to the spikes, and the lowest and highest of each {width:,} steps."
        )
    if track.metrics.names.left_out:
        notes["metrics"] = (
            f"{count(len(track.metrics.names.left_out), 'more metric')} are not drawn."
        )
    if kept < seen:
        notes["histograms"] = f"Thinned to {kept:,} of {seen:,} snapshots."
    return notes
