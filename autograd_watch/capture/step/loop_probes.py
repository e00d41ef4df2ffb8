"""Decides when the probes that follow the data and the invariants of training are at work.

They work only near the start of each training, and keep only counts, means and standard deviations.
Each has its limits:

- A loader's samples are compared only if they are CPU tensors, and random augmentation hides an
  overlap.
- An unused loss is seen only if it comes from one of torch's loss functions.
- Dropout inside a fused recurrent layer is not seen.
- Only checkpoints that `torch.save` writes are looked at.
- A gradient that `.data` or `no_grad()` stops is noticed, but that operation is not named.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from autograd_watch.capture.core.call_tracer import CallListener, CallTracer
from autograd_watch.capture.core.patches import Patches
from autograd_watch.capture.params.readable import is_dense
from autograd_watch.capture.probes import graph
from autograd_watch.capture.probes.gradient_stops import GradientStops
from autograd_watch.capture.probes.invariants import checkpoints
from autograd_watch.capture.probes.invariants.checkpoints import SavedParameters
from autograd_watch.capture.probes.invariants.dropout import EvaluationDropout
from autograd_watch.capture.probes.invariants.saved_weights import WeightsOfForward
from autograd_watch.capture.probes.invariants.shared_weights import SharedWeights
from autograd_watch.capture.probes.invariants.unused_losses import UnusedLosses
from autograd_watch.capture.probes.loader_contents import LoaderContents
from autograd_watch.capture.run.events import Events
from autograd_watch.capture.step.silent_parameters import SilentParameters
from autograd_watch.capture.step.tracker import OptimizerTracker
from autograd_watch.capture.step.trackers import Trackers
from autograd_watch.measure import torch_compat
from autograd_watch.measure.torch_compat import LoaderState
from autograd_watch.process import source_lines
from autograd_watch.schema.evidence import CallsTraced, Evaluated, ParametersSaved

# Backward passes are counted from the start of a training.
_TRACED_PASSES = range(5, 9)
_LAST_PASS_FOR_A_LOSS = 20  # A traced loss that backward has not reached by then is unused.
_WHOLE_TRACES_NEEDED = 2
_EVENTS_IN_A_PASS = 100_000
_MOST_EVALUATIONS = 4  # That are traced, in one training.
_PASSES_FOR_SUSPECTS = 3  # Optimizers may take turns.
_MOST_OPTIMIZERS = 8
_MOST_SAVES = 32


class LoopProbes:
    """Is told of the loop's events, and passes each to the probes that are due."""

    def __init__(
        self, patches: Patches, trackers: Trackers, tracer: CallTracer, events: Events
    ) -> None:
        self.silent = SilentParameters(events)
        self._patches = patches
        self._trackers = trackers
        self._tracer = tracer
        self._events = events
        self._weights = WeightsOfForward(patches)
        self._stops = GradientStops(patches)
        self._dropout = EvaluationDropout(events.report)
        self._contents = LoaderContents(events.report)
        self._saved: WeakKeyDictionary[OptimizerTracker, SavedParameters] = WeakKeyDictionary()
        self.start_afresh()

    def start_afresh(self) -> None:
        self._tracer.stop_all()
        self._events.forget_early()
        self._contents.begin_training()
        self._losses = UnusedLosses()
        self._shared = SharedWeights()
        self._passes = 0
        self._is_tracing = False
        self._whole_traces = 0
        self._passes_for_suspects = 0
        self._evaluations = 0
        self._evaluated_at: int | None = None  # As a count of passes.
        self._saves = 0

    def optimizer_built(self) -> None:
        if self._passes >= _LAST_PASS_FOR_A_LOSS:  # An inner loop builds optimizers all the time.
            self.start_afresh()

    # Forward and backward.

    def before_backward(self, grad_fns: Sequence[graph.Node]) -> None:
        self._passes += 1
        if self._is_tracing:
            if self._tracer.stop(self._losses):  # It has not run out of events.
                self._whole_traces += 1
                if self._whole_traces == _WHOLE_TRACES_NEEDED:
                    self._events.report(CallsTraced())
            for listener in (self._weights, self._stops, self._dropout):
                self._tracer.stop(listener)
            if not torch_compat.compile_in_use():
                self._call(self._stops.part, self._stops.before_backward, grad_fns)

    def after_backward(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            self._call(self._weights.part, self._weights.after_backward, self._events.report)
            self._call(self._stops.part, self._stops.after_backward)
        if self._passes + 1 in _TRACED_PASSES:
            self._trace_forward()
        elif self._passes == _LAST_PASS_FOR_A_LOSS:
            self._call(self._losses.part, self._losses.conclude, self._events.report)
        self._events.report_early()
        self.silent.report()
        if self.silent.suspects or self._stops.suspects:
            self._trace_suspects()

    def _trace_forward(self) -> None:
        if self._trace(self._losses) and torch_compat.SHOWS_SAVED_TENSORS:
            self._trace(self._weights)

    def _trace_suspects(self) -> None:
        if self._stops.suspects is None or not self._passes_for_suspects:
            self._stops.suspects = self.silent.suspects
            self.silent.suspects = None
            self._passes_for_suspects = _PASSES_FOR_SUSPECTS
        self._passes_for_suspects -= 1
        suspects = self._stops.suspects
        if suspects is not None:
            self._is_tracing = True
            if not suspects.are_zero:
                self._trace(self._stops)

    # Loaders and evaluation.

    def fetched(self, iterator: Any, state: LoaderState, data: object, training: bool) -> None:
        if state.position == 0 or self._contents.is_reading:
            fetched = self._contents.fetched
            self._call(self._contents.part, fetched, iterator, state, data, self._passes)
        if state.position == 0 and (not training or self._evaluated_at == self._passes):
            self._tracer.stop(self._weights)  # No backward pass follows these forward passes.
            self._tracer.stop(self._losses)
            self._trace_evaluation(reads_loader=not training)
        elif training and self._passes + 1 in _TRACED_PASSES and self._evaluated_at != self._passes:
            self._trace_forward()  # Again, since loading may have used up the events.
        elif state.position == 2 and self._is_tracing:
            self._tracer.stop(self._dropout)

    def exhausted(self, iterator: Any) -> None:
        self._call(self._contents.part, self._contents.end, iterator, self._passes)
        self._tracer.stop(self._dropout)

    def on_eval_mode(self) -> None:
        if self._evaluated_at != self._passes:
            self._trace_evaluation(reads_loader=False)

    def _trace_evaluation(self, *, reads_loader: bool) -> None:
        if not self._passes:
            return
        if self._evaluated_at != self._passes:
            self._evaluated_at = self._passes
            self._evaluations += 1
            if self._evaluations == 1:
                self._events.report(Evaluated())
        if self._evaluations <= _MOST_EVALUATIONS:
            self._dropout.begin(reads_loader=reads_loader)
            self._trace(self._dropout)

    # The update, and saving.

    def after_update(self, tracker: OptimizerTracker) -> None:
        if 1 < len(self._trackers.by_optimizer) <= _MOST_OPTIMIZERS and not self._shared.is_done:
            self._call("check-updates-undone", self._follow_shared_weight, tracker)

    def _follow_shared_weight(self, tracker: OptimizerTracker) -> None:
        params = tracker.source.params
        others = [each.source.params for each in self._trackers.optimizers() if each is not tracker]
        shared = next(filter(None, (params.ids & other.ids for other in others)), None)
        if shared is None or not params.layout.is_direct:
            return
        weights = [t for t in params.layout.parameters() if id(t) in shared and t.requires_grad]
        weight = max(weights, key=lambda tensor: (tensor.numel(), id(tensor)), default=None)
        if weight is not None and is_dense(weight):
            report = partial(self._events.report_to, tracker.stream)
            self._shared.after_update((id(tracker), tracker.source.kind), weight, report)

    def before_save(self, contents: object) -> None:
        """`torch.save` has been given this object."""
        self._saves += 1
        if self._saves <= _MOST_SAVES or any(each.missing for each in self._saved.values()):
            self._call("check-checkpoint-incomplete", self._compare_with_trained, contents)

    def _compare_with_trained(self, contents: object) -> None:
        tensors = list(checkpoints.tensors_in(contents))
        for tracker in self._trackers.optimizers()[-_MOST_OPTIMIZERS:]:
            saved = self._saved.setdefault(tracker, SavedParameters())
            missing = saved.add(tensors, _trained_parameters(tracker))
            if missing is not None:
                found = ParametersSaved(missing)
                self._events.report_to(tracker.stream, found, source_lines.of_caller())

    def _trace(self, listener: CallListener) -> bool:
        if torch_compat.compile_in_use():
            return False
        self._is_tracing = True
        return self._tracer.start(listener, _EVENTS_IN_A_PASS)

    def _call(self, part: str, function: Any, *arguments: Any) -> None:
        self._patches.error_guard.call(part, function, *arguments)


def _trained_parameters(tracker: OptimizerTracker) -> dict[str, Tensor]:
    layout = tracker.source.params.layout
    if tracker.stream is None or not layout.is_direct:
        return {}
    positions = tracker.stream.positions()
    return {
        tracker.stream.description.names[positions[id(tensor)]]: tensor
        for tensor in layout.parameters()
        if tensor.requires_grad and id(tensor) in positions and is_dense(tensor)
    }
