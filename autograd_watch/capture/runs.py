"""Decides which run and stream a step belongs to. docs/runs.md gives the rules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from autograd_watch import records
from autograd_watch.capture import names, user_run
from autograd_watch.capture.activations import Activations
from autograd_watch.capture.backlog import Backlog
from autograd_watch.capture.fit import Fit
from autograd_watch.capture.group import several_ranks
from autograd_watch.capture.reading import Reading
from autograd_watch.capture.streams import Place, Signature, Stream, name_tensors, signature
from autograd_watch.capture.updaters import Updater, Updaters
from autograd_watch.capture.user_run import UserRun
from autograd_watch.measure.transit import Post, unsynced

_MOST_BARE_TRAININGS = 10
_MOST_EXPECTED_PEERS = 3  # Some optimizers never step, and must not take all the MLflow series.


class Sink(Protocol):
    """Where a run's records go. Writing after `end` resumes the run."""

    every: int | None
    stream_names: set[str]  # Those in use in its MLflow run, by earlier journals too.

    def write(
        self, description: records.Stream, found: Sequence[records.Record], clock: int
    ) -> None:
        """All the records of one step, with `group.clock()` as of its update."""

    def write_epoch(self, epoch: records.Epoch) -> None: ...

    def end(self, status: str) -> None: ...

    def explain(self, stream: str, step: int) -> str | None:
        """The finding about a non-finite step that has just been written."""


class Run:
    def __init__(self, sink: Sink, owner: str | None, backlog: Backlog) -> None:
        self.backlog = backlog
        self.write, self.every, self._sink = sink.write, sink.every, sink
        self.explain = sink.explain
        self.owner = owner  # The id of the user's run, if it is theirs.
        self.streams: list[Stream] = []
        self.names = sink.stream_names
        self.last_epoch: float | None = None
        # Optimizers that are built anew between this run's steps: an inner loop, an attack.
        # They share a stream, or there would be a run for each.
        self.guests: dict[Signature, Stream | None] = {}
        self.interleaved = False
        self.interrupted = False

    def end(self, status: str) -> None:
        status = "KILLED" if self.interrupted and status == "FINISHED" else status
        self.backlog.add(None, partial(self._sink.end, status), urgent=True)

    def write_epoch(self, epoch: records.Epoch) -> None:
        self.backlog.add(None, partial(self._sink.write_epoch, epoch), urgent=True)

    def alive(self) -> bool:
        self.streams = [stream for stream in self.streams if stream.tensors()]
        return bool(self.streams)


class Runs:
    def __init__(
        self,
        open_sink: Callable[[UserRun | None], Sink],
        updaters: Updaters,
        backlog: Backlog,
        *,
        patient: bool,
    ) -> None:
        self.backlog, self._patient = backlog, patient
        self._open_sink = open_sink
        self._updaters = updaters
        self._ours: list[Run] = []
        self._theirs: dict[str, Run] = {}
        self._open: set[Run] = set()
        self._bare_in_a_row = 0
        self.latest: Stream | None = None
        self.activations = Activations()

    def late(self, updater: Updater) -> bool:
        """Whether its figures are left to arrive by themselves.

        Float16 weights are checked after each update, so their device is waited for.
        """
        some = updater.parameters() if self._patient else []
        return bool(some) and unsynced(some[0]) and some[0].dtype != torch.float16

    def reading(self, updater: Updater) -> Reading:
        return Reading(Post() if self.late(updater) else None)

    def snapshot_near(self, fit: Fit) -> bool:
        """Whether a forward pass may belong to a snapshot. Some steps are recorded one late."""
        if self.latest is None or self._updaters.newest > self.latest.last_tick:
            return True
        streams = [stream for run in self._open for stream in run.streams]
        streams = sorted(streams, key=lambda stream: -stream.last_tick)[: _MOST_EXPECTED_PEERS + 1]
        return any(s.snapshot_due(fit, ahead=1) or s.restarted(fit) for s in streams)

    def find(self, updater: Updater, parameters: Sequence[Tensor], fit: Fit) -> Stream | None:
        """The stream that this updater's next step continues. Nothing is created."""
        return self._find(updater, parameters, fit, _owner(fit))

    def place(self, updater: Updater, parameters: Sequence[Tensor], fit: Fit) -> Place:
        owner = _owner(fit)
        stream = self._find(updater, parameters, fit, owner)
        if stream is None:
            stream = self._begin(updater, parameters, fit, owner)
        if stream is not self.latest:
            self._switch(stream)
        return stream.place(updater, parameters, fit)

    def end(self, status: str) -> None:
        """Only the run that was training can have failed; the others had finished."""
        while self._open:
            run = self._open.pop()
            training = run.interleaved or (self.latest and self.latest.run is run)
            run.end(status if training else "FINISHED")
        self.backlog.write_all()

    def _candidates(self, owner: UserRun | None) -> list[Run]:
        if owner is None:
            return self._ours
        return [self._theirs[owner.run_id]] if owner.run_id in self._theirs else []

    def _find(
        self, updater: Updater, parameters: Sequence[Tensor], fit: Fit, owner: UserRun | None
    ) -> Stream | None:
        stream = updater.stream
        if stream is None or stream.run.owner != (owner and owner.run_id):
            streams = [s for run in self._candidates(owner) for s in run.streams]
            matches = [s for s in streams if _continues(s, updater, parameters)]
            stream = max(matches, key=lambda s: s.last_tick, default=None)
        return None if stream is None or stream.restarted(fit) else stream

    def _begin(
        self, updater: Updater, parameters: Sequence[Tensor], fit: Fit, owner: UserRun | None
    ) -> Stream:
        runs = self._candidates(owner)
        run = self.latest.run if self.latest and self.latest.run in runs else None
        if owner is not None and runs:
            run = runs[0]
        shape = signature(parameters)
        bare = not names.in_a_model(parameters)
        guest = run is not None and _is_guest(run, shape, bare, fit)
        # An attack on a frozen model optimises a new tensor for each batch.
        self._bare_in_a_row = self._bare_in_a_row + 1 if bare else 0
        guest = guest or (run is not None and self._bare_in_a_row > _MOST_BARE_TRAININGS)
        if run is not None and guest and (stream := run.guests.get(shape)) is not None:
            stream.take_over(parameters)
            return stream
        naming = name_tensors(parameters, fit)
        if run is None or not (owner or guest or _belongs(run, updater, naming, fit)):
            run = self._new_run(owner)
        stream = Stream(run, self._describe(run, updater, naming), updater)
        stream.add(parameters, naming)
        run.streams.append(stream)
        run.names.add(stream.description.stream)
        if guest:
            run.guests[shape] = stream
        return stream

    def _new_run(self, owner: UserRun | None) -> Run:
        sink = self._open_sink(owner and user_run.located(owner))
        run = Run(sink, owner and owner.run_id, self.backlog)
        if owner is None:
            self._ours = [*(other for other in self._ours if other.alive()), run]
        else:
            self._theirs[owner.run_id] = run
        return run

    def _describe(self, run: Run, updater: Updater, naming: names.Naming) -> records.Stream:
        wish = naming.part or "tensors"
        # Muon and AdamW on one model are told apart by the optimizer.
        if any(
            other.description.optimizer != updater.kind
            and not naming.family.isdisjoint(map(id, other.tensors()))
            and (wish in run.names or wish == naming.model)
            for other in run.streams
        ):
            wish = updater.kind
        others = {id(tensors[0]) for tensors in self._updaters.yet_to_step(updater.born)}
        others -= set(map(id, updater.parameters()))
        return records.Stream(
            stream=names.unused(wish, run.names),
            model=naming.model,
            optimizer=updater.kind,
            settings=updater.settings(),
            names=[],
            shapes=[],
            dtypes=[],
            peers=len(run.streams) + 1 + min(len(others), _MOST_EXPECTED_PEERS),
            first=not run.names,
        )

    def _switch(self, stream: Stream) -> None:
        previous, self.latest = self.latest, stream
        run = stream.run
        if stream.last_tick and previous is not None and previous.born > stream.last_tick:
            run.guests.setdefault(previous.signature, previous if previous.run is run else None)
        if run not in self._open:
            run.interleaved = bool(stream.last_tick)
            self._open.add(run)
        # A run that has come back once is likely to again, so it stays open while it can.
        for other in [other for other in self._open if other is not run]:
            if not (other.interleaved and other.alive()):
                self._open.remove(other)
                other.end("FINISHED")


def _owner(fit: Fit) -> UserRun | None:
    found = user_run.current() or fit.logger_run()
    return found or (user_run.of_parent if several_ranks() else None)


def _continues(stream: Stream, updater: Updater, parameters: Sequence[Tensor]) -> bool:
    if len(stream.positions(parameters)) == len(parameters) == len(stream.tensors()):
        return True
    # One that overlaps but was built earlier works beside the stream, as in an InfoGAN.
    return updater.born > stream.last_tick and not stream.trained().isdisjoint(map(id, parameters))


def _is_guest(run: Run, shape: Signature, bare: bool, fit: Fit) -> bool:
    hosts = [s.tensors() for s in run.streams if s not in run.guests.values() and s.within(fit)]
    if shape in run.guests:
        return any(hosts)
    return bare and any(map(names.in_a_model, hosts))


def _belongs(run: Run, updater: Updater, naming: names.Naming, fit: Fit) -> bool:
    """Whether a new stream is part of the training in `run`, and not the next training."""
    if fit.step() is not None:
        return any(stream.within(fit) and not stream.restarted(fit) for stream in run.streams)
    return any(
        updater.born < stream.last_tick or not naming.family.isdisjoint(stream.trained())
        for stream in run.streams
    )
