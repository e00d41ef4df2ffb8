"""Splits the loss of some backward passes into its weighted terms, named as in the script.

A dict's key could be training data, so it names a term only if it is written in the code or is
named like a loss. On a torch that hides its saved tensors, a term's weight stays inside its value.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from autograd_watch.capture.core.patches import Patches
from autograd_watch.capture.core.step_data import PassTerm
from autograd_watch.capture.inspection.ops import LiveOp, Ops
from autograd_watch.capture.probes import graph
from autograd_watch.capture.run.router import RunRouter
from autograd_watch.capture.script import operands
from autograd_watch.capture.script.operands import Note, OperandTracer
from autograd_watch.checks.loss_terms import linear_parts
from autograd_watch.checks.operations import RESHAPING
from autograd_watch.measure import transit
from autograd_watch.measure.tensors import Number
from autograd_watch.process import variables

_RECENT_STEPS = 64  # Of any stream. One that has not stepped in so many is no longer training.
_PASSES_BEFORE_FIRST_STEP = 256  # A script may call backward and never step.
_MOST_PARTS = 4_000
_ROUNDINGS = 8  # How many rounding errors the sum of the terms may differ by.


class _Part(NamedTuple):
    """An operation whose mean, times `weight`, is part of the loss."""

    op: LiveOp
    weight: Number
    is_in_sum: bool = False  # Otherwise it is still the whole loss, perhaps scaled.
    # The last part with a note on the way here, since the last sum. It stands for the same term.
    last_noted: "_Part | None" = None


class TermSampler:
    """Decides on which passes the operands are traced, and gives those passes' terms."""

    def __init__(self, patches: Patches, router: RunRouter) -> None:
        self.tracer = OperandTracer(patches)
        self._router = router
        self._passes = 0

    def after_backward(self) -> None:
        """Trace the next pass if it may belong to a step that wants its terms."""
        self._passes += 1
        latest = self._router.latest
        run = None if latest is None else self._router.run_of.get(latest.queue)
        if latest is None or run is None:
            if self._passes <= _PASSES_BEFORE_FIRST_STEP:
                self.tracer.start()
            return
        for stream in run.streams[-_RECENT_STEPS:]:
            if stream.last_tick > latest.last_tick - _RECENT_STEPS and stream.wants_terms_soon():
                self.tracer.start()

    def of_loss(self, grad_fns: Sequence[graph.Node]) -> tuple[PassTerm, ...]:
        """Return the terms of a loss whose pass was traced. There are none unless it is a sum."""
        if len(grad_fns) != 1:
            return ()
        ops = Ops()
        try:
            parts = list(_split(ops[grad_fns[0]]))
            if len(parts) < 2:
                return ()
            if any(operands.note_on(part.op.node) is None for part in parts):
                for frame in variables.script_frames(sys._getframe()):
                    operands.note_variables(frame)
                parts = list(_split(ops[grad_fns[0]]))
            return _named(parts)
        finally:
            ops.release()


def _split(loss: LiveOp) -> Iterator[_Part]:
    """Yield the terms, from left to right. A term is not split further once it has a name."""
    waiting = [_Part(loss, 1.0)]
    for _ in range(_MOST_PARTS):
        if not waiting:
            return
        part = waiting.pop()
        note = operands.note_on(part.op.node)
        is_named = part.is_in_sum and note is not None and note.name is not None
        inner = None if is_named else _parts_of(part.op)
        if inner is None:
            # Inside `x.mean()` we have no value for `x`, but we may have one for the mean.
            yield part if note is not None else part.last_noted or part
            continue
        is_sum = len(inner) > 1 or part.op.name in ("add", "sub")
        last_noted = part.last_noted if note is None else part
        for op, factor in reversed(inner):
            weight = _product(part.weight, factor)
            waiting.append(
                _Part(op, weight, part.is_in_sum or len(inner) > 1, None if is_sum else last_noted)
            )


def _parts_of(op: LiveOp) -> list[tuple[LiveOp, Number]] | None:
    """Return the operands and factors, if the mean of `op` is a weighted sum of their means."""
    shapes = [op.operand_shape(index) for index in range(len(op.operands))]
    if any(len(shape) > 1 for shape in [op.shape, *shapes]) or op.is_leaf:
        return None
    if any(parent.is_leaf for parent in op.parents):
        return None
    if op.name in ("add", "sub") and len(op.parents) == 1 and math.prod(op.shape) > 1:
        return None  # As in `output - target`, the other operand is no constant term of the loss.
    if op.name in RESHAPING - {"expand"} and math.prod(op.shape) != math.prod(shapes[0]):
        return None  # It picks some of the values.
    if op.name == "stack":
        return [(parent, 1 / len(op.operands)) for parent in op.parents]
    parts = linear_parts(op)
    if parts is None:
        return None
    count = math.prod(shapes[0]) if op.name == "sum" else 1
    return [(part.op, _product(part.weight, count)) for part in parts]  # type: ignore[misc]


def _product(first: Number, second: Number) -> Number:
    """Multiply in float64 where that needs no device."""
    return _plain(first) * _plain(second)


def _plain(value: Number) -> Number:
    return transit.copy_of(value) if isinstance(value, Tensor) else value


def _named(parts: Sequence[_Part]) -> tuple[PassTerm, ...]:
    """Return the parts whose values are known. Those that a loop has made share their name."""
    names: dict[tuple[str, object], str] = {}
    counts: Counter[str] = Counter()
    terms = []
    for part in parts:
        note = operands.note_on(part.op.node)
        if note is None:
            continue
        name = note.name or f"{part.op.name} at {note.line}"
        key = name, _use(note)
        if key not in names:
            counts[name] += 1
            names[key] = name if counts[name] == 1 else f"{name} no. {counts[name]}"
        terms.append(PassTerm(names[key], part.weight, note.mean, _ROUNDINGS * note.rounding))
    return tuple(terms)


def _use(note: Note) -> object:
    """Return what tells apart two terms that would have one name."""
    return note.use if note.name is None else None
