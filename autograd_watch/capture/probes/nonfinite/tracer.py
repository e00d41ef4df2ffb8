"""Decides when to look for an origin, and which kind to look for."""

import math
from collections.abc import Sequence

from torch import Tensor

from autograd_watch.capture.core.step_data import GradData, StepData, Verdict
from autograd_watch.capture.core.tensor_ref import WeakTensors
from autograd_watch.capture.core.trace import NonFiniteTrace
from autograd_watch.capture.params.layouts import Layout
from autograd_watch.capture.probes.graph import Node
from autograd_watch.capture.probes.nonfinite import backward
from autograd_watch.measure import nonfinite
from autograd_watch.measure.backends import cpu
from autograd_watch.measure.pending import known

_ALWAYS_TRACED = 16


class NonFiniteTracer:
    """One optimizer's. Only the first of a row of non-finite steps is traced."""

    def __init__(self) -> None:
        self.in_a_row = False
        self._rows = 0
        # The ids of weights that are known to hold NaN or Inf. Some do by design, from the start.
        self._excused: set[int] | None = None

    def wanted(self) -> bool:
        """A fault that keeps coming back is traced ever less often."""
        return not self.in_a_row and (self._rows < _ALWAYS_TRACED or self._rows.bit_count() == 1)

    def before_update(
        self,
        layout: Layout,
        data: GradData,
        forward: NonFiniteTrace | None,
        grad_fns: Sequence[Node],
    ) -> NonFiniteTrace | None:
        """For a faulty step. It has to be now: clipping spreads a NaN to every gradient."""
        weights = {} if self._excused is None else self._newly_nonfinite(layout)
        if weights:
            return _of_update(layout, weights, observed=False)
        if not math.isfinite(known(data.loss) or 0.0):
            return forward or NonFiniteTrace("forward")
        if forward is not None and not forward.may_be_a_mask:
            return forward
        tensors, norms = layout.tensors.get(), {} if data.norms is None else data.norms.as_dict()
        pairs = [(tensors[slot], norm) for slot, norm in norms.items()]
        affected = [tensor for tensor, norm in pairs if tensor is not None and math.isnan(norm)]
        sound = [tensor for tensor, norm in pairs if tensor is not None and norm > 0]
        return backward.trace(grad_fns, affected, sound) if affected else None

    def after_update(self, layout: Layout, step: StepData, fragile: bool) -> NonFiniteTrace | None:
        """Reading the weights after each step would double our cost. So they are read at
        snapshots, and where an update is likely to break; otherwise the next step shows it.
        """
        before = step.snapshots["weight"].as_dict() if "weight" in step.snapshots else {}
        held = {slot for slot, stats in before.items() if not stats.finite}
        if self._excused is None:
            tensors = layout.tensors.get()
            self._excused = {id(tensors[slot]) for slot in held}
        faulty, found = step.grads.verdict is Verdict.FAULT, None
        weights = self._newly_nonfinite(layout) if not faulty and (before or fragile) else {}
        if weights:
            found = _of_update(layout, weights, observed=held.isdisjoint(weights))
        self._rows += faulty and not self.in_a_row
        self.in_a_row = faulty or found is not None
        return found

    def _newly_nonfinite(self, layout: Layout) -> dict[int, Tensor]:
        weights, tensors = layout.weights(), layout.tensors.get()
        norms = zip(weights, cpu.norms(list(weights.values())), strict=True)
        slots = [slot for slot, norm in norms if math.isnan(norm)]
        excused, self._excused = self._excused or (), {id(tensors[slot]) for slot in slots}
        return {slot: weights[slot] for slot in slots if id(tensors[slot]) not in excused}


def _of_update(layout: Layout, weights: dict[int, Tensor], *, observed: bool) -> NonFiniteTrace:
    """If it was not observed, it happened in the step before."""
    tensors, first = layout.tensors.get(), next(iter(weights))

    return NonFiniteTrace(
        "update",
        observed,
        parameters=WeakTensors(tensors[slot] for slot in weights),
        tensor="weights",
        elements=nonfinite.elements(weights[first]) if not layout.is_sharded else None,
        earlier=not observed,
    )
