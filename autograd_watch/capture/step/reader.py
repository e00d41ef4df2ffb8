"""The one read of a step's gradients, and the probes that use its result."""

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from torch import Tensor

from autograd_watch.capture.core.loop import TrainingLoop
from autograd_watch.capture.core.step_data import Finiteness, GradData
from autograd_watch.capture.params.layouts import Layout
from autograd_watch.capture.params.param_set import ParamSource
from autograd_watch.capture.probes.edits import EditProbe
from autograd_watch.capture.probes.nonfinite.tracer import NonFiniteTracer
from autograd_watch.capture.probes.probes import Probes
from autograd_watch.capture.probes.spent_graph import SpentGraph
from autograd_watch.capture.run.stream import StepPosition
from autograd_watch.capture.step import measuring
from autograd_watch.capture.step.loss import LossAccumulator
from autograd_watch.core.errors import ErrorGuard

FULL_TRIES = 8
"""How many snapshots are taken for an optimizer before it has been seen to step."""

Depth = Literal["nothing", "norms", "snapshot"]
"""The most that is read for a step that may never come."""


class Reading(NamedTuple):
    """Says which gradients to read, and for which step."""

    layout: Layout
    place: StepPosition | None  # None if the step would begin a stream.
    loop: TrainingLoop
    depth: Depth = "snapshot"
    versions_changed: bool = False  # Since backward left the gradients.


class GradientReader:
    """Reads one optimizer's gradients. Between steps it keeps only what its probes have learnt."""

    def __init__(self, source: ParamSource, owned: Callable[[], Collection[int]]) -> None:
        """`owned` returns the ids of the parameters of every live optimizer."""
        self.probes = Probes(source.params, owned)
        self.tracer = NonFiniteTracer()
        self.edits = EditProbe()
        self._source = source

    @property
    def needs_only_norms(self) -> bool:
        """Whether no probe is following anything up from step to step."""
        return not (self.probes.is_following_a_layer or self.tracer.in_streak or self.edits.hidden)

    def measure(
        self,
        data: GradData,
        reading: Reading,
        losses: LossAccumulator,
        graph: SpentGraph | None,
        guard: ErrorGuard,
    ) -> dict[int, Tensor]:
        """Fill in `data`, and return the gradients that were read, by slot."""
        params = self._source.params
        backend = params.backend
        place = reading.place
        data.loss = measuring.fetch_loss(losses.total, backend)
        data.loss_scale = measuring.fetch(losses.scale, backend)
        data.loss_was_half = losses.any_half
        data.passes = losses.passes
        data.monitored_passes = losses.monitored_passes
        data.is_snapshot = reading.depth == "snapshot" and (place is None or place.snapshot_due)

        found = reading.layout.grads()
        grads = found.by_slot
        measuring.read_grads(data, found, backend, losses.divisor, guard)
        changed = reading.versions_changed
        if changed or self.edits.hidden or self.edits.after_pass is not None:
            guard.call("edits", self.edits.compare, data, grads, backend, losses.divisor, changed)

        verdict = data.judge(losses.trace)
        if verdict is Finiteness.FINITE or verdict is None:
            if data.stats or self.probes.is_following_a_layer:
                number = place.number if place else reading.loop.step() or 0
                details = None if graph is None else graph.details
                guard.call("clues", self.probes.check, number, params, grads, data, details, guard)
            return grads
        if place and not data.is_snapshot and verdict not in place.stream.schedule.verdicts_seen:
            data.is_snapshot = True
            data.stats = measuring.describe(grads, backend, losses.divisor, guard)
        if verdict is Finiteness.FAULT and self.tracer.wanted():
            trace = self.tracer.before_update
            data.trace = guard.call("origins", trace, params.layout, data, losses.trace, graph)
        return grads
