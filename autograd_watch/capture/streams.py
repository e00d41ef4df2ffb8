"""A stream: the steps of one optimizer, and of those that take over its parameters."""

import math
import operator
import time
import weakref
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.nn import Module

from autograd_watch import errors, records
from autograd_watch.capture import names, schedule, shards
from autograd_watch.capture.clues.finder import Finder
from autograd_watch.capture.entry import Entry
from autograd_watch.capture.fit import Fit
from autograd_watch.capture.origins.trace import Trace
from autograd_watch.capture.reading import Reading
from autograd_watch.capture.references import TensorRef
from autograd_watch.capture.updaters import Updater, tick
from autograd_watch.measure.statistics import Statistics

if TYPE_CHECKING:
    from autograd_watch.capture.runs import Run

Signature = tuple[tuple[int, ...], ...]


def signature(parameters: Sequence[Tensor]) -> Signature:
    """Alike for copies of one model, and for one input perturbation at any batch size."""
    return tuple(tuple(p.shape[1:]) for p in parameters)


def name_tensors(tensors: Sequence[Tensor], fit: Fit) -> names.Naming:
    return errors.guarded("names", names.name, tensors, fit.model()) or names.Naming({})


class Place(NamedTuple):
    """Where a coming step will be recorded."""

    stream: "Stream"
    step: int
    positions: dict[int, int]  # From parameter id to position in the stream.


class Stream:
    def __init__(self, run: "Run", description: records.Stream, updater: Updater) -> None:
        self.run = run
        self.description = description
        self.born = updater.born
        self.signature = signature(updater.tensors())
        self.last_step: int | None = None
        self.last_tick = 0
        self.nonfinite_seen: set[bool] = set()  # A loss scaler's overflow, and any other kind.
        self.modules: dict[int, tuple[weakref.ref[Module], str]] = {}
        self._pieces: dict[int, list[int]] = {}
        self._finite = True
        self._last_snapshot: int | None = None
        self._fit: weakref.ref[Fit] | None = None
        self._positions: dict[int, tuple[TensorRef, int]] = {}
        self._placed: tuple[list[TensorRef], dict[int, int]] = [], {}
        self._order: list[int] = []
        self._trained: set[int] = set()

    def tensors(self) -> list[Tensor]:
        return [t for ref, _ in self._positions.values() if (t := ref()) is not None]

    def trained(self) -> set[int]:
        """The ids of those that have been trainable. A frozen backbone can serve many trainings."""
        tensors = set(map(id, self.tensors()))
        return tensors & self._trained if self._trained else tensors

    def positions(self, parameters: Sequence[Tensor]) -> dict[int, int]:
        """Of those that are ours. An id alone is not enough: a dead tensor's is used again."""
        known = self._positions.get
        return {id(p): held[1] for p in parameters if (held := known(id(p))) and held[0]() is p}

    def add(self, tensors: Sequence[Tensor], naming: names.Naming) -> None:
        order = {key: at for at, key in enumerate(naming.names)}
        self._trained &= set(map(id, self.tensors()))
        self._placed = [], {}
        self.modules |= names.of_modules(naming)
        was = self.description
        rows = dict(zip(was.names, zip(was.shapes, was.dtypes, strict=True), strict=True))
        index = {label: at for at, label in enumerate(rows)}
        # A tensor that has left the model, as a replaced head has, gives up its name and place.
        holders = {at: key for key, (ref, at) in self._positions.items() if ref() is not None}
        taken = {label for label, at in index.items() if holders.get(at) in naming.family}
        for tensor in sorted(tensors, key=lambda t: order.get(id(t), len(order))):
            named = naming.names.get(id(tensor))
            label = names.unused(named or f"tensor_{len(rows)}", taken if named else rows)
            taken.add(label)
            at = index.setdefault(label, len(index))
            if at in holders:
                del self._positions[holders[at]]
            self._positions[id(tensor)] = TensorRef(tensor), at
            self._pieces[at] = list(shards.piece(tensor))
            rows[label] = shards.shape(tensor), str(tensor.dtype).removeprefix("torch.")
        shapes, dtypes = (list(column) for column in zip(*rows.values(), strict=True))
        pieces = [self._pieces[at] for at in range(len(rows))]
        pieces = pieces if any(count > 1 for _, count in pieces) else []
        self.description = replace(
            was, names=list(rows), shapes=shapes, dtypes=dtypes, pieces=pieces
        )

    def take_over(self, parameters: Sequence[Tensor]) -> None:
        """Continue with a fresh copy of the tensors, matched by their order in the optimizer."""
        self._trained.clear()
        self._placed = [], {}
        pairs = zip(parameters, self._order, strict=False)
        self._positions = {id(p): (TensorRef(p), at) for p, at in pairs}

    def next_step(self, fit: Fit) -> int:
        number = fit.step()
        if number is not None:
            return number
        return 0 if self.last_step is None else self.last_step + 1

    def restarted(self, fit: Fit) -> bool:
        """Whether the framework's numbering has gone back, which makes this a new training."""
        number = fit.step()
        if number is None or self.last_step is None or number > self.last_step:
            return False
        # Within one fit a number comes twice when an optimizer steps twice in a batch.
        return number < self.last_step or not self.within(fit)

    def within(self, fit: Fit) -> bool:
        return self._fit is not None and self._fit() is fit

    def snapshot_due(self, fit: Fit, ahead: int = 0) -> bool:
        return schedule.due(self.next_step(fit) + ahead, self._last_snapshot, self.run.every)

    def snapshot_next(self) -> None:
        self._last_snapshot = None

    def _settled(self, parameters: Sequence[Tensor], fit: Fit) -> dict[int, int]:
        """The position of each, taking in any that is new. They are nearly always last step's."""
        references, positions = self._placed
        same = len(references) == len(parameters)
        if same and all(map(operator.is_, map(TensorRef.__call__, references), parameters)):
            return positions
        positions = self.positions(parameters)
        if len(positions) < len(parameters):
            new = [p for p in parameters if id(p) not in positions]
            self.add(new, name_tensors(parameters, fit))
            positions = self.positions(parameters)
        self._placed = [self._positions[key][0] for key in positions], positions
        return positions

    def place(self, updater: Updater, parameters: Sequence[Tensor], fit: Fit) -> Place:
        positions = self._settled(parameters, fit)
        if len(self._trained) < len(self._positions) or updater.stream is not self:
            self._trained.update(id(p) for p in parameters if p.requires_grad)
        if updater.stream is not self:
            updater.stream = self
            self._order = list(positions.values())
            if updater.kind != self.description.optimizer:
                self.description = replace(
                    self.description, optimizer=updater.kind, settings=updater.settings()
                )
        self._fit, self.last_tick = weakref.ref(fit), tick()
        return Place(self, self.next_step(fit), positions)

    def record(self, place: Place, reading: Reading, finder: Finder) -> None:
        """To be called after the update. What needs the model is done now, and the rest later."""
        previous, self.last_step = self.last_step, place.step
        self.run.interrupted = False
        if full := bool(reading.gradients or (reading.weights and not reading.norms)):
            self._last_snapshot = place.step
        outputs = self._by_position(reading) if reading.outputs else {}
        origin = None
        if (trace := reading.trace) is not None:
            began = previous if trace.earlier and previous is not None else place.step
            origin = self._origin(trace, began)
        entry = Entry(self.description, place.step, time.time(), place.positions, reading)
        entry.origin, entry.outputs, entry.full = origin, outputs, full
        urgent = full or origin is not None or not reading.finite()
        self.run.backlog.add(
            reading.post or None, partial(self._write, entry, finder), urgent=urgent
        )

    def _write(self, entry: Entry, finder: Finder) -> None:
        reading, was_finite = entry.reading, self._finite
        self._finite = reading.finite()
        if not self._finite:
            overflow, late = (
                reading.may_overflow(),
                reading.post is not None and reading.post.parcels,
            )
            if late and not (entry.full or overflow or overflow in self.nonfinite_seen):
                self.snapshot_next()  # Those gradients are gone, so the next are described.
            if late and was_finite and math.isnan(reading.loss or 0.0):
                entry.origin = records.Origin(entry.description.stream, entry.step, "forward")
            self.nonfinite_seen.add(overflow)
        self.run.write(entry.description, entry.records(finder.take()), entry.clock)

    def _module_name(self, module: Module | None) -> str | None:
        reference, label = self.modules.get(id(module), (None, None))
        return label if reference is not None and reference() is module else None

    def _by_position(self, reading: Reading) -> dict[int, Statistics]:
        """The outputs of this stream's own modules. New ones are added to its description."""
        index = {label: at for at, label in enumerate(self.description.activations)}
        rows = {}
        for module, part, about in reading.outputs:
            if (label := self._module_name(module())) is not None:
                rows[index.setdefault(label + part, len(index))] = about
        if len(index) > len(self.description.activations):
            self.description = replace(self.description, activations=list(index))
        return rows

    def _origin(self, trace: Trace, step: int) -> records.Origin:
        tensors = [tensor for ref in trace.parameters if (tensor := ref()) is not None]
        known = {key: self.description.names[at] for key, at in self.positions(tensors).items()}
        if strangers := [tensor for tensor in tensors if id(tensor) not in known]:
            known |= name_tensors(strangers, Fit()).names
        where = [known[id(tensor)] for tensor in tensors if id(tensor) in known]
        if trace.module is not None and (module := trace.module()) is not None:
            where = [self._module_name(module) or type(module).__name__]
        elif trace.phase in ("input", "forward"):
            where = [label.rpartition(".")[0] or label for label in where]
        return records.Origin(
            self.description.stream,
            step,
            trace.phase,
            observed=trace.observed,
            operation=trace.operation,
            where=where,
            relation=trace.relation,
            tensor=trace.tensor,
            **({} if trace.spots is None else asdict(trace.spots)),
        )
