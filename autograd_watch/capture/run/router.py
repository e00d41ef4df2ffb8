"""Decides which run and stream each step belongs to, and when a run ends.

A stream is the steps of one optimizer, and of any that take over its parameters. A run has one or
more streams. The rules are:

- A step goes to the user's MLflow run if there is one. All that a sweep's trial trains is one run.
  Otherwise each training gets a run of its own.
- An optimizer's step continues its stream, unless the model has been reset or the framework's
  step numbers have gone back. Either begins a new training.
- A new optimizer continues a stream, adds one to the run, or begins a new training.
  `stream_rules` says which.
- A run is closed when a step goes to another one, and is opened again if it steps again.
- A crash or a signal is blamed only on the runs that were training at the time.
"""

import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor

from autograd_watch.capture.core import user_run
from autograd_watch.capture.core.distributed import several_ranks
from autograd_watch.capture.core.loop import PLAIN_LOOP, TrainingLoop
from autograd_watch.capture.core.loop_frames import LoopFrames
from autograd_watch.capture.core.patches import Patches
from autograd_watch.capture.core.user_run import UserRun
from autograd_watch.capture.params import names
from autograd_watch.capture.params.param_set import OptimizerSource, ParamSource
from autograd_watch.capture.probes import fingerprint
from autograd_watch.capture.run import stream_rules
from autograd_watch.capture.run.runs import Run, Trial
from autograd_watch.capture.run.sink import NewStream, Sink
from autograd_watch.capture.run.step_queue import StepQueue
from autograd_watch.capture.run.stream import (
    Signature,
    StepPosition,
    Stream,
    name_tensors,
    signature,
    tick,
)
from autograd_watch.core.errors import ErrorGuard
from autograd_watch.schema import records

_MOST_BARE_TRAININGS = 10  # In a row. Further trainings of bare tensors share the last one's run.
_FEWEST_STEPS_BEFORE_RESET = 3  # An earlier reset does not begin a new training.
_SHORT_TRAINING = 10  # A training with fewer steps is short.
_MOST_SHORT_TRAININGS = 10  # In a row. Further resets do not begin a new training.
_STEPS_WITH_LOOP_FRAMES = 10  # The stack is noted at each of a stream's first steps.
_MOST_TASK_ENDINGS = 50  # How often a pool's tasks close one run. Each costs a file and an upload.

YetToStep = Callable[[int], list[list[Tensor]]]
"""Given when an optimizer was built, returns the parameters of each that has yet to step."""


class _ThisThread(threading.local):
    """The state that is kept by thread, since trainings in different threads are unrelated."""

    latest: Stream | None = None  # The last stream to step in this thread.
    trial: Trial | None = None  # The sweep's trial that this thread is running.


class _OtherModel(NamedTuple):
    """A model outside the latest run, for which an optimizer has been built."""

    built_at: int
    shapes: Signature


class RunRouter:
    """Holds every run of this process. It begins new ones, and closes those that have been left.

    A step is routed in two calls: `find` looks its place up, and `enter` commits to that place.
    """

    def __init__(
        self,
        open_sink: Callable[[UserRun | None], Sink],
        patches: Patches,
        yet_to_step: YetToStep,
        stop_request: Callable[[], records.Exit | None],
        on_first_stream: Callable[[Stream, ParamSource, TrainingLoop], None],
    ) -> None:
        """`stop_request` is asked, as a training is left, whether a signal has cut it short."""
        self._on_first_stream = on_first_stream
        self._open_sink = open_sink
        self._patches = patches
        self._yet_to_step = yet_to_step
        self._stop_request = stop_request
        self.this_thread = _ThisThread()
        self.steps = 0  # The count over all streams of all runs.
        self.forget()

    def forget(self) -> None:
        """Drop every run without ending it. The next step begins a new one."""
        self.latest: Stream | None = None  # The last stream to step, in any thread.
        self.this_thread.latest = None
        self.loop_frames: LoopFrames | None = None  # The stack at a recent step, for the watchdog.
        self.wants_loop_frames = True  # The watchdog sets this to have `loop_frames` renewed.
        self.run_of: dict[StepQueue, Run] = {}  # Every run that may step again, open or closed.
        self.open_runs: set[Run] = set()
        self._user_runs: dict[str, Run] = {}  # By MLflow's run id.
        self._bare_trainings_in_a_row = 0
        self._short_trainings_in_a_row = 0
        self._other_model = _OtherModel(built_at=0, shapes=())

    # Routing a step.

    def find(
        self, source: ParamSource, last: Stream | None, loop: TrainingLoop
    ) -> StepPosition | None:
        """Return where the next step of `source` goes, or None if it needs a new stream.

        `last` is the stream of its previous step. This creates nothing, but it retires the streams
        of a model that turns out to have been reset.
        """
        owner = user_run.current()
        # The test spares a plain loop the further lookups, which it would pay for at every step.
        if owner is None and (loop is not PLAIN_LOOP or user_run.parent_run):
            owner = _find_user_run(loop)
        owner_id = None if owner is None else owner.run_id
        trial = self.this_thread.trial if owner is None else None

        stream = last
        run = None if stream is None else self.run_of.get(stream.queue)
        is_same_run = run is not None and run.user_run_id == owner_id and run.trial is trial
        if stream is None or stream.retired or not is_same_run:
            stream = self._stream_continued_by(source, owner)
        if stream is None:
            return None

        has_new_optimizer = source.created_at > stream.last_tick
        weights_changed = stream.weights_were_touched()
        # With no optimizer, changed weights are the sign of a step, and so are no sign of a reset.
        has_optimizer = isinstance(source, OptimizerSource)
        may_be_reset = has_optimizer and (weights_changed or has_new_optimizer)
        was_reset = may_be_reset and stream.was_reset(weights_changed, has_new_optimizer)
        if was_reset and self._retire_after_reset(stream):
            return None
        return stream.foresee(loop)

    def enter(
        self,
        source: ParamSource,
        place: StepPosition | None,
        loop: TrainingLoop,
        error_guard: ErrorGuard,
    ) -> StepPosition:
        """Commit a step to the `place` that `find` gave. For None, begin a stream and maybe a run.

        The run takes over the warnings and failures that `error_guard` has gathered so far.
        """
        if place is None:
            stream = self._begin_stream(source, loop, error_guard)
            place = stream.foresee(loop) or StepPosition(stream, loop.step() or 0, True)
        stream = place.stream
        if stream is not self.latest or stream is not self.this_thread.latest:
            self._switch_to(stream)
        run_guard = stream.queue.error_guard
        if error_guard is not run_guard or self._patches.error_guard is not run_guard:
            run_guard.adopt(error_guard)
            run_guard.adopt(self._patches.error_guard)
            self._patches.error_guard = run_guard
        # Binding again at each snapshot is how the stream learns of layers that were unfrozen.
        if place.snapshot_due or stream.params is not source.params or stream.loop() is not loop:
            stream.bind(source, loop)
        place.positions = stream.slot_positions
        self.count_step(stream)
        return place

    def count_step(self, stream: Stream) -> None:
        """Note that the latest stream is making a step, which the watchdog takes as progress."""
        if self.wants_loop_frames or stream.steps < _STEPS_WITH_LOOP_FRAMES:
            self.wants_loop_frames = False
            self.loop_frames = LoopFrames(sys._getframe())
            stream.note_modes()
        stream.last_tick = tick()
        self.steps += 1

    def latest_in_thread(self) -> Stream | None:
        """Return the last stream to step in this thread, or else in any thread."""
        own = self.this_thread.latest
        return own if own is not None and own.queue in self.run_of else self.latest

    def owner_has_changed(self, loop: TrainingLoop) -> bool:
        """Return whether the user has begun or ended an MLflow run since the last step."""
        run = self._run_of_stream(self.latest)
        owner = _find_user_run(loop)
        owner_id = None if owner is None else owner.run_id
        return run is not None and run.user_run_id != owner_id

    def awaits_new_training(self, loop: TrainingLoop) -> bool:
        """Return whether the next step is likely to begin a run, as the first of all does."""
        run = self._run_of_stream(self.latest_in_thread())
        if run is None or run not in self.open_runs or self._next_training_is_set_up():
            return True
        owner = _find_user_run(loop)
        return owner is not None and owner.run_id != run.user_run_id

    def move_training_to(self, owner: UserRun) -> None:
        """Have the training that is under way belong to a run of the user's, from its beginning."""
        run = self._run_of_stream(self.latest_in_thread())
        if run is None or run.user_run_id or run not in self.open_runs:
            return
        if not self._next_training_is_set_up():
            run.user_run_id = owner.run_id
            run.trial = None
            self._user_runs[owner.run_id] = run
            run.queue.sink.move_to(user_run.with_tracking_uri(owner))

    def snapshot_near(self, loop: TrainingLoop, newest_optimizer: int) -> bool:
        """Return whether a forward pass that is made now may belong to a snapshot step.

        `newest_optimizer` is when an optimizer was last built. Its first step may be a snapshot.
        """
        if self.latest is None or newest_optimizer > self.latest.last_tick:
            return True
        streams = [stream for run in self.open_runs for stream in run.streams]
        streams.sort(key=lambda stream: -stream.last_tick)
        for stream in streams[: stream_rules.MOST_EXPECTED_PEERS + 1]:
            place = stream.foresee(loop)
            # Some steps are recorded only at the next backward pass, so the number may be one low.
            if place is None or place.number + 1 >= stream.schedule.due_from:
                return True
        return False

    def _run_of_stream(self, stream: Stream | None) -> Run | None:
        return None if stream is None else self.run_of.get(stream.queue)

    def _eligible_runs(self, owner: UserRun | None) -> list[Run]:
        """Return the runs that a step may go to: the user's, or else autograd_watch's own."""
        if owner is None:
            trial = self.this_thread.trial
            return [
                run for run in self.run_of.values() if not run.user_run_id and run.trial is trial
            ]
        return [self._user_runs[owner.run_id]] if owner.run_id in self._user_runs else []

    def _stream_continued_by(self, source: ParamSource, owner: UserRun | None) -> Stream | None:
        """Return the most recent of the streams that `source` continues."""
        streams = [stream for run in self._eligible_runs(owner) for stream in run.streams]
        matches = [stream for stream in streams if stream_rules.continues(stream, source)]
        return max(matches, key=lambda stream: stream.last_tick, default=None)

    def _retire_after_reset(self, stream: Stream) -> bool:
        """End the training of a stream whose model was reset, and return whether it has ended.

        It goes on if another of its models was not reset. It also goes on if resets come as often
        as in test-time adaptation and meta-learning, which go back to the start for every batch.
        """
        if stream.steps < _SHORT_TRAINING:
            self._short_trainings_in_a_row += 1
        else:
            self._short_trainings_in_a_row = 0
        is_too_soon = stream.steps < _FEWEST_STEPS_BEFORE_RESET
        if is_too_soon or self._short_trainings_in_a_row > _MOST_SHORT_TRAININGS:
            stream.stop_watching_for_resets()
            return False
        same_training = [
            peer
            for peer in self.run_of[stream.queue].streams
            if not peer.retired
            and peer.last_tick > stream.created_at
            and peer.thread is stream.thread
        ]
        for peer in same_training:
            if peer.queue.error_guard.call("resets", peer.resets.was_reset) is False:
                return False
        for peer in same_training:
            peer.retire()
        return True

    # Beginning streams and runs.

    def _begin_stream(
        self, source: ParamSource, loop: TrainingLoop, error_guard: ErrorGuard
    ) -> Stream:
        """Return a stream for an optimizer that continues none, in the current run or a new one."""
        owner = _find_user_run(loop)
        tensors = source.params.layout.tensors.alive()
        # A run of the user's, or of a trial, takes in every training.
        must_share_run = bool(owner or self.this_thread.trial)
        eligible = self._eligible_runs(owner)
        run = self._run_of_stream(self.latest_in_thread())
        if run not in eligible:
            run = eligible[0] if must_share_run and eligible else None

        shapes = signature(tensors)
        is_bare = not names.in_a_model(tensors)
        # An adversarial attack on a frozen model optimises a new bare tensor for each batch.
        self._bare_trainings_in_a_row = self._bare_trainings_in_a_row + 1 if is_bare else 0
        is_transient = run is not None and (
            self._bare_trainings_in_a_row > _MOST_BARE_TRAININGS
            or stream_rules.is_transient(run, shapes, is_bare, loop)
        )
        shared = run.transient_streams.get(shapes) if run and is_transient else None
        if shared is not None:
            shared.take_over(tensors)
            return shared

        in_a_sweep = self.latest is not None and self.latest.queue.sink.brief
        naming = name_tensors(tensors, loop, error_guard, in_a_sweep)
        if run is None or not (
            must_share_run or is_transient or stream_rules.joins_training(run, source, naming, loop)
        ):
            run = self._begin_run(owner)
        yet_to_step = self._yet_to_step(source.created_at)
        description = stream_rules.describe_new_stream(run, source, naming, yet_to_step)
        stream = Stream(run.queue, description, source)
        if not is_transient:
            run.queue.error_guard.call("restarts", _resume_from_checkpoint, stream, source, loop)
        stream.add(tensors, naming, source.params.layout)
        run.streams.append(stream)
        description = stream.description  # A checkpoint may have given the stream its old name.
        run.queue.sink.stream_names.update((description.stream, description.shown_as))
        if is_transient:
            run.transient_streams[shapes] = stream
        if not run.has_settings:
            run.has_settings = True
            run.queue.error_guard.call("settings", self._on_first_stream, stream, source, loop)
        return stream

    def _begin_run(self, owner: UserRun | None) -> Run:
        sink = self._open_sink(None if owner is None else user_run.with_tracking_uri(owner))
        trial = self.this_thread.trial
        queue = StepQueue(sink, self._patches.locked)
        if owner is None:
            run = Run(queue, user_run_id=None, trial=trial)
        else:
            run = Run(queue, user_run_id=owner.run_id, trial=None)
        # A run of the user's describes the trial only if it was started inside that trial.
        if trial is not None and (owner is None or owner != trial.outer):
            trial.runs.append(run)
            sink.write_trial(trial.describe())
        self._forget_finished_runs()
        self.run_of[queue] = run
        if owner is not None:
            self._user_runs[owner.run_id] = run
        return run

    def _forget_finished_runs(self) -> None:
        """Drop the closed runs that cannot step again: their trial is over or their model gone."""
        for run in list(self.run_of.values()):
            if run.user_run_id or run in self.open_runs:
                continue
            if (run.trial is not None and run.trial.is_over) or not run.prune_streams():
                del self.run_of[run.queue]

    def _switch_to(self, stream: Stream) -> None:
        """Make `stream` the latest. Open its run, and close the runs that have been left."""
        previous = self.this_thread.latest
        self.latest = self.this_thread.latest = stream
        stream.thread = threading.current_thread()
        run = self.run_of[stream.queue]
        has_stepped = bool(stream.last_tick)
        cause = None
        if previous is not None:
            is_same_run = previous.queue is run.queue
            # An optimizer that was built and used between two of this stream's steps is transient.
            if has_stepped and previous.created_at > stream.last_tick:
                shared = previous if is_same_run else None
                run.transient_streams.setdefault(previous.signature, shared)
            if not is_same_run:
                cause = self._stop_request()
        if run not in self.open_runs:
            run.interleaved = has_stepped
            self.open_runs.add(run)
        for other in self.open_runs - {run}:
            # A run that has come back once is likely to again, so it stays open while it can.
            may_step_again = other.interleaved or other.is_active_in_another_thread()
            if not (may_step_again and other.prune_streams()):
                self._close(other, cause)

    # Ending runs. A `cause` of None means that the training has finished normally.

    def optimizer_built(self, source: ParamSource) -> None:
        """Note an optimizer for another model: the next training may fail before its first step."""
        run = self._run_of_stream(self.latest)
        if (
            run is None
            or run.user_run_id
            or run.trial
            or run.transient_streams
            or not source.created_at
        ):
            return
        tensors = source.refresh().layout.parameters()
        ids = source.params.ids
        is_of_this_run = any(not ids.isdisjoint(stream.trained()) for stream in run.streams)
        if names.in_a_model(tensors) and not is_of_this_run:
            self._other_model = _OtherModel(source.created_at, signature(tensors))

    def interrupt(self, cause: records.Exit) -> None:
        """Have the runs that are training end with `cause`, unless they step again.

        A signal handler calls this, so it writes nothing.
        """
        if self._next_training_is_set_up():
            return
        for run in list(self.open_runs):
            if self._was_training(run):
                run.queue.interrupted = run.queue.interrupted or cause

    def end_trial(self, trial: Trial, outcome: records.Trial, cause: records.Exit | None) -> None:
        """Record a trial's outcome in each of its runs, and close them."""
        trial.is_over = True
        for run in trial.runs:
            run.queue.sink.write_trial(outcome)
            if run in self.open_runs:
                self._close(run, cause)

    def end_task(self, cause: records.Exit | None) -> None:
        """Close the open runs after a task of a worker pool, which may now kill this process.

        The worker's next task opens a run again if it goes on with the same training.
        """
        for run in list(self.open_runs):
            run.pool_tasks += 1
            if run.pool_tasks > _MOST_TASK_ENDINGS:
                run.queue.drain_all()
            else:
                self._close(run, cause if self._was_training(run) else None)
        self.latest = None

    def end_thread(self, cause: records.Exit) -> None:
        """Close the run that this thread was training, because an exception is ending it."""
        run = self._run_of_stream(self.this_thread.latest)
        if run is not None and run in self.open_runs and not run.is_active_in_another_thread():
            self._close(run, cause)

    def end(self, cause: records.Exit | None) -> list[Sink]:
        """End every run, and return the sinks of those that were still training."""
        training = [run for run in self.open_runs if self._was_training(run)]
        has_failed = cause is not None and cause.status != records.UNKNOWN
        is_only_training = len(training) == 1 and not training[0].interleaved
        if has_failed and is_only_training and self._next_training_is_set_up():
            # The last training had finished. The failure is the next one's, which gets a run.
            training = [self._begin_run(None)]
            self.open_runs.update(training)
        while self.open_runs:
            run = self.open_runs.pop()
            run.queue.close(cause if run in training else None)
        self.forget()
        return [run.queue.sink for run in training]

    def _close(self, run: Run, cause: records.Exit | None) -> None:
        self.open_runs.remove(run)
        run.queue.close(cause)

    def _was_training(self, run: Run) -> bool:
        """Return whether `run` was still training. Any other had finished, and cannot fail."""
        is_latest = self.latest is not None and self.latest.queue is run.queue
        return is_latest or run.interleaved or run.is_active_in_another_thread()

    def _next_training_is_set_up(self) -> bool:
        """Return whether an optimizer for the next training has been built since the last step.

        Its model must be like the last one, or the last one must have gone. That rules out a linear
        probe that is built between two epochs. Several ranks share one run, so they get False.
        """
        latest = self.latest
        if latest is None or self._other_model.built_at <= latest.last_tick or several_ranks():
            return False
        return self._other_model.shapes == latest.signature or not latest.tensors()


def _find_user_run(loop: TrainingLoop) -> UserRun | None:
    """Return the active MLflow run, that of the framework's logger, or that of a rank's parent."""
    found = user_run.current() or loop.logger_run()
    if found is None and several_ranks():
        return user_run.parent_run
    return found


def _resume_from_checkpoint(stream: Stream, source: ParamSource, loop: TrainingLoop) -> None:
    """Have a new stream begin where a checkpoint left off, if the sink recognises its weights."""
    new_stream = NewStream(
        fingerprint=cache(partial(fingerprint.of, source.params.layout)),
        state_fingerprint=partial(fingerprint.of_tensors, source.state_tensors()),
        optimizer_loaded=source.restored or source.has_state(),
        rate=source.rates()[0],
        step=loop.step(),
    )
    stream.begin_at(stream.queue.sink.begin_stream(new_stream), loop)
