"""Turns what the adapters see into steps. It knows no framework and does no arithmetic."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from autograd_watch import errors, records
from autograd_watch.capture import dynamo, graph
from autograd_watch.capture.backlog import Backlog, Locked
from autograd_watch.capture.by_hand import ByHand
from autograd_watch.capture.compiled import Compiled
from autograd_watch.capture.fit import Fit
from autograd_watch.capture.guards import Guards
from autograd_watch.capture.in_backward import InBackward
from autograd_watch.capture.losses import WHOLE, Loss
from autograd_watch.capture.origins import forward
from autograd_watch.capture.origins.trace import Trace, combined
from autograd_watch.capture.patches import SKIP, Observation
from autograd_watch.capture.reading import Reading
from autograd_watch.capture.runs import Runs, Sink
from autograd_watch.capture.steps import Step, read_gradients, watchable
from autograd_watch.capture.updaters import OptimizerUpdater, Updater, Updaters
from autograd_watch.capture.user_run import UserRun
from autograd_watch.config import Config

_MEASURING_ONLY = 1e6  # People call clip_grad_norm_ with a limit like this just to get the norm.


class _ThisThread(threading.local):
    fit = Fit()
    share = WHOLE
    in_backward = False
    in_step = False  # A framework has opened the step, so torch's hooks are to stay out.


class Watcher:
    def __init__(
        self,
        options: Config,
        open_sink: Callable[[UserRun | None], Sink],
        leave_group: Callable[[], None],
        locked: Locked,
    ) -> None:
        self.options, self.guards = options, Guards(options)
        self.updaters = Updaters()
        self.thread = _ThisThread()
        self.scaling = False  # A loss scaler has been used.
        self._open_sink, self._leave_group, self._locked = open_sink, leave_group, locked
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget every run without ending it. The next step begins a new one."""
        self.updaters.forget_streams()
        # These options need a step's figures before its update.
        waits = self.options.trace_nonfinite or self.options.activations or self.guards.may_stop
        self._runs = Runs(self._open_sink, self.updaters, Backlog(self._locked), patient=not waits)
        self._by_hands: dict[int, ByHand] = defaultdict(lambda: ByHand(self.updaters))
        self.compiled = Compiled()
        # Not per thread: on an accelerator, backward runs in a thread of torch's.
        self._in_flight: tuple[Loss, Fit] | None = None
        self._in_backward: InBackward | None = None

    @property
    def _by_hand(self) -> ByHand:
        return self._by_hands[threading.get_ident()]

    def settle(self) -> None:
        """Record every step that was made out of sight."""
        for by_hand in self._by_hands.values():
            by_hand.settle()
        self.compiled.settle()

    def write_all(self) -> None:
        self._runs.backlog.write_all()

    def leave_group(self) -> None:
        """The process group is being destroyed."""
        errors.guarded("steps", self.settle)
        errors.guarded("steps", self.write_all)
        self._leave_group()

    def end(self, status: str) -> None:
        self._runs.end(status)
        self.start_afresh()

    def fitting(self, fit: Fit) -> Observation:
        outer = self.thread.fit
        if outer.is_trial():  # A learning-rate finder runs the framework's own loop.
            return
        self.thread.fit = fit
        try:
            yield
            self.compiled.settle()
        except GeneratorExit as closing:
            # Lightning turns Ctrl-C and SIGTERM into an ordinary exit, which would hide them.
            latest = self._runs.latest
            stopped = isinstance(closing.__cause__, (KeyboardInterrupt, SystemExit))
            if stopped and latest is not None and latest.within(fit):
                latest.run.interrupted = True
            raise
        finally:
            self.thread.fit = outer

    def forward(self, module: Module, inputs: Any, output: Any, in_backward: bool) -> None:
        fit = self.thread.fit
        if not fit.is_trial():
            in_full = self._runs.snapshot_near(fit)
            self._runs.activations.see(
                module, inputs, output, in_backward=in_backward, in_full=in_full
            )

    def backward(self, roots: Sequence[Tensor], loss: Loss, *, retained: bool) -> Observation:
        """Give the loss to each optimizer whose gradients this pass changes."""
        if dynamo.traced.stepped:
            self.guards.unavailable("a step inside torch.compile")
        by_hand = self._by_hand
        by_hand.before_backward()
        self.compiled.settle(at_backward=True)
        if by_hand.training:
            self.guards.unavailable("updates that are made without an optimizer")
        self.compiled.forget()
        fit = self.thread.fit
        before = {u: u.before_backward() for u in self.updaters.in_this_thread(roots)}
        by_graph = errors.guarded("origins", self._trace, roots, loss)
        if trace := combined(by_graph, self._runs.activations.take_trace()):
            loss = loss._replace(trace=trace)
        self.thread.in_backward, self._in_flight = True, (loss, fit)
        try:
            yield
        finally:
            self.thread.in_backward, self._in_flight = False, None
            stepped, self._in_backward = self._in_backward, None
        if stepped is not None:
            stepped.record(loss)
        # Asked again, because a second thread may have begun to train in the meantime.
        after = [(u, u.marks()) for u in self.updaters.in_this_thread(roots) if u in before]
        reached = [(u, marks) for u, marks in after if marks != before[u] and any(marks)]
        # While FSDP accumulates, the gradients stay out of the optimizer's sight.
        reached = reached or [(u, marks) for u, marks in after if u.sharded()]
        tops = graph.tops(roots)
        for updater, marks in reached:
            # A retained graph holds all of its saved tensors. Any graph's leaves remember their
            # CUDA stream, so those of a trial pass before training would spoil a later capture.
            let_go = retained or (updater.stream is None and self._runs.late(updater))
            updater.reached(loss, marks, [] if let_go else tops, shared=len(reached) > 1)
            self.compiled.after_backward(updater, self._runs, fit)
        if not reached and stepped is None:
            self._by_hand.after_backward(tops, loss, self._runs, fit)

    def _trace(self, roots: Sequence[Tensor], loss: Loss) -> Trace | None:
        value, option = loss.value, self.options.trace_nonfinite
        on_host = not isinstance(value, Tensor)
        if value is None or not (on_host if option is None else option):
            return None
        if math.isfinite(value) or self.thread.fit.is_trial():
            return None
        concerned = self.updaters.holding(graph.leaves(graph.tops(roots)))
        if concerned and not any(u.tracer.wanted() and not u.window.trace for u in concerned):
            return None
        return forward.trace(roots, scaled=loss.scale is not None)

    def clipping_nothing(self, parameters: Sequence[Tensor], limit: float) -> None:
        """None of these has a gradient. If there are none, a generator was used up."""
        if limit < _MEASURING_ONLY and not self.guards.clipping_now:
            everyone = self.updaters.in_this_thread()
            for updater in self.updaters.holding(parameters) if parameters else everyone:
                updater.clipping = updater.clipping or "idle"

    def before_clipping(self, gradients: Sequence[Tensor], limit: Callable[[], float]) -> None:
        if self.guards.clipping_now:
            return
        clipped = set(map(id, gradients))
        for updater in self.updaters.in_this_thread():
            parameters = updater.parameters()
            hit = next((p.grad for p in parameters if id(p.grad) in clipped), None)
            fit = self.thread.fit
            if hit is None or updater.unclipped() is not None or not watchable(parameters, fit):
                continue
            if isinstance(updater.divisor(), Tensor):
                updater.clipping = "scaled"
            elif not updater.window.passes and limit() < _MEASURING_ONLY:
                updater.clipping = "idle"  # Unless a step comes next, and uses these gradients.
            stream = self._runs.find(updater, updater.tensors(), fit)
            reading = read_gradients(self._runs.reading(updater), updater, stream, fit)
            updater.keep_unclipped(reading, hit)

    def begin_step(self, updater: Updater) -> Step | None:
        """An update is about to be made. Follow with `read` and, after it, `Step.record`."""
        self.compiled.settle()
        updater.thread = threading.current_thread()
        parameters = updater.parameters()
        self._by_hand.optimizer_steps(updater, parameters)
        if not watchable(parameters, self.thread.fit):
            updater.reset()
            return None
        step = Step(updater, self._runs, self.thread.fit)
        step.locate()
        step.read_weights()
        return step

    def read(self, step: Step, *, scaler_knows: bool = False) -> None:
        """The gradients are as the optimizer will use them."""
        updater = step.updater
        early = self.compiled.stepping_in_the_open(updater, skipped=step.reading.skipped)
        if early is not None:
            step.reading.adopt(early)
        elif updater.window.scale is not None and not (updater.unscaled or scaler_knows):
            step.reading.put("loss", updater.window.loss())
            step.reading.note("scale-unknown")
        elif (unclipped := updater.unclipped()) is not None:
            step.reading.adopt(unclipped)
            now = Reading(step.reading.post)
            now.read_gradients(updater.tensors(), updater.divisor(), full=False)
            step.reading.clipped = now
            if updater.clipping == "idle":
                updater.clipping = None
        else:
            step.read_gradients()
        step.read_weights()

    def stepping(self, optimizer: Any) -> Observation:
        """For a framework that has its own optimizers."""
        updater = self.updaters.of(optimizer)
        step = errors.guarded("steps", self._begin_and_read, updater, False)
        allowed = self.allow(updater, step)
        self.thread.in_step = True
        try:
            yield None if allowed else SKIP
        finally:
            self.thread.in_step = False
        if step is not None:
            errors.guarded("steps", step.record)

    def skipped(self, updater: OptimizerUpdater) -> None:
        """A loss scaler has dropped this update."""
        step = self._begin_and_read(updater, True)
        self.allow(updater, step, dropped=True)
        if step is not None:
            step.record()

    def _begin_and_read(self, updater: Updater, skipped: bool) -> Step | None:
        if (step := self.begin_step(updater)) is not None:
            step.reading.skipped = skipped
            self.read(step, scaler_knows=skipped)
        return step

    def allow(
        self,
        updater: OptimizerUpdater,
        step: Step | None,
        *,
        dropped: bool = False,
        in_time: bool = True,
    ) -> bool:
        return self.guards.allow(updater, step, self.thread.fit, in_time=in_time, dropped=dropped)

    def stepping_in_backward(self, updater: Updater) -> bool:
        """False if we did not see this backward pass begin, and so will not see it end."""
        if self._in_flight is None:
            return False
        loss, fit = self._in_flight
        self.guards.unavailable("optimizers that step during backward")
        if watchable(updater.parameters(), fit):
            if self._in_backward is None:
                self._in_backward = InBackward(updater, self.updaters, self._runs, fit)
            self._in_backward.add(updater, loss)
        return True

    def epoch_ended(self, epoch: float | None, metrics: Mapping[str, Any]) -> None:
        """Record a framework's metrics. Without a number, epochs are counted through the run."""
        self.compiled.settle()
        fit, latest = self.thread.fit, self._runs.latest
        if latest is None or fit.is_trial() or not latest.within(fit):
            return
        run = latest.run
        stream = next((s for s in run.streams if s.within(fit)), latest)
        if epoch is None:
            epoch = 0 if run.last_epoch is None else run.last_epoch + 1
        run.last_epoch = epoch
        for each in run.streams if self.options.plots else ():
            each.snapshot_next()  # So that every epoch has one to plot.
        numbers = {
            str(name): float(value)
            for name, value in metrics.items()
            if hasattr(value, "__float__") and all(n == 1 for n in getattr(value, "shape", ()))
        }
        name, step = stream.description.stream, stream.last_step or 0
        run.write_epoch(records.Epoch(name, step, time.time(), epoch, numbers))
