"""Compares one stream of two runs, A and B, to find the step and layer at which they differ.

Throughout, `x` and `y` hold a value for each tensor that both runs have: `x` from run A, and `y`
from run B. A negative value (`NO_GRADIENT` or `NOT_READ`) marks an absent one.
"""

import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autograd_watch.report.digest import Track, columns_for
from autograd_watch.report.thinning import Grid, padded
from autograd_watch.schema import records
from autograd_watch.schema.records import NO_GRADIENT, NOT_READ, Floats

_SCALARS = {"lr": "the learning rate", "loss": "the loss"}
# Some gradients are zero but for rounding errors, and so differ greatly between equal runs.
_NOISE = 1e-4  # A value is treated as no smaller than this share of the largest or typical one.
_ROUNDING = 1e-6  # A gradient below this share of the largest is only a rounding error.
# A wide gap is a factor of three between median norms, for three blocks of ten steps in a row.
_WIDE_FACTOR = 3.0
_LASTING_BLOCKS = 3
_BLOCK_STEPS = 10

_Block = list[tuple[int, Floats, Floats]]  # Steps, each with its gradient norms in A and in B.


class LayerValues(NamedTuple):
    """One tensor's value of some statistic, in run A and in run B."""

    name: str
    a: float
    b: float


@dataclass(frozen=True)
class Difference:
    """A step at which the runs differ.

    The first difference has the kind "weights", "step" or "update", after what differed. The kind
    "wide" is a lasting gap in gradient norms, and "nonfinite" is a NaN or Inf in only one run.
    """

    kind: str
    step: int
    message: str
    layers: list[LayerValues] = field(default_factory=list)  # The likeliest cause first.
    statistic: str = "gradient norm"  # What the values in `layers` are.


@dataclass
class StepWithWeights:
    """A step, and its snapshot of the weights if it has one."""

    step: records.Step
    weights: records.Snapshot | None = None


def steps_with_weights(
    run: Iterable[tuple[records.Record, Track | None]], track: Track
) -> Iterator[StepWithWeights]:
    """Yield the steps of one track, from pairs of a record and the track that it belongs to."""
    current = None
    for record, owner in run:
        if owner is not track:
            continue
        if isinstance(record, records.Step):
            if current is not None:
                yield current
            current = StepWithWeights(record)
        elif isinstance(record, records.Snapshot) and current is not None:
            is_of_current_step = record.step == current.step.step
            if record.kind == "weight" and is_of_current_step:
                current.weights = record
    if current is not None:
        yield current


class StreamPair:
    """One stream of run A and the matching stream of run B, with the differences between them."""

    def __init__(self, a: Track, b: Track, tolerance: float, share: float) -> None:
        """Match the tensors by name. `share` is this pair's share of the page's size limit."""
        self.a = a
        self.b = b
        self._tolerance = tolerance
        in_b = dict(zip(b.names(), b.positions(), strict=True))
        shared = [(n, at) for n, at in zip(a.names(), a.positions(), strict=True) if n in in_b]
        self.names = [name for name, _ in shared]  # The tensors that both runs have.
        # For A and for B: those tensors' positions, and how many tensors the stream has.
        self._positions = (
            np.array([position for _, position in shared], int),
            np.array([in_b[name] for name in self.names], int),
        )
        self._sizes = len(a.description.names), len(b.description.names)
        self.ratios = Grid(columns_for(len(self.names) / share), _further_from_one)  # B over A.
        self.steps = 0  # How many have been compared.
        # Adam turns a gradient that is only rounding into a real update, which means nothing. So
        # the weights of these tensors are not compared.
        self._only_rounding = np.zeros(len(self.names), bool)
        self.found: dict[str, Difference] = {}  # By kind.
        self._block: _Block = []
        # The latest full blocks, each with its median norms in A and in B.
        self._blocks: deque[tuple[_Block, Floats, Floats]] = deque(maxlen=_LASTING_BLOCKS)

    def compare(self, in_a: Iterator[StepWithWeights], in_b: Iterator[StepWithWeights]) -> None:
        """Compare each step whose number is in both runs, and fill in `found` and `ratios`."""
        a = next(in_a, None)
        b = next(in_b, None)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            while a is not None and b is not None:
                lead_of_a = a.step.step - b.step.step
                if lead_of_a == 0:
                    self._compare_step(a, b)
                if lead_of_a <= 0:
                    a = next(in_a, None)
                if lead_of_a >= 0:
                    b = next(in_b, None)

    def _compare_step(self, a: StepWithWeights, b: StepWithWeights) -> None:
        """Look in one step for each kind of difference that has not yet been found."""
        step = a.step.step
        x = self._of_shared_tensors(0, _norms(a.step))
        y = self._of_shared_tensors(1, _norms(b.step))
        self.steps += 1
        largest = np.maximum(x, y)
        self._only_rounding = (largest > 0) & (largest < _ROUNDING * np.nanmax(largest, initial=0))
        self.ratios.add(step, _ratios(x, y))
        if not self.found.keys() & {"weights", "step", "update"}:
            # In the order of cause and effect.
            first = (
                self._weight_difference(a, b)
                or self._step_difference(a.step, b.step, x, y)
                or self._update_difference(a, b)
            )
            if first is not None:
                self.found[first.kind] = first
        if "nonfinite" not in self.found and _is_faulty(a.step) != _is_faulty(b.step):
            faulty, sound = ("A", "B") if _is_faulty(a.step) else ("B", "A")
            message = f"{faulty} has a NaN or Inf and {sound} does not."
            # Gradients flow backwards, so the last layer that has one is nearest the cause.
            layers = self._layers(np.flatnonzero(np.isnan(x) != np.isnan(y))[::-1], x, y)
            suspects = _suspects(layers, a.step, b.step)
            self.found["nonfinite"] = Difference("nonfinite", step, message, suspects)
        if "wide" not in self.found and self.names and a.step.finite and b.step.finite:
            self._check_for_wide_gap(step, x, y)

    def _of_shared_tensors(self, side: int, values: Floats) -> Floats:
        """Return the shared tensors' entries in `values`. `side` is 0 for run A and 1 for B."""
        return np.array(padded(values, self._sizes[side])[self._positions[side]], float)

    def _layers(self, rows: Iterable[int], x: Floats, y: Floats) -> list[LayerValues]:
        return [LayerValues(self.names[row], float(x[row]), float(y[row])) for row in rows]

    def _differing(self, x: Floats, y: Floats) -> list[LayerValues]:
        """Return the layers that differ by more than the tolerance, the furthest apart first.

        Of layers that are equally far apart, the last in the model comes first.
        """
        size = np.maximum(x, y)
        floor = _NOISE * np.nanmax(size, initial=0)
        gaps = np.nan_to_num(np.abs(x - y) / np.maximum(size, floor))
        gaps[(np.isnan(x) != np.isnan(y)) | ((x == NO_GRADIENT) != (y == NO_GRADIENT))] = np.inf
        gaps[(x == NOT_READ) | (y == NOT_READ)] = 0
        rows = np.flatnonzero(gaps > self._tolerance)
        return self._layers(rows[np.argsort(gaps[rows], kind="stable")][::-1], x, y)

    def _differing_weights(
        self, a: StepWithWeights, b: StepWithWeights, statistic: str
    ) -> list[LayerValues]:
        """Return the layers that differ in a statistic of the weights, if both runs measured it."""
        sides = []
        for side, snapshot in enumerate((a.weights, b.weights)):
            if snapshot is None or statistic not in snapshot.columns:
                return []
            values = np.full(self._sizes[side], NOT_READ)
            values[snapshot.tensors] = np.nan_to_num(snapshot.columns[statistic], nan=NOT_READ)
            sides.append(
                np.where(self._only_rounding, NOT_READ, self._of_shared_tensors(side, values))
            )
        return self._differing(*sides)

    def _weight_difference(self, a: StepWithWeights, b: StepWithWeights) -> Difference | None:
        """Return a difference if the weights' norms differ before this step's update."""
        if not (layers := self._differing_weights(a, b, "norm")):
            return None
        cause = (
            "the weights differ, though the gradients before agreed: look at what changes them."
            if self.steps > 1
            else "the weights differ from the outset: another seed, initialisation or checkpoint."
        )
        return Difference("weights", a.step.step, cause, layers, "weight norm")

    def _update_difference(self, a: StepWithWeights, b: StepWithWeights) -> Difference | None:
        """Return a difference if the norms of this step's updates differ."""
        if not (layers := self._differing_weights(a, b, "update_norm")):
            return None
        cause = "the gradients agree and the updates differ: look at the optimizer and clipping."
        return Difference("update", a.step.step, cause, layers, "update norm")

    def _step_difference(
        self, a: records.Step, b: records.Step, x: Floats, y: Floats
    ) -> Difference | None:
        """Return a difference if the learning rate, the loss or the gradient norms differ."""
        parts = [
            f"{words} is {shown[0]} in A and {shown[1]} in B"
            for name, words in _SCALARS.items()
            if (shown := self._if_different(getattr(a, name), getattr(b, name)))
        ]
        if layers := self._differing(x, y):
            parts.append(f"{len(layers):,} of {len(self.names):,} gradient norms differ")
            if None not in (a.loss, b.loss) and not self._if_different(a.loss, b.loss):
                parts[-1] += " while the loss agrees"
                if a.loss == b.loss and len(layers) < len(self.names):
                    # The forward pass was the same, so the cause is in the backward pass, just
                    # before it reached the last of these layers. Put that layer first.
                    layers.sort(key=lambda layer: -self.names.index(layer.name))
        elif _is_overflow(a) or _is_overflow(b):
            if _is_overflow(a) != _is_overflow(b):
                side = "A" if _is_overflow(a) else "B"
                parts.append(f"only {side}'s loss scaler skips this step, which is routine")
        elif not self.names and (shown := self._if_different(a.grad_norm, b.grad_norm)):
            parts.append(f"the gradient norm is {shown[0]} in A and {shown[1]} in B")
        elif (a.grad_norm_clipped or b.grad_norm_clipped) and (
            shown := self._if_different(_applied_norm(a), _applied_norm(b))
        ):
            parts.append(f"the norm after any clipping is {shown[0]} in A and {shown[1]} in B")
        if parts and a.caveat != b.caveat:
            marked = zip("AB", (a.caveat, b.caveat), strict=True)
            parts += [f"{side}'s step is marked {caveat}" for side, caveat in marked if caveat]
        if not parts:
            return None
        return Difference("step", a.step, f"{'; '.join(parts)}.", _suspects(layers, a, b))

    def _if_different(self, a: float | None, b: float | None) -> tuple[str, str] | None:
        """Return both values as text if they differ by more than the tolerance, or else None."""
        if a is None or b is None or math.isclose(a, b, rel_tol=self._tolerance):
            return None
        return None if math.isnan(a) and math.isnan(b) else tell_apart(a, b)

    def _check_for_wide_gap(self, step: int, x: Floats, y: Floats) -> None:
        """Add a step to the current block, and look for a wide gap whenever a block is full.

        Runs with different seeds differ at once. What matters then is a gap that lasts.
        """
        self._block.append((step, x, y))
        if len(self._block) < _BLOCK_STEPS:
            return
        _, xs, ys = zip(*self._block, strict=True)
        self._blocks.append((self._block, np.median(xs, axis=0), np.median(ys, axis=0)))
        self._block = []
        # From here on, `xs` and `ys` have a row of medians for each block.
        blocks, xs, ys = zip(*self._blocks, strict=True)
        floor = _NOISE * max(np.median(xs), np.median(ys), 0)
        gaps = np.log(np.maximum(ys, floor) / np.maximum(xs, floor))
        gaps[(np.array(xs) == NOT_READ) | (np.array(ys) == NOT_READ)] = 0
        # Each tensor's smallest gap. It is positive only if all blocks differ in one direction.
        least = np.maximum(gaps.min(axis=0), -gaps.max(axis=0))
        rows = np.flatnonzero(least >= math.log(_WIDE_FACTOR))
        if len(blocks) == _LASTING_BLOCKS and len(rows):
            layers = self._layers(rows[np.argsort(-least[rows])], *np.median([xs, ys], axis=1))
            message = (
                f"{len(rows):,} of {len(self.names):,} gradient norms are at least "
                f"{_WIDE_FACTOR:g} times apart, "
                f"for {_BLOCK_STEPS * _LASTING_BLOCKS} steps or more."
            )
            began = _first_wide_step(blocks[0], rows)
            self.found["wide"] = Difference("wide", began, message, layers, "median gradient norm")


def _suspects(layers: list[LayerValues], a: records.Step, b: records.Step) -> list[LayerValues]:
    """Return those layers, or none if a loss is NaN or Inf, since that spoils every gradient."""
    return layers if all(math.isfinite(step.loss or 0.0) for step in (a, b)) else []


def _first_wide_step(block: _Block, rows: Iterable[int]) -> int:
    """Return the block's first step at which any of these tensors is wide apart.

    A block's median can be wide apart although its first few steps agree exactly.
    """
    for step, x, y in block:
        if any(max(x[row], y[row]) > _WIDE_FACTOR * max(min(x[row], y[row]), 0) for row in rows):
            return step
    return block[0][0]


def _is_overflow(step: records.Step) -> bool:
    """Return whether a loss scaler skipped this step for an overflow, which is routine.

    A scaler also skips a step whose loss is NaN, and that is not routine.
    """
    by_a_scaler = step.skipped and step.loss_scale is not None
    return by_a_scaler and not step.finite and math.isfinite(step.loss or 0.0)


def _is_faulty(step: records.Step) -> bool:
    """Return whether a step has a NaN or Inf that is not a loss scaler's routine overflow."""
    return not (step.finite or _is_overflow(step))


def _norms(step: records.Step) -> Floats:
    """Return each tensor's gradient norm. Those of an overflow count as not read."""
    return np.full(len(step.norms), NOT_READ) if _is_overflow(step) else step.norms


def _applied_norm(step: records.Step) -> float | None:
    """Return the gradient norm after any clipping."""
    return step.grad_norm_clipped or step.grad_norm


def tell_apart(a: float, b: float) -> tuple[str, str]:
    """Return two numbers as text, with as many digits as it takes for them to differ."""
    pairs = ((f"{a:.{digits}g}", f"{b:.{digits}g}") for digits in range(4, 18))
    return next((pair for pair in pairs if pair[0] != pair[1]), (f"{a:.4g}", f"{b:.4g}"))


def _ratios(x: Floats, y: Floats) -> Floats:
    """Return each tensor's norm in B divided by that in A. A missing gradient counts as zero."""
    ratios = np.where(x == y, 1.0, np.maximum(y, 0) / np.maximum(x, 0))
    ratios[(x <= 0) & (y <= 0)] = 1.0
    ratios[(x == NO_GRADIENT) & (y == NO_GRADIENT)] = NO_GRADIENT
    ratios[(x == NOT_READ) | (y == NOT_READ)] = NOT_READ
    return ratios


def _further_from_one(one: Floats, other: Floats) -> Floats:
    """Return, for each tensor, the ratio that is further from 1. A NaN wins over any number."""

    def distance(ratios: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.where(ratios < 0, ratios, np.abs(np.log(ratios)))

    return np.where(np.isnan(other) | (distance(other) > distance(one)), other, one)
