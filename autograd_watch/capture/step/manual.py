"""Records training with no optimizer, as in `p.data.add_(p.grad, alpha=-lr)`.

Gradients are read straight after backward. At the next backward, the weights show whether an
update was made. A script that only wants gradients, for a saliency map say, records nothing.

Such updates are missed if an optimizer holds or has trained the same parameters, or if each update
makes new tensors in place of the old.
"""

import math
import weakref

from torch import Tensor
from torch.nn import Parameter

from autograd_watch.capture.core.loop import TrainingLoop
from autograd_watch.capture.core.tensor_ref import WeakTensors
from autograd_watch.capture.params import layouts
from autograd_watch.capture.params.names import in_a_model
from autograd_watch.capture.params.readable import has_values, readable
from autograd_watch.capture.probes import graph
from autograd_watch.capture.probes.edits import EDITED
from autograd_watch.capture.probes.spent_graph import LiveGraph
from autograd_watch.capture.run.stream import tick
from autograd_watch.capture.step.clipping import Clip
from autograd_watch.capture.step.loss import Loss
from autograd_watch.capture.step.reader import FULL_TRIES, Depth
from autograd_watch.capture.step.tracker import OpenStep, OptimizerTracker
from autograd_watch.capture.step.trackers import Trackers
from autograd_watch.measure.updates import UpdateDetector

KIND = "by hand"
"""What a stream has in place of its optimizer's name."""

_PASSES_ALWAYS_READ = 32  # After so many with no sign of training, only every `_STRIDE`th is read.
_STRIDE = 17  # A prime, so that it still meets the end of any usual gradient accumulation window.


class ManualUpdates:
    """Follows one thread's backward passes that reach no optimizer, and detects their updates."""

    def __init__(self, trackers: Trackers) -> None:
        self.latest: OptimizerTracker | None = None  # The tracker of the last such pass.
        self.leaves = WeakTensors()  # Of the last pass, if it reached no optimizer.
        self._trackers = trackers
        self._step: OpenStep | None = None  # It is recorded if the weights turn out to move.
        self._detectors: dict[int, UpdateDetector] = {}  # By slot.
        self._tries: weakref.WeakKeyDictionary[OptimizerTracker, int] = weakref.WeakKeyDictionary()
        self._rate = 0.0  # The learning rate, as estimated from the last update that showed.
        self._has_last_pass = False  # Whether the thread's last pass was given to `latest`.
        self._scaled = False  # Whether that pass's gradients still carry a loss scale.
        self._clipped = False  # Whether they have been clipped.

    @property
    def was_clipped(self) -> bool:
        return self._clipped

    def before_backward(self) -> None:
        self.record_pending()
        if self.leaves.refs:
            self.leaves = WeakTensors()
        self._has_last_pass = self._scaled = self._clipped = False
        if self.latest is not None:
            self.latest.before_backward()

    def after_backward(self, live: LiveGraph, loss: Loss, loop: TrainingLoop) -> None:
        """Read the gradients of a pass that reached no optimizer, in case an update follows."""
        leaves = list(filter(has_values, layouts.with_grads(graph.leaves(live.grad_fns))))
        self.leaves = WeakTensors(leaves)
        # An input that takes a gradient beside a model's parameters is not being trained.
        tensors: list[Tensor] = [leaf for leaf in leaves if isinstance(leaf, Parameter)]
        # Nor is one that is perturbed to make the first batch for a model's optimizer.
        if not tensors and not any(map(in_a_model, self._trackers.yet_to_step(tick()))):
            tensors = leaves
        if not tensors or loop.is_tuning:
            return
        self.latest = tracker = self._trackers.for_tensors(tensors, KIND, tick())
        self._has_last_pass = True
        self._scaled = loss.scale is not None
        place = self._trackers.context.router.find(tracker.source, tracker.stream, loop)
        tries = self._tries[tracker] = self._tries.get(tracker, 0) + 1
        training = tracker.stream is not None
        layout = tracker.source.params.layout
        had_an_optimizer = place is not None and place.stream.description.optimizer != KIND
        is_passed_over = not training and tries > _PASSES_ALWAYS_READ and tries % _STRIDE != 0
        if had_an_optimizer or is_passed_over or not all(map(readable, tensors)):
            tracker.discard()
            return
        tracker.on_backward(loss, layout.grad_versions(), live, loop)
        depth: Depth = "snapshot" if training or tries <= FULL_TRIES else "norms"
        self._step = tracker.expect_step(loop, depth, certain=training)
        weights = layout.weights()
        grads = layout.grads().by_slot
        reached = set(map(id, tensors))
        slots = [slot for slot in grads if id(weights.get(slot)) in reached]
        self._detectors = {slot: UpdateDetector(weights[slot], grads[slot]) for slot in slots}

    def on_unscale(self) -> None:
        self._scaled = False

    def on_clip(self, clip: Clip) -> None:
        if self.latest is not None and self._has_last_pass and not self._clipped:
            own = self.latest.source.params.layout.grad_versions()
            self._clipped = self._scaled or not own.keys().isdisjoint(map(id, clip.grads))

    def optimizer_steps(self, tracker: OptimizerTracker) -> None:
        """Drop the expected step if the update is this optimizer's after all.

        It is if the optimizer holds the same tensors. It may be if no pass has reached the
        optimizer, which could hold master copies of them.
        """
        own = tracker.source.refresh().ids
        latest = self.latest
        shares_tensors = latest is not None and not own.isdisjoint(latest.source.params.ids)
        may_hold_copies = not shares_tensors and not tracker.losses.passes
        if shares_tensors or may_hold_copies:
            self._step = None
            self._detectors = {}
        if may_hold_copies and self._clipped:
            tracker.gradients.withhold(EDITED)

    def record_pending(self) -> None:
        """Record the expected step if the weights show that it was made."""
        step = self._step
        detectors = self._detectors
        self._step = None
        self._detectors = {}
        if step is None or self.latest is None:
            return
        watched = [
            (detectors[slot], weight)
            for slot, weight in enumerate(step.params.layout.tensors.get())
            if slot in detectors and weight is not None
        ]
        rate = max((detector.rate(weight) for detector, weight in watched), default=0.0)
        if 0 < rate < math.inf:
            self._rate = rate
        # Near convergence an update is rounded away, and a NaN weight never moves again. So once
        # training has begun, an update that could not have shown is taken to have been made.
        would_show = any(detector.would_show(self._rate) for detector, _ in watched)
        if rate or (not would_show and self.latest.stream is not None):
            self.latest.after_step(step)
