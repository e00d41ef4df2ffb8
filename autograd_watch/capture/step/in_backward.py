"""Records optimizers that step during backward, one for each parameter, as a single step."""

import math
from typing import NamedTuple

from torch import Tensor

from autograd_watch.capture.core.loop import TrainingLoop
from autograd_watch.capture.core.step_data import BySlot, Finiteness, GradData, StepData
from autograd_watch.capture.params.param_set import ParamSource
from autograd_watch.capture.step import measuring
from autograd_watch.capture.step.loss import Loss
from autograd_watch.capture.step.tracker import OpenStep
from autograd_watch.capture.step.trackers import Trackers
from autograd_watch.measure.pending import known


class _Part(NamedTuple):
    """What was read of one optimizer just before its update. Its slots are that optimizer's."""

    parameters: list[Tensor]
    data: StepData
    samples: measuring.Samples


class InBackwardUpdates:
    """Gathers the updates of one backward pass. Each gradient is gone by the time the pass ends."""

    def __init__(self, first: ParamSource, trackers: Trackers, loss: Loss, loop: TrainingLoop):
        """`first` is the first optimizer to step. It gives the step's kind and learning rate."""
        self._loss = loss
        self._loop = loop
        self._optimizer_count = len(trackers.by_optimizer)  # They share one budget for samples.
        self._lr = first.rates()[0]
        parameters = first.params.layout.parameters()
        self.tracker = tracker = trackers.for_tensors(parameters, first.kind, first.created_at)
        place = trackers.context.router.find(tracker.source, tracker.stream, loop)
        self._is_snapshot = place is None or place.snapshot_due
        self._parts: list[_Part] = []

    def add(self, source: ParamSource) -> None:
        """Read the gradients of an optimizer that is about to step, and its weights if due."""
        params = source.params
        error_guard = self.tracker.error_guard
        data = StepData(GradData(is_snapshot=self._is_snapshot))
        loss_scale = 1.0 if self._loss.scale is None else self._loss.scale
        grads = params.layout.grads()
        error_guard.call(
            "steps",
            measuring.read_grads,
            data.grads,
            grads,
            params.backend,
            loss_scale,
            error_guard,
        )
        samples = {}
        if self._is_snapshot:
            samples = measuring.read_weights(data, params, error_guard, self._optimizer_count)
        self._parts.append(_Part(params.layout.parameters(), data, samples))

    def record(self) -> None:
        """Join the parts into one step and record it, now that the backward pass has ended."""
        tracker = self.tracker
        tracker.source.add(tensor for part in self._parts for tensor in part.parameters)
        tracker.losses.add(self._loss)
        step = tracker.expect_step(self._loop, "nothing", certain=True)
        slot_of = {id(t): slot for slot, t in enumerate(step.params.layout.tensors.get())}
        parts = []  # Each part's data, after the slots that its tensors have in the whole step.
        for part in self._parts:
            slots = [slot_of[id(tensor)] for tensor in part.parameters]
            parts.append((slots, part.data))
            step.samples |= {slots[own]: sample for own, sample in part.samples.items()}
        step.data.lr = self._lr
        grads = step.data.grads = self._join_grads(parts, step)
        if self._is_snapshot:
            weights = [(slots, data.snapshots.get("weight")) for slots, data in parts]
            step.data.snapshots["weight"] = BySlot.joined(weights)
        wants_origin = grads.judge() is Finiteness.FAULT and tracker.reader.tracer.wanted()
        if wants_origin and not math.isfinite(known(grads.loss) or 0.0):
            grads.trace = self._loss.trace
        tracker.after_step(step)

    def _join_grads(self, parts: list[tuple[list[int], StepData]], step: OpenStep) -> GradData:
        grads = GradData(measuring.fetch_loss(self.tracker.losses.total, step.params.backend))
        grads.passes = 1
        grads.monitored_passes = self._loss.monitored_passes
        grads.complete = all(data.grads.complete for _, data in parts)
        if grads.complete:
            grads.norms = BySlot.joined([(slots, data.grads.norms) for slots, data in parts])
        grads.absent = [slots[own] for slots, data in parts for own in data.grads.absent]
        grads.caveats = tuple({caveat for _, data in parts for caveat in data.grads.caveats})
        if self._is_snapshot:
            grads.is_snapshot = True
            grads.stats = BySlot.joined([(slots, data.grads.stats) for slots, data in parts])
        return grads
