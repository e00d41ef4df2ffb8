"""Turns a journal's records into MLflow metrics and params.

The same records always give the same points, timestamps included, so one that has been sent
can be recognised. A change to which points they give needs a new version in `upload_state.py`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from autograd_watch.core.config import Config
from autograd_watch.journal import totals
from autograd_watch.journal.model_norm import ModelNorm, ModelNorms
from autograd_watch.schema import records
from autograd_watch.schema.metrics import CurveNames
from autograd_watch.schema.spikes import Spikes
from autograd_watch.store.keys import PREFIX, Names
from autograd_watch.uploader.mlflow.counts import Counts
from autograd_watch.uploader.mlflow.layers import Pools

MOST_STREAMS = 20
# In a million steps these come to 3,560 points, and to at most 850 more for spikes.
_STEPS = (1000, 8)  # The arguments of `_Thinning`.
_SPIKES = (500, 5)
# No stream may take one of these as its part of a key.
_SECTIONS = tuple(
    "grad weight epoch metric loss_term layer_grad_norm layer_zero_fraction options".split()
)
_MOST_METRICS = 40  # Of the script's own, in one stream.
_MOST_TERMS = 24
_MOST_GROUPS = 16
_SCALARS = ("loss", "grad_norm", "lr", "grad_norm_clipped", "loss_scale", "last_loss")
_SERIES_PER_POOL = 2
_RESULTS = re.compile(r"(last_)?loss|(metric|epoch)/.*")  # The names by which runs are ranked.

_Timed = (
    records.Step | records.Snapshot | records.Epoch | records.Logged | records.LossTerms | ModelNorm
)


class Point(NamedTuple):
    """One value of an MLflow metric."""

    key: str
    value: float
    timestamp: int
    step: int
    stream: str = ""  # System metrics belong to none.

    @property
    def is_per_layer(self) -> bool:
        return "/layer_grad_norm/" in self.key or "/layer_zero_fraction/" in self.key


class _Thinning:
    """Keeps each of the first `dense` items, and then `2**bits` for each doubling of the count."""

    def __init__(self, dense: int, bits: int) -> None:
        self._dense = dense
        self._bits = bits
        self._index = -1

    def keeps(self) -> bool:
        """Count one more item, and return whether it is kept."""
        self._index += 1
        if self._index < self._dense:
            return True
        doublings = self._index.bit_length() - 1
        stride = 1 << (doublings - self._bits)
        return self._index % stride == 0


class _StepTimer:
    """Gives the mean seconds a step since the last point, so that thinning hides no pause."""

    def __init__(self) -> None:
        self._previous: float | None = None
        self.reset()

    def reset(self) -> None:
        self._steps = 0
        self._seconds = 0.0
        self._waited: float | None = None
        self._samples: int | None = 0  # None if a step's are not known.

    def add(self, step: records.Step) -> dict[str, float | None]:
        """Count a step, and return the means by the names of their metrics."""
        previous = self._previous
        self._previous = step.time
        if previous is None:
            return {}
        self._steps += 1
        self._seconds += max(0.0, step.time - previous)
        if step.data_wait is not None:
            self._waited = (self._waited or 0.0) + step.data_wait
        if self._samples is not None:
            self._samples = None if step.samples is None else self._samples + step.samples
        has_rate = self._samples and self._seconds
        return {
            "samples_per_second": (self._samples or 0) / self._seconds if has_rate else None,
            "step_seconds": self._seconds / self._steps,
            "data_wait_seconds": None if self._waited is None else self._waited / self._steps,
        }


class _StreamSeries:
    """Makes the points of one stream, thinned so that a long run has few enough."""

    def __init__(self, prefix: str, description: records.Stream, room: int, counts: Counts) -> None:
        """`room` is the number of layers, or pools of layers, that may get series of their own."""
        self.prefix = prefix
        self.description = description
        self._timer = _StepTimer()
        self.peak_lr: float | None = None
        self.pools = Pools(room)
        self.nonfinite_results: dict[str, Point] = {}  # As in `Series`.
        self._accumulates = False
        self._groups_differ = False
        self._names = Names(longest=170)
        self._epoch_names = Names(longest=170, reserved=("epoch",))
        self._metric_curves = CurveNames(_MOST_METRICS)
        self._metric_names = Names(longest=170, nested=True)
        self._term_names = Names(longest=170)
        self._terms: set[str] = set()
        self._thinning: dict[str, _Thinning] = defaultdict(lambda: _Thinning(*_STEPS))
        self._thinning["spike"] = _Thinning(*_SPIKES)
        self._highest = dict.fromkeys(("loss", "grad_norm"), -math.inf)
        self._spikes = {"loss": Spikes(), "grad_norm": Spikes()}
        self._counts = counts
        self._has_stepped = False
        self._sent_counts: dict[str, int] = {}
        # For each kind of record, what was not sent of the latest one. The run's end sends it.
        self._unsent: dict[str, Callable[[], Iterator[Point]]] = {}

    def _points(
        self,
        at: _Timed,
        values: Mapping[str, float | None],
    ) -> Iterator[Point]:
        """Yield a point for each finite value, with the time and the step of the record `at`."""
        # MLflow stores Inf as a finite number, and hides any chart whose last value is NaN.
        for name, value in values.items():
            if value is None:
                continue
            key = f"{self.prefix}/{name}"
            point = Point(key, float(value), int(at.time * 1000), at.step, at.stream)
            if math.isfinite(value):
                self.nonfinite_results.pop(key, None)
                yield point
            elif _RESULTS.fullmatch(name):
                self.nonfinite_results[key] = point._replace(value=math.nan)

    def step(self, step: records.Step) -> Iterator[Point]:
        """Yield a step's points, unless it is thinned out."""
        spikes = [series.add(getattr(step, name)) for name, series in self._spikes.items()]
        if not self._has_stepped:  # After a restart, the steps from here on are done again.
            self._counts.forget_from(step.step)
            self._has_stepped = True
        self._counts.add(
            step.step, nonfinite=not step.finite, skipped=step.skipped, spike=any(spikes)
        )
        counts = self._counts.totals()
        is_first_nonfinite = not step.finite and counts["nonfinite_steps"] == 1
        scalars = {name: getattr(step, name) for name in _SCALARS} | self._optional_scalars(step)
        if step.lr is not None and math.isfinite(step.lr):
            self.peak_lr = max(self.peak_lr or 0.0, step.lr)
        scalars |= self._timer.add(step)
        unsent = scalars | counts
        is_kept_spike = any(spikes) and self._keeps_spike(step)
        if self._thinning["step"].keeps() or is_kept_spike or is_first_nonfinite:
            changed = {k: n for k, n in counts.items() if self._sent_counts.get(k) != n}
            self._sent_counts = counts
            unsent = {k: n for k, n in counts.items() if k not in changed}
            self._timer.reset()
            yield from self._points(step, scalars | changed)
        self._unsent["step"] = partial(self._points, step, unsent)

    def _optional_scalars(self, step: records.Step) -> dict[str, float | None]:
        """Return the values that get a chart only from the first step at which they matter."""
        rates = [] if step.group_lrs is None else step.group_lrs.tolist()
        self._groups_differ |= len(set(rates)) > 1
        self._accumulates |= (step.passes or 0) > 1
        values: dict[str, float | None] = {"passes": step.passes} if self._accumulates else {}
        if self._groups_differ:
            values |= {f"lr_group_{at}": lr for at, lr in enumerate(rates[:_MOST_GROUPS])}
        return values

    def model_norm(self, norm: ModelNorm) -> Iterator[Point]:
        values = {"model_grad_norm": norm.grad_norm}
        return self._thinned("model", partial(self._points, norm, values))

    def _keeps_spike(self, step: records.Step) -> bool:
        """Count a spike, and return whether it gets a point."""
        survives_thinning = self._thinning["spike"].keeps()
        is_highest = self._is_highest(step)
        return survives_thinning or is_highest

    def _is_highest(self, step: records.Step) -> bool:
        """Return whether a spike is well above every earlier one, and remember it if so."""
        higher = False
        for name, highest in self._highest.items():
            value = getattr(step, name)
            if value is not None and highest < value - abs(value) / 10 < math.inf:
                self._highest[name] = value
                higher = True
        return higher

    def end(self) -> Iterator[Point]:
        """Yield what was not sent of the last step, snapshot and epoch."""
        while self._unsent:
            yield from self._unsent.pop(next(iter(self._unsent)))()

    def _thinned(self, kind: str, points: Callable[[], Iterator[Point]]) -> Iterator[Point]:
        """Return a record's points, or put them aside if thinning drops that record."""
        if self._thinning[kind].keeps():
            self._unsent.pop(kind, None)
            return points()
        self._unsent[kind] = points
        return iter(())

    def snapshot(self, snapshot: records.Snapshot, config: Config) -> Iterator[Point]:
        if snapshot.kind not in ("grad", "weight"):
            return iter(())
        return self._thinned(snapshot.kind, partial(self._snapshot, snapshot, config))

    def _snapshot(self, snapshot: records.Snapshot, config: Config) -> Iterator[Point]:
        if snapshot.kind == "weight":
            values = {f"weight/{k}": v for k, v in totals.of_weights(snapshot).items()}
        else:
            values = {f"grad/{k}": v for k, v in totals.of_gradients(snapshot).items()}
            values |= self._layers(snapshot, config)
        return self._points(snapshot, values)

    def _layers(self, snapshot: records.Snapshot, config: Config) -> dict[str, float]:
        """Return the gradient norm and the fraction of zeros of each pool of layers."""
        description = self.description
        # In a key, a slash would start a new section.
        names = [name.replace(description.separator, ".") for name in description.names]
        self.pools.add(
            [key for key, name in zip(names, description.names, strict=True) if config.shows(name)]
        )
        rows = defaultdict(list)
        for row, position in enumerate(snapshot.tensors.tolist()):
            if (pool := self.pools.of.get(names[position])) is not None:
                rows[pool].append(row)
        values = {}
        for pool, members in rows.items():
            norm, zero_fraction = totals.of_rows(snapshot, members)
            values[f"layer_grad_norm/{self._names[pool]}"] = norm
            values[f"layer_zero_fraction/{self._names[pool]}"] = zero_fraction
        return values

    def epoch(self, epoch: records.Epoch) -> Iterator[Point]:
        values = {f"epoch/{self._epoch_names[name]}": v for name, v in epoch.metrics.items()}
        values["epoch/epoch"] = epoch.epoch
        return self._thinned("epoch", partial(self._points, epoch, values))

    def logged(self, logged: records.Logged) -> Iterator[Point]:
        """Thin each curve by itself, since one may come at every step and another once an epoch."""
        for name, value in self._metric_curves.values(logged).items():
            if name != "epoch" or logged.source != "framework":
                key = f"metric/{self._metric_names[name]}"
                yield from self._thinned(key, partial(self._points, logged, {key: value}))

    def loss_terms(self, terms: records.LossTerms) -> Iterator[Point]:
        values = {}
        for name, value in zip(terms.names, terms.values, strict=False):
            if name in self._terms or len(self._terms) < _MOST_TERMS:
                self._terms.add(name)
                values[f"loss_term/{self._term_names[name]}"] = value
        return self._thinned("terms", partial(self._points, terms, values))


class Series:
    """Makes the points and the params of all streams of one journal."""

    def __init__(self, start: records.Start) -> None:
        self._config = Config.from_record(start.options)
        self._streams: dict[str, _StreamSeries] = {}
        self._stream_names = Names(longest=48, reserved=_SECTIONS)
        self._model_norms = ModelNorms()
        self._counts: dict[str, Counts] = defaultdict(Counts)  # By stream.
        self.prefix = PREFIX  # To be changed only before the first record.
        self.left_out: set[str] = set()  # The streams beyond `MOST_STREAMS`.
        self.trial: records.Trial | None = None
        options = {k: v for k, v in start.options.items() if v not in (None, [], ())}
        self.params = {f"{PREFIX}/options/{name}": _text(value) for name, value in options.items()}
        self.params.setdefault(f"{PREFIX}/options/every", "auto")
        self.params[f"{PREFIX}/source"] = start.source
        self.params[f"{PREFIX}/versions"] = ", ".join(map(" ".join, start.versions.items()))

    def nonfinite_results(self) -> dict[str, Point]:
        """Return a NaN point for each loss or script's metric whose latest value is not finite."""
        streams = self._streams.values()
        return {key: point for each in streams for key, point in each.nonfinite_results.items()}

    def continue_from(self, earlier: "Series") -> None:
        """Take over the counts of the part before a restart, which has been read to its end."""
        self._counts = earlier._counts

    def add(self, record: records.Record) -> Iterator[Point]:
        """Yield the points that a record gives, and add what it says to `params`."""
        whole = self._model_norms.add(record)
        if whole is not None and whole.stream in self._streams:
            yield from self._streams[whole.stream].model_norm(whole)
        if isinstance(record, records.Stream):
            self._add_stream(record)
        elif isinstance(record, records.Trial):
            self._add_trial(record)
        elif isinstance(record, records.Settings):
            self._add_settings(record)
        elif isinstance(record, records.End):
            for each in self._streams.values():
                yield from each.end()
                if each.peak_lr is not None:  # Not before: a param cannot be changed.
                    self.params[f"{each.prefix}/peak_lr"] = f"{each.peak_lr:.6g}"
        elif (stream := self._streams.get(getattr(record, "stream", ""))) is None:
            return
        elif isinstance(record, records.Step):
            yield from stream.step(record)
        elif isinstance(record, records.Snapshot):
            yield from stream.snapshot(record, self._config)
        elif isinstance(record, records.Epoch):
            yield from stream.epoch(record)
        elif isinstance(record, records.Logged):
            yield from stream.logged(record)
        elif isinstance(record, records.LossTerms):
            yield from stream.loss_terms(record)

    def _add_settings(self, settings: records.Settings) -> None:
        names = Names(longest=200, nested=True)
        self.params |= {f"{PREFIX}/{names[k]}": str(v) for k, v in settings.values.items()}

    def _add_trial(self, trial: records.Trial) -> None:
        self.trial = trial
        names = Names(longest=100)
        self.params[f"{PREFIX}/study"] = trial.study
        self.params[f"{PREFIX}/trial"] = str(trial.number)
        self.params |= {f"{PREFIX}/trial.{names[name]}": v for name, v in trial.params.items()}

    def _add_stream(self, record: records.Stream) -> None:
        """Begin a new stream's series and params, or update a known stream's description."""
        if record.stream in self._streams:
            self._streams[record.stream].description = record
            return
        if len(self._streams) >= MOST_STREAMS:
            self.left_out.add(record.stream)
            return
        prefix = self.prefix + ("" if record.first else f"/{self._stream_names[record.stream]}")
        for earlier in self._streams.values():  # Each gives up the room that it has not used.
            earlier.pools.room = len(earlier.pools) or earlier.pools.room
        free = self._config.max_series // _SERIES_PER_POOL
        free -= sum(earlier.pools.room for earlier in self._streams.values())
        room = free // max(1, record.peers - len(self._streams))
        counts = self._counts[record.stream]
        self._streams[record.stream] = _StreamSeries(prefix, record, room, counts)
        settings = Names(longest=100)
        described = {
            "stream": record.stream,
            "model": record.model or "bare tensors",
            "tensors": str(len(record.names)),
            "parameters": str(record.size),
            "optimizer": record.optimizer,
            **{f"optimizer.{settings[name]}": value for name, value in record.settings.items()},
        }
        if record.label:
            described["label"] = record.label
        self.params |= {f"{prefix}/{name}": value for name, value in described.items()}


def _text(value: object) -> str:
    return ", ".join(value) if isinstance(value, (list, tuple)) else str(value)
