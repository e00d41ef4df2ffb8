"""Measures one step's gradients once: before the first clipping, or else at the update."""

from collections.abc import Callable

from autograd_watch.capture.core.loop import TrainingLoop
from autograd_watch.capture.core.step_data import GradData, StepData
from autograd_watch.capture.core.tensor_ref import TensorRef
from autograd_watch.capture.params.param_set import ParamSource
from autograd_watch.capture.probes.edits import EDITED
from autograd_watch.capture.probes.spent_graph import SpentGraph
from autograd_watch.capture.run.stream import StepPosition
from autograd_watch.capture.step import measuring
from autograd_watch.capture.step.clipping import MEASURING_ONLY, Clip, ClipLog
from autograd_watch.capture.step.locator import StepLocator
from autograd_watch.capture.step.loss import Scaler
from autograd_watch.capture.step.passes import AccumulatedPasses
from autograd_watch.capture.step.reader import FULL_TRIES, Depth, GradientReader, Reading
from autograd_watch.capture.step.strategies import strategy_of

_SCALE_UNKNOWN = "scale-unknown"


class StepGradients:
    """Holds what is known of one optimizer's gradients between backward and the step."""

    def __init__(
        self,
        source: ParamSource,
        passes: AccumulatedPasses,
        locator: StepLocator,
        reader: GradientReader,
    ) -> None:
        self.graph: SpentGraph | None = None  # Of the last pass, if the step is expected next.
        self.measured: ClipLog | None = None  # If they were measured before a clipping.
        self.caveats: tuple[str, ...] = ()
        self._source = source
        self._passes = passes
        self._locator = locator
        self._reader = reader
        self._withheld: str | None = None  # The caveat under which they are to be left out.
        self._clipping: str | None = None  # As in `records.Step`.
        self._first_clips = 0  # Clippings that were the first after a backward pass.

    def clear(self) -> None:
        self.graph = None
        self.caveats = ()
        self._withheld = None
        self.forget_measurement()

    def forget_measurement(self) -> None:
        """The gradients have changed for a reason that we know."""
        self.measured = None
        self._locator.foreseen = None
        self._reader.edits.after_pass = None

    def add_caveat(self, caveat: str) -> None:
        self.caveats += (caveat,)

    def withhold(self, caveat: str) -> None:
        """Leave the gradients out of the coming step's record."""
        self._withheld = caveat

    def note_for_edit_check(self) -> None:
        """Note the gradients' values, which are compared with those that the step uses."""
        self._locator.error_guard.call("edits", self._note_values)

    def on_idle_clip(self) -> None:
        """Clipping was called when there were no gradients."""
        self._clipping = self._clipping or "idle"

    def take_misplaced_clipping(self) -> str | None:
        clipping = self._clipping
        self._clipping = None
        return clipping

    def on_clip(self, clip: Clip, loop: TrainingLoop) -> None:
        """Measure the gradients if this clips them for the first time, and log the clipping."""
        has_passes = self._passes.losses.passes > 0
        log = self.measured
        if log is None or (not has_passes and log.is_stale()):
            log = self._begin_log(clip, loop, has_passes)
        if log is not None:
            log.add(clip)

    def clip_for_guard(self, clip: Callable[[], object], data: GradData) -> None:
        """Call a guard's `clip`, which acts on the unscaled gradients that `data` describes."""
        params = self._source.params
        layout = params.layout
        self._passes.losses.unscaled = True
        log = ClipLog(data, params, layout.grad_versions(), clipped=True)
        log.note_slots(layout.grads().by_slot)
        log.exact = layout.is_direct and not data.caveats
        self.measured = log
        clip()
        self.measured = None
        if data.norms is not None:
            self._locator.error_guard.call("steps", log.finish, 1.0)

    def at_update(
        self, data: StepData, place: StepPosition | None, loop: TrainingLoop, scaler: Scaler
    ) -> None:
        """Give `data` the figures of the gradients that the optimizer is about to use."""
        log = self.measured
        self.measured = None
        losses = self._passes.losses
        strategy = strategy_of(self._source)
        knows_scale = strategy.knows_scale_at_step(losses, scaler)
        if self._withheld is not None or not knows_scale:
            data.grads = self.loss_alone(self._withheld or _SCALE_UNKNOWN)
        elif log is not None and log.finish(losses.divisor, self._reader.edits):
            data.grads = log.data
            if self._clipping == "idle":  # The step has used the gradients after all.
                self._clipping = None
        else:
            reading = Reading(strategy.layout, place, loop, "snapshot", self._versions_changed())
            self._reader.measure(data.grads, reading, losses, self.graph, self._locator.error_guard)

    def after_backward(
        self, data: GradData, place: StepPosition | None, loop: TrainingLoop, depth: Depth
    ) -> None:
        """Fill in `data` straight after backward, for an update that no hook will report."""
        self._reader.edits.after_pass = None  # No edit can have come in between.
        reading = Reading(self._source.params.layout, place, loop, depth)
        losses = self._passes.losses
        self._reader.measure(data, reading, losses, self.graph, self._locator.error_guard)

    def loss_alone(self, caveat: str) -> GradData:
        """Return the figures of a step whose gradients cannot be measured."""
        losses = self._passes.losses
        loss = measuring.fetch_loss(losses.total, self._source.params.backend)
        return GradData(loss, passes=losses.passes, caveats=(caveat,), complete=True)

    def check_parameters(self) -> None:
        """Withhold a measurement if the optimizer has gained a parameter group since."""
        if self.measured is not None and self.measured.params is not self._source.params:
            self.withhold(EDITED)

    def _versions_changed(self) -> bool:
        """Say whether the gradients' versions show an edit since the last backward pass."""
        strategy = strategy_of(self._source)
        before = self._passes.versions
        can_tell = strategy.versions_show_edits and self._passes.losses.passes and before
        return bool(can_tell) and strategy.layout.grad_versions() != before

    def _note_values(self) -> None:
        params = self._source.params
        losses = self._passes.losses
        if strategy_of(self._source).prepare_edit_check(losses):
            scale = 1.0 if losses.scale is None else losses.scale
            self._reader.edits.after_backward(params.layout, params.backend, scale)

    def _begin_log(self, clip: Clip, loop: TrainingLoop, has_passes: bool) -> ClipLog | None:
        """Measure the gradients, unless the clipping is none of this optimizer's."""
        params = self._source.params if has_passes else self._source.refresh()
        if clip.only is not None and id(clip.only) not in params.ids:
            return None
        versions = params.layout.grad_versions()
        if loop.is_tuning or versions.keys().isdisjoint(map(id, clip.grads)):
            return None
        if not has_passes and clip.limit >= MEASURING_ONLY:  # That is often done after the step.
            self.measured = None
            return None
        self._locator.leave_failed_run(loop)
        log = self.measured = ClipLog(GradData(), params, versions)
        self._locator.error_guard.call("steps", self._measure_before_clip, log, clip, loop)
        return log

    def _measure_before_clip(self, log: ClipLog, clip: Clip, loop: TrainingLoop) -> None:
        """If this fails, the gradients are not read afterwards either."""
        losses = self._passes.losses
        if not losses.passes:
            log.assigned_grad = TensorRef(next(g for g in clip.grads if id(g) in log.versions))
        clipped = strategy_of(self._source).before_clip(clip.grads, losses)
        if clipped is None:
            self.withhold(_SCALE_UNKNOWN)
            return
        if clipped.are_scaled and not clip.by_guard:
            self._clipping = "scaled"
        elif not losses.passes and not clip.by_guard:
            self._clipping = "idle"  # Unless a step comes next, and uses these gradients.
        locator = self._locator
        locator.foreseen = locator.find(loop)
        self._first_clips += 1
        never_steps = locator.stream is None and self._first_clips > FULL_TRIES
        depth: Depth = "norms" if never_steps else "snapshot"
        reading = Reading(clipped.layout, locator.foreseen, loop, depth, self._versions_changed())
        grads = self._reader.measure(log.data, reading, losses, self.graph, locator.error_guard)
        log.note_slots(grads)
