"""Decides which run and stream a step belongs to. docs/runs.md gives the rules."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from autograd_watch import records
from autograd_watch.capture.core import user_run
from autograd_watch.capture.core.distributed import several_ranks
from autograd_watch.capture.core.loop import PLAIN_LOOP, TrainingLoop
from autograd_watch.capture.core.patches import Patches
from autograd_watch.capture.core.user_run import UserRun
from autograd_watch.capture.params import names
from autograd_watch.capture.params.param_set import ParamSource
from autograd_watch.capture.run.recorder import Recorder, Sink
from autograd_watch.capture.run.stream import (
    Place,
    Signature,
    Stream,
    name_tensors,
    signature,
    tick,
)
from autograd_watch.errors import Health

_MOST_BARE_TRAININGS = 10
_MOST_EXPECTED_PEERS = 3  # Some optimizers never step, and must not take all the MLflow series.

YetToStep = Callable[[int], list[list[Tensor]]]
"""The parameters of each optimizer that has yet to step, as seen from one created at that tick."""


@dataclass(eq=False)
class Run:
    """One training's streams, and the recorder that they share."""

    recorder: Recorder
    owner: str | None  # The id of the user's run, if it is theirs.
    streams: list[Stream] = field(default_factory=list)
    # For optimizers that are built anew between this run's steps: an inner loop, an attack.
    # They share a stream, or there would be a run for each.
    transient_streams: dict[Signature, Stream | None] = field(default_factory=dict)
    last_epoch: float | None = None
    interleaved: bool = False

    def alive(self) -> bool:
        self.streams = [stream for stream in self.streams if stream.tensors()]
        return bool(self.streams)


class RunRouter:
    """Knows every run of this process, begins new ones, and ends those that have been left."""

    def __init__(
        self, open_sink: Callable[[UserRun | None], Sink], patches: Patches, yet_to_step: YetToStep
    ) -> None:
        self._open_sink, self._patches, self._yet_to_step = open_sink, patches, yet_to_step
        self.forget()

    def forget(self) -> None:
        """Let every run go without ending it. The next step begins a new one."""
        self.latest: Stream | None = None
        self.run_of: dict[Recorder, Run] = {}
        self.open: set[Run] = set()
        self._theirs: dict[str, Run] = {}
        self._bare_in_a_row = 0

    def find(self, source: ParamSource, last: Stream | None, loop: TrainingLoop) -> Place | None:
        """Where its next step goes, if that continues a stream. Nothing is created."""
        owner = user_run.current()
        if owner is None and (loop is not PLAIN_LOOP or user_run.of_parent):
            owner = _owner(loop)
        run = None if last is None else self.run_of.get(last.recorder)
        if run is None or run.owner != (owner and owner.run_id):
            streams = [stream for run in self._candidates(owner) for stream in run.streams]
            matches = [stream for stream in streams if _continues(stream, source)]
            last = max(matches, key=lambda stream: stream.last_tick, default=None)
        return None if last is None else last.foresee(loop)

    def enter(
        self, source: ParamSource, place: Place | None, loop: TrainingLoop, health: Health
    ) -> Place:
        """Fix what `find` gave. This is what begins a run, which takes on `health`."""
        if place is None:
            stream = self._begin(source, loop, health)
            place = stream.foresee(loop) or Place(stream, loop.step() or 0, True)
        stream = place.stream
        if stream is not self.latest:
            self._switch(stream)
        if not (health is self._patches.health is stream.recorder.health):
            stream.recorder.health.adopt(health)
            stream.recorder.health.adopt(self._patches.health)
            self._patches.health = stream.recorder.health
        # At snapshots too, to learn of layers that have been unfrozen.
        if place.snapshot_due or stream.params is not source.params or stream.loop() is not loop:
            stream.bind(source, loop)
        place.positions, stream.last_tick = stream.slot_positions, tick()
        return place

    def owner_has_changed(self, loop: TrainingLoop) -> bool:
        """Whether the user has begun or ended a run since the last step."""
        run, owner = self.run_of.get(self.latest.recorder) if self.latest else None, _owner(loop)
        return run is not None and run.owner != (owner and owner.run_id)

    def snapshot_near(self, loop: TrainingLoop, newest_optimizer: int) -> bool:
        """Whether a forward pass may belong to a snapshot. Some steps are recorded one late."""
        if self.latest is None or newest_optimizer > self.latest.last_tick:
            return True
        streams = [stream for run in self.open for stream in run.streams]
        streams = sorted(streams, key=lambda stream: -stream.last_tick)[: _MOST_EXPECTED_PEERS + 1]
        places = (stream.foresee(loop) for stream in streams)
        return any(p is None or p.number + 1 >= p.stream.schedule.due_from for p in places)

    def end(self, status: str) -> None:
        """Only the run that was training can have failed; the others had finished."""
        while self.open:
            run = self.open.pop()
            training = run.interleaved or (self.latest and self.latest.recorder is run.recorder)
            run.recorder.close(status if training else "FINISHED")
        self.forget()

    def _candidates(self, owner: UserRun | None) -> list[Run]:
        if owner is None:
            return [run for run in self.run_of.values() if run.owner is None]
        return [self._theirs[owner.run_id]] if owner.run_id in self._theirs else []

    def _begin(self, source: ParamSource, loop: TrainingLoop, health: Health) -> Stream:
        owner, tensors = _owner(loop), source.params.layout.tensors.alive()
        runs = self._candidates(owner)
        run = self.run_of.get(self.latest.recorder) if self.latest else None
        if run not in runs:
            run = runs[0] if owner is not None and runs else None
        shape, bare = signature(tensors), not names.in_a_model(tensors)
        # An attack on a frozen model optimises a new tensor for each batch.
        self._bare_in_a_row = self._bare_in_a_row + 1 if bare else 0
        transient = run is not None and (
            self._bare_in_a_row > _MOST_BARE_TRAININGS or _is_transient(run, shape, bare, loop)
        )
        stream = run.transient_streams.get(shape) if run and transient else None
        if stream is not None:
            stream.take_over(tensors)
            return stream
        naming = name_tensors(tensors, loop, health)
        if run is None or not (owner or transient or _belongs(run, source, naming, loop)):
            run = self._new_run(owner)
        stream = Stream(run.recorder, self._describe(run, source, naming), source)
        stream.add(tensors, naming)
        run.streams.append(stream)
        run.recorder.sink.stream_names.add(stream.description.stream)
        if transient:
            run.transient_streams[shape] = stream
        return stream

    def _new_run(self, owner: UserRun | None) -> Run:
        sink = self._open_sink(owner and user_run.located(owner))
        run = Run(Recorder(sink, self._patches.locked), owner and owner.run_id)
        for other in self._candidates(None):
            if other not in self.open and not other.alive():
                del self.run_of[other.recorder]
        self.run_of[run.recorder] = run
        if owner is not None:
            self._theirs[owner.run_id] = run
        return run

    def _describe(self, run: Run, source: ParamSource, naming: names.Naming) -> records.Stream:
        wish, taken = naming.part or "tensors", run.recorder.sink.stream_names
        # Muon and AdamW on one model are told apart by the optimizer.
        if (wish in taken or wish == naming.model) and any(
            other.description.optimizer != source.kind
            and not naming.family.isdisjoint(other.positions())
            for other in run.streams
        ):
            wish = source.kind
        others = {id(tensors[0]) for tensors in self._yet_to_step(source.created_at)}
        return records.Stream(
            stream=names.unused(wish, taken),
            model=naming.model,
            optimizer=source.kind,
            settings=source.settings(),
            names=[],
            shapes=[],
            dtypes=[],
            peers=len(run.streams) + 1 + min(len(others - source.params.ids), _MOST_EXPECTED_PEERS),
            first=not taken,
        )

    def _switch(self, stream: Stream) -> None:
        previous, self.latest = self.latest, stream
        run = self.run_of[stream.recorder]
        if stream.last_tick and previous is not None and previous.created_at > stream.last_tick:
            same_run = previous.recorder is run.recorder
            run.transient_streams.setdefault(previous.signature, previous if same_run else None)
        if run not in self.open:
            run.interleaved = bool(stream.last_tick)
            self.open.add(run)
        # A run that has come back once is likely to again, so it stays open while it can.
        for other in self.open - {run}:
            if not (other.interleaved and other.alive()):
                self.open.remove(other)
                other.recorder.close("FINISHED")


def _owner(loop: TrainingLoop) -> UserRun | None:
    found = user_run.current() or loop.logger_run()
    return found or (user_run.of_parent if several_ranks() else None)


def _continues(stream: Stream, source: ParamSource) -> bool:
    ids = set(map(id, source.params.layout.tensors.alive()))
    if ids == stream.positions().keys():
        return True
    # One that overlaps but was built earlier works beside the stream, as in an InfoGAN.
    return source.created_at > stream.last_tick and not ids.isdisjoint(stream.trained())


def _is_transient(run: Run, shape: Signature, bare: bool, loop: TrainingLoop) -> bool:
    lasting = [s for s in run.streams if s not in run.transient_streams.values()]
    hosts = [stream.tensors() for stream in lasting if stream.within(loop)]
    if shape in run.transient_streams:
        return any(hosts)
    return bare and any(map(names.in_a_model, hosts))


def _belongs(run: Run, source: ParamSource, naming: names.Naming, loop: TrainingLoop) -> bool:
    """Whether a new stream is part of the training in `run`, and not the next training."""
    if loop.step() is not None:
        return any(stream.within(loop) and stream.foresee(loop) for stream in run.streams)
    return any(
        source.created_at < stream.last_tick or not naming.family.isdisjoint(stream.trained())
        for stream in run.streams
    )
