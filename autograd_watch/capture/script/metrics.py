"""Puts the script's own numbers on the step axis of the training that they belong to.

A number that is given between a step's forward pass and its update belongs to that step. At any
other time it belongs to the last step that was made. A step number that the script gives to another
logger is not used.
"""

import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autograd_watch.capture.core.loop import TrainingLoop
from autograd_watch.capture.params.readable import has_values, readable
from autograd_watch.capture.run.router import RunRouter
from autograd_watch.capture.run.stream import Stream
from autograd_watch.measure import torch_compat, transit
from autograd_watch.measure.pending import Later, derive, on_host
from autograd_watch.schema import records

_MOST_WAITING = 20_000  # Calls. The script may never train.
_LONGEST_NAME = 250
_RESETS = (0.0, math.inf, -math.inf)  # What a script sets a variable to for the next epoch.
_DEEPEST = 4  # Levels of nested dicts.

Numbers = dict[str, Later[float]]


def number(value: Any) -> Later[float] | None:
    """Return a scalar's value, or None for anything else. This never waits for CUDA."""
    kind = type(value)
    if issubclass(kind, Tensor):
        if not (has_values(value) and readable(value)) or value.numel() != 1:
            return None
        if value.is_complex() or value.layout != torch.strided:
            return None
        if transit.is_async(value):
            return derive(float, on_host(value.reshape(()).to(torch.float64, copy=True)))
        return float(value.item())
    if issubclass(kind, (np.ndarray, np.generic)):
        return float(value.item()) if value.size == 1 and value.dtype.kind in "biuf" else None
    if issubclass(kind, float) or (issubclass(kind, int) and abs(value) <= sys.float_info.max):
        return float(value)
    return None


def flattened(values: Mapping[Any, object], depth: int = _DEEPEST) -> dict[str, object]:
    """Return the values by name. Those of a nested dict are named as in `val.loss`."""
    found: dict[str, object] = {}
    for key, value in values.items():
        if not isinstance(key, (str, int)):
            continue
        if issubclass(type(value), dict) and depth > 1:
            inner = flattened(dict(dict.items(value)), depth - 1)  # type: ignore[arg-type]
            found |= {f"{key}.{name}": each for name, each in inner.items()}
        else:
            found[str(key)] = value
    return found


class _Call(NamedTuple):
    """Numbers that the script has given at one time."""

    numbers: Numbers
    source: str
    time: float
    is_for_next_training: bool


class ScriptMetrics:
    """Gives a number the step that is under way, or else the last one that was made.

    A step is under way from its forward pass on. We do not see that pass, but it shows in how many
    nodes autograd has made.
    """

    def __init__(self, router: RunRouter) -> None:
        self._router = router
        self.forget()

    def forget(self) -> None:
        self._waiting: deque[_Call] = deque(maxlen=_MOST_WAITING)  # For the next step.
        self._waiting_since: object = None  # These two are values of `_progress`.
        self._last_pass: object = None
        self._nodes_at_pass = torch_compat.nodes_made()
        self._nodes_in_a_pass = sys.maxsize  # The fewest so far.

    def add(self, values: Mapping[Any, object], source: str, loop: TrainingLoop) -> list[str]:
        """Record the scalars among `values`, and return the names of the others."""
        named = {name: v for name, v in flattened(values).items() if not loop.has_metric(name)}
        numbers = {name[:_LONGEST_NAME]: number(value) for name, value in named.items()}
        scalars = {name: value for name, value in numbers.items() if value is not None}
        if scalars and not loop.is_tuning:
            self._release()
            call = _Call(scalars, source, time.time(), self._router.awaits_new_training(loop))
            if call.is_for_next_training or self._step_is_under_way():
                self._wait(call)
            else:
                self._record(call)
        return [name for name in numbers if name not in scalars]

    def add_evaluation(self, numbers: Numbers, *, is_for_next_training: bool) -> None:
        """Record the results of an evaluation, which follows the last step whatever came since."""
        call = _Call(numbers, "variable", time.time(), is_for_next_training)
        self._release()
        if is_for_next_training:
            self._wait(call)
        else:
            self._record(call)

    def before_backward(self) -> None:
        if self._waiting:
            self._release()
        nodes = torch_compat.nodes_made()
        if self._nodes_at_pass < nodes < self._nodes_at_pass + self._nodes_in_a_pass:
            self._nodes_in_a_pass = nodes - self._nodes_at_pass
        self._nodes_at_pass = nodes
        self._last_pass = self._progress()

    def flush(self) -> None:
        """Record what waits for a step that may never come."""
        self._release()
        calls = list(self._waiting)
        self._waiting.clear()
        for call in calls:
            if call.is_for_next_training:
                self._waiting.append(call)
            else:
                self._record(call)

    def _progress(self) -> object:
        """Return a value that changes whenever a step has been recorded."""
        latest = self._router.latest
        return None if latest is None or not latest.steps else (id(latest), latest.steps)

    def _step_is_under_way(self) -> bool:
        if self._last_pass == self._progress():
            return True
        return 2 * (torch_compat.nodes_made() - self._nodes_at_pass) > self._nodes_in_a_pass

    def _wait(self, call: _Call) -> None:
        self._waiting.append(call)
        self._waiting_since = self._progress()

    def _release(self) -> None:
        if self._progress() not in (None, self._waiting_since):
            while self._waiting:
                self._record(self._waiting.popleft())

    def _record(self, call: _Call) -> None:
        stream = self._main_stream()
        if stream is None or stream.last_step is None:
            return
        name = stream.description.stream
        step = stream.last_step

        def as_record(*values: float) -> records.Logged:
            metrics = dict(zip(call.numbers, values, strict=True))
            if call.source == "variable":
                metrics = {key: value for key, value in metrics.items() if value not in _RESETS}
            return records.Logged(name, step, call.time, metrics, call.source)

        stream.queue.submit_between_steps(derive(as_record, *call.numbers.values()))

    def _main_stream(self) -> Stream | None:
        """Return the main one of the streams that are training, as a GAN's two are."""
        latest = self._router.latest_in_thread()
        run = None if latest is None else self._router.run_of.get(latest.queue)
        if latest is None or run is None or run not in self._router.open_runs:
            return None
        streams = [s for s in run.streams if s.last_tick > latest.created_at and not s.retired]
        if len(streams) < 2:
            return latest
        return streams[records.main_stream([stream.description for stream in streams])]
