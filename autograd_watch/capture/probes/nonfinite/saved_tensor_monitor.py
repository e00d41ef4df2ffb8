"""Evidence for a NaN's origin on a device that we do not wait for.

By the time that we hear of a NaN there, its graph is gone. So before each backward pass, the device
is asked for the peak of each saved tensor, and those are read later if the step was not finite.

A peak is the largest absolute value. We first start copying the loss to the host, and stop as soon
as it has arrived and is finite. So this work is only done while the device is still busy with the
forward pass. Which tensors to read is worked out once for each shape of graph: see `reading_plan`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from autograd_watch.capture.core.trace import NonFiniteTrace
from autograd_watch.capture.probes import graph
from autograd_watch.capture.probes.graph import Node
from autograd_watch.capture.probes.nonfinite import forward, outline
from autograd_watch.capture.probes.nonfinite.operations import Operation, reachable
from autograd_watch.capture.probes.nonfinite.outline import Outline, OutlineBuilder, never
from autograd_watch.capture.probes.nonfinite.reading_plan import Reading, ReadingPlan
from autograd_watch.measure import torch_compat
from autograd_watch.measure.backends import cuda
from autograd_watch.measure.pending import Later, derive
from autograd_watch.measure.transit import AsyncScalar
from autograd_watch.schema.records import UP_TO

BUDGET = 1 << 26
"""How many values are read for one pass: the data first, and then the smallest tensors."""

_THOROUGH_PASSES = 200  # This many passes have no budget, once the budget has hidden an origin.
_MOST_IN_A_ROW = 8  # After this many non-finite passes in a row, tracing more would show nothing.
_MOST_PLANS = 8  # How many are kept.
# The first plans are finished even if the loss arrives meanwhile, since later passes will use them.
# A process that needs more has graphs that keep changing.
_PLANS_ALWAYS_FINISHED = 8


@dataclass(frozen=True)
class PassEvidence:
    """What a backward pass whose loss was not finite has shown."""

    trace: NonFiniteTrace
    nonfinite_weights: list[Tensor]


@dataclass(frozen=True)
class MonitoredPass:
    """What was noted before one backward pass. It is a `LateEvidence`."""

    outline: Outline | None
    is_own: bool  # Whether the outline is this pass's, and not that of a recent one.
    figures: Later[PassEvidence | None] = None
    loss_is_nonfinite: bool = False  # As far as is known before backward.


class SavedTensorMonitor:
    """Records the peak of each tensor that is saved for backward. A process has one."""

    def __init__(self) -> None:
        self._plans: dict[object, ReadingPlan] = {}  # By their graph's fingerprint, and budget.
        self._plans_begun = 0
        self._latest_outline: Outline | None = None
        self._thorough_passes_left = 0
        self._nonfinite_in_a_row = 0

    def before_backward(
        self,
        roots: Sequence[Tensor],
        grad_fns: list[Node],
        loss: Tensor,
        scaled: bool,
        wants_outline: bool,
    ) -> MonitoredPass:
        """Ask the device for the peaks, unless the loss turns out to be finite first.

        With `wants_outline`, the graph's shape is noted even then.
        """
        async_loss = AsyncScalar(loss)

        def is_needless() -> bool:
            value = async_loss.value()
            if value is None:
                return False
            return math.isfinite(value) or self._nonfinite_in_a_row >= _MOST_IN_A_ROW

        reading = None
        if torch_compat.SHOWS_SAVED_TENSORS:
            if not self._is_thorough(async_loss):
                reading = self.read(roots, grad_fns, BUDGET, is_needless)
            if self._is_thorough(async_loss):  # Asked again, since the loss may have arrived.
                reading = self.read(roots, grad_fns, math.inf, is_needless)
        own = None if reading is None else reading.outline
        if own is None and (wants_outline or not is_needless()):
            own = outline.of(grad_fns)
        self._latest_outline = own or self._latest_outline
        figures = None
        if reading is not None and not is_needless():
            self._thorough_passes_left = max(0, self._thorough_passes_left - 1)
            judge = partial(self._judge, reading.outline, reading.places, scaled)
            figures = derive(judge, cuda.peaks(reading.tensors))
        has_failed = _is_known_nonfinite(async_loss)
        self._nonfinite_in_a_row = self._nonfinite_in_a_row + 1 if has_failed else 0
        return MonitoredPass(self._latest_outline, own is not None, figures, has_failed)

    def _is_thorough(self, loss: AsyncScalar) -> bool:
        """Return whether this pass is to be read in full, with no budget."""
        return self._thorough_passes_left > 0 or _is_known_nonfinite(loss)

    def read(
        self,
        roots: Sequence[Tensor],
        grad_fns: list[Node],
        budget: float,
        give_up: Callable[[], bool],
    ) -> Reading | None:
        """Find the tensors to read in a graph. Return None if `give_up` cut that short."""
        walked = graph.fingerprint(grad_fns, give_up)
        if walked is None:
            return None
        nodes, fingerprint = walked
        key = fingerprint, budget, len(roots)
        reading = self._plans[key].follow(nodes, roots) if key in self._plans else None
        if reading is not None:
            return reading
        self._plans_begun += 1
        if self._plans_begun <= _PLANS_ALWAYS_FINISHED:
            give_up = never
        builder = OutlineBuilder(grad_fns)
        if not (builder.add_nodes(give_up) and builder.add_values(roots, give_up)) or give_up():
            return None
        self._plans[key] = plan = ReadingPlan(builder, nodes, budget)
        if len(self._plans) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan.reading(builder)

    def _judge(
        self, shape: Outline, places: list[int | None], scaled: bool, peaks: list[float]
    ) -> PassEvidence | None:
        """Trace the origin once the peaks have arrived. Return None if the loss was finite."""
        roots = shape.operations([None if at is None else peaks[at] for at in places])
        if not any(value.worst() for root in roots for value in root.outputs):
            return None
        trace = forward.follow(roots, scaled=scaled)
        if trace.relation == UP_TO and not self._thorough_passes_left:
            self._thorough_passes_left = _THOROUGH_PASSES
        return PassEvidence(trace, _nonfinite_weights(roots))


def _is_known_nonfinite(loss: AsyncScalar) -> bool:
    value = loss.value()
    return value is not None and not math.isfinite(value)


def _nonfinite_weights(roots: list[Operation]) -> list[Tensor]:
    values = (value for each in reachable(roots) for value in each.inputs.values())
    return [value.parameter for value in values if value.parameter is not None and value.worst()]
