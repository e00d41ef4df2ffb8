"""Reads the figures that a plain loop keeps in variables such as `val_loss`.

An evaluation begins with `model.eval()`, or with a batch that is fetched without gradients. It
ends when training goes on or is over. Its figures are the variables with a fitting name that were
assigned in between. Those of a function are read as it returns.

A zero or an infinity is taken for a reset, and left out. A function's variables are not read if it
runs twice between two steps, while a profiler is on, or on Python 3.10. Before Python 3.13, they
are not read if it calls `locals()` either.
"""

import itertools
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from autograd_watch.capture.core.call_tracer import CallTracer
from autograd_watch.capture.core.loop import PLAIN_LOOP
from autograd_watch.capture.run.router import RunRouter
from autograd_watch.capture.script.metrics import Numbers, ScriptMetrics, number
from autograd_watch.capture.script.returns import ReturnHook
from autograd_watch.measure.torch_compat import version
from autograd_watch.process import variables
from autograd_watch.schema import metrics

PART = "evaluations"

_MOST_KEYS = 32  # A larger dict holds data, and not a few figures.
_MOST_HOOKS = 16  # In one evaluation. The script may go on to serve the model.
_FEW_STEPS = 20
_LONGEST_PAUSE = 64  # Steps.


class _Figure(NamedTuple):
    """A value with a fitting name. Of a list, it is the last item."""

    value: Any
    length: int | None = None  # Of that list.

    @property
    def mark(self) -> "_Mark":
        if isinstance(self.value, Tensor):
            edits = 0 if self.value.is_inference() else version(self.value)
            return _Mark((id(self.value), edits), self.length, None)
        return _Mark((id(self.value), 0), self.length, self.value)


class _Mark(NamedTuple):
    """Shows whether a variable is assigned. It keeps no tensor alive."""

    identity: tuple[int, int]  # The value's id, and a tensor's version.
    length: int | None
    number: object  # This is kept so that no other number can get its id.


@dataclass
class _Evaluation:
    """An evaluation that is under way. A scope is a function's code, or the id of some globals."""

    is_for_next_training: bool
    thread: threading.Thread
    watches_loop: bool  # Whether the function with the training loop is read if it returns.
    scopes: set[object] = field(default_factory=set)  # Those whose variables are in `before`.
    before: dict[tuple[object, str], _Mark] = field(default_factory=dict)  # By scope and name.
    modules: dict[int, tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)
    returned: dict[CodeType, Numbers] = field(default_factory=dict)
    hooks: int = 0


class Evaluations:
    """Is told of the signs that an evaluation has begun or ended, and records its figures."""

    def __init__(
        self, tracer: CallTracer, router: RunRouter, script_metrics: ScriptMetrics
    ) -> None:
        self.current: _Evaluation | None = None
        self._router = router
        self._metrics = script_metrics
        self._hook = ReturnHook(tracer, PART, self._on_return)
        self._training_code: set[CodeType] = set()  # The functions around the last training pass.
        self._last_ended = -_FEW_STEPS  # As a count of steps.
        self._pause = 0  # Steps in which `eval()` is passed over, since it has led to nothing.

    def on_eval_mode(self) -> None:
        """Some loops call `eval()` at every step, to act or to train another model."""
        if self._router.steps >= self._last_ended + self._pause:
            self._watch_returns(self._begin())

    def on_batch_without_gradients(self) -> None:
        self._begin()
        self._hook.remove()  # It would slow the evaluation down.

    def on_last_batch(self) -> None:
        if self.current is not None:
            self._watch_returns(self.current)

    def end(self, in_training: bool) -> None:
        """Record the evaluation's figures. Where two functions use one name, the outer one wins."""
        evaluation = self.current
        if evaluation is None:
            return
        if in_training and evaluation.thread is not threading.current_thread():
            return
        self.forget()
        stack = list(variables.script_frames(sys._getframe()))
        found: Numbers = {}
        for numbers in evaluation.returned.values():
            found |= numbers
        for frame in filter(variables.is_function, stack):
            values = variables.of(frame)
            if frame.f_code in evaluation.scopes:
                found |= _assigned(evaluation, frame.f_code, frame.f_code, values)
        for key, (code, values) in evaluation.modules.items():
            found |= _assigned(evaluation, key, code, dict(values))
        if found:
            self._metrics.add_evaluation(
                found, is_for_next_training=evaluation.is_for_next_training
            )
        if in_training:
            self._training_code = {frame.f_code for frame in stack}
        came_at_once = self._router.steps <= self._last_ended + self._pause + 1
        is_needless = came_at_once and not found
        self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE) if is_needless else 0
        self._last_ended = self._router.steps

    def interrupt(self) -> None:
        """The script has been cut short, so a variable may hold only part of a sum."""
        if self.current is not None:
            self.current.scopes.clear()
            self.current.modules.clear()

    def forget(self) -> None:
        self.current = None
        self._hook.remove()

    def _begin(self) -> _Evaluation:
        if self.current is None:
            self.current = _Evaluation(
                self._router.awaits_new_training(PLAIN_LOOP),
                threading.current_thread(),
                watches_loop=self._router.steps >= self._last_ended + _FEW_STEPS,
            )
        for frame in variables.script_frames(sys._getframe()):
            _note_scope(self.current, frame)
        return self.current

    def _watch_returns(self, evaluation: _Evaluation) -> None:
        """Have the running functions read as they return.

        The function that holds the training loop may not return at all. The hook then slows the
        next forward pass down, so that function is included only if evaluations are far apart.
        """
        evaluation.hooks += 1
        if evaluation.hooks > _MOST_HOOKS or evaluation.thread is not threading.current_thread():
            return
        functions = filter(variables.is_function, variables.script_frames(sys._getframe()))
        codes = {frame.f_code for frame in functions if _has_fitting_variable(frame.f_code)}
        self._hook.install(codes if evaluation.watches_loop else codes - self._training_code)

    def _on_return(self, frame: FrameType) -> None:
        """A function that returns twice has evaluated on two sets, and we cannot tell which."""
        if self.current is not None and variables.is_returning_normally(frame):
            code = frame.f_code
            numbers = _assigned(self.current, code, code, variables.of(frame, is_returning=True))
            self.current.returned[code] = {} if code in self.current.returned else numbers


def _note_scope(evaluation: _Evaluation, frame: FrameType) -> None:
    """Note the values that a frame's variables had before the evaluation, once."""
    scope: object = frame.f_code
    if not variables.is_function(frame):
        scope = id(frame.f_globals)
        evaluation.modules[id(frame.f_globals)] = frame.f_code, frame.f_globals
    if scope not in evaluation.scopes:
        evaluation.scopes.add(scope)
        for name, figure in _figures(variables.of(frame), frame.f_code):
            evaluation.before[scope, name] = figure.mark


def _assigned(
    evaluation: _Evaluation, scope: object, code: CodeType, values: Mapping[str, object]
) -> Numbers:
    """Return the figures among a scope's variables that the evaluation has assigned."""
    found: Numbers = {}
    for name, figure in _figures(values, code):
        before = evaluation.before.get((scope, name))
        now = figure.mark
        if before is not None and (before.identity, before.length) == (now.identity, now.length):
            continue
        # A list with a figure for each evaluation has grown by one. Others have one for each batch.
        length_before = 0 if before is None else before.length or 0
        if figure.length not in (None, length_before + 1):
            continue
        value = number(figure.value)
        if value is not None:
            found[name] = value
    return found


def _figures(values: Mapping[str, object], code: CodeType) -> Iterator[tuple[str, _Figure]]:
    """Yield the scalars that are named like evaluation figures, in variables and in small dicts."""
    for name, value in _named_values(values):
        is_list = type(value) is list
        last = value[-1] if is_list and value else value
        fits = _is_float(last) and metrics.is_evaluation(name)
        # In `for key, val in ...`, that name stands for "value".
        if fits and name not in variables.loop_variables(code):
            yield name, _Figure(last, len(value) if is_list else None)


def _named_values(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if type(name) is not str or name.startswith("_"):
            continue
        yield name, value
        if issubclass(type(value), dict) and dict.__len__(value) <= _MOST_KEYS:
            for key, item in list(dict.items(value)):
                if type(key) is str and metrics.is_name_of_a_figure(key):
                    yield f"{name}.{key}", item


def _is_float(value: Any) -> bool:
    if type(value) is Tensor:
        return value.is_floating_point() and not value.dim()
    return issubclass(type(value), (float, np.floating))


def _has_fitting_variable(code: CodeType) -> bool:
    return any(map(metrics.has_known_word, itertools.chain(code.co_varnames, code.co_cellvars)))
