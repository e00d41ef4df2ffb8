"""Checks that the gradients we record are the ones that backward left.

No adapter can know every library's way of clipping, scaling or masking. Most edits change a
gradient's version, which costs nothing to see on every step. One through `.data` does not, so
values are compared too: on the first steps, and now and then after.

An edit through `.data` is missed if it changes nothing on the steps that are compared. So is any
edit after clipping by value, or of 16-bit gradients. Before torch 2.6, an edit between clipping and
the update counts as part of the clipping.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autograd_watch.capture.core.step_data import BySlot, GradData, after_scalings
from autograd_watch.capture.params.layouts import Layout
from autograd_watch.measure import tensors
from autograd_watch.measure.backend import Backend
from autograd_watch.measure.pending import Later, derive
from autograd_watch.measure.tensors import Number

EDITED = "gradients-edited"

_LONGEST_GAP = 101  # Steps. A prime, so that no edit on every so many steps always falls between.
_MOST_READS = 256  # For one step. An optimizer may never make it.
_SAME_NORM = 1e-4  # The accuracy of our figures.
_SAME_VALUE = 1e-2  # Dividing by a loss scale rounds a 16-bit value.
_SAMPLED = 8  # Values of each tensor, which show an edit that keeps the norm.


class _Fingerprint(NamedTuple):
    """The norms of the unscaled gradients, and a few values of each."""

    norms: BySlot[float]
    samples: Later[list[list[float]]]


class EditProbe:
    """Adds the caveat to those of one optimizer's steps whose gradients were edited."""

    def __init__(self) -> None:
        self.due = True  # Whether the coming step's values are to be compared.
        self.thorough = True  # Whether they are to be compared after clipping too.
        self.hidden = False  # An edit has changed no version, so any later step may have one.
        self.steps = 0
        self.after_pass: _Fingerprint | None = None  # As the last backward pass left them.
        self._were_zeroed = False  # Just before the coming step, which is no edit.
        # Whether a new version has always meant new values. If not, each such step is compared.
        self._versions_mean_edits: bool | None = None
        self._next_due = 1  # These two are counts of steps.
        self._next_thorough = 1
        self._reads = 0

    def steps_until_due(self) -> int:
        return 0 if self.due else self._next_due - self.steps

    def end_step(self) -> bool:
        """Count a step, and return whether its gradients had been zeroed just before it."""
        self.steps += 1
        if self.due or self.steps >= self._next_due:
            self._schedule()
        were_zeroed = self._were_zeroed
        self._were_zeroed = False
        return were_zeroed

    def _schedule(self) -> None:
        self.due = self.steps >= self._next_due
        self.thorough = self.steps >= self._next_thorough
        if self.thorough:
            self._next_thorough = self.steps + min(self.steps // 2 + 1, _LONGEST_GAP)
        self._next_due = self._next_thorough
        self._reads = 0

    def after_backward(self, layout: Layout, backend: Backend, loss_scale: Number) -> None:
        """Note the gradients' norms and a few of their values."""
        self._reads += 1
        by_slot = layout.of_backward().grads().by_slot
        grads = list(by_slot.values())
        if grads and not self.hidden and self._reads <= _MOST_READS:
            norms = BySlot(list(by_slot), backend.norms(grads, loss_scale))
            self.after_pass = _Fingerprint(norms, _samples(grads, backend, loss_scale))

    def compare(
        self,
        data: GradData,
        grads: dict[int, Tensor],
        backend: Backend,
        loss_scale: Number,
        versions_changed: bool,
    ) -> None:
        """Compare `grads`, from which `data` was measured, with those that backward left."""
        before = self.after_pass
        self.after_pass = None
        if versions_changed and not self._versions_mean_edits:
            self._next_due = self.steps + 1
        self._were_zeroed = versions_changed and data.norms is None
        if self._were_zeroed:
            return
        if self.hidden or (versions_changed and before is None):
            data.mark(EDITED)
        elif before is not None and data.norms is not None:
            slots = before.norms.slots
            samples = _samples([grads.get(slot) for slot in slots], backend, loss_scale)
            judge = partial(self._judge, data, slots, versions_changed)
            data.probes += (
                derive(judge, before.norms.figures, before.samples, data.norms.figures, samples),
            )

    def compare_clipped(self, data: GradData, by_factors: GradData, versions_changed: bool) -> None:
        """Compare the norms that were read after clipping with those that its factors give."""
        norms = by_factors.norms
        scalings = by_factors.scalings
        reread = data.reread
        if norms is None or reread is None:
            return

        def judge(before: list[float], after: list[float], *_: object) -> None:
            expected = after_scalings(dict(zip(norms.slots, before, strict=True)), scalings)
            found = dict(zip(reread.slots, after, strict=True))
            # Clipping spreads a NaN in its own way.
            if not math.isnan(sum(before)) and not _same_norms(expected, found):
                self._found(data, versions_changed)

        totals = (scaling.total_norm for scaling in scalings)
        data.probes += (derive(judge, norms.figures, reread.figures, *totals),)

    def _judge(
        self, data: GradData, slots: list[int], versions_changed: bool, *figures: Any
    ) -> None:
        norms_then, samples_then, norms_now, samples_now = figures
        assert data.norms is not None
        then = dict(zip(slots, norms_then, strict=True))
        now = dict(zip(data.norms.slots, norms_now, strict=True)) | dict.fromkeys(data.absent, 0.0)
        frozen_since = then.keys() - now.keys()
        then = {slot: norm for slot, norm in then.items() if slot not in frozen_since}
        self._were_zeroed = any(then.values()) and not any(now.values())
        same = _same_norms(then, now) and all(map(_same_values, samples_then, samples_now))
        if not (same or self._were_zeroed):
            self._found(data, versions_changed)
        elif versions_changed or self._were_zeroed:
            self._versions_mean_edits = False

    def _found(self, data: GradData, versions_changed: bool) -> None:
        data.mark(EDITED)
        if versions_changed and self._versions_mean_edits is None:
            self._versions_mean_edits = True
        self.hidden |= not versions_changed


def _samples(
    grads: Sequence[Tensor | None], backend: Backend, loss_scale: Number
) -> Later[list[list[float]]]:
    """Return a few unscaled values of each gradient. They leave the device as one tensor."""
    parts = [None if grad is None else _sample(grad) for grad in grads]
    sizes = [0 if part is None else len(part) for part in parts]
    present = [part for part in parts if part is not None]
    if not present:
        return [[] for _ in parts]
    values = torch.cat([part.to(present[0].device) for part in present]).float()
    divisor = backend.fetch(loss_scale) if isinstance(loss_scale, Tensor) else loss_scale

    def split(flat: list[float], scale: float) -> list[list[float]]:
        each = iter(flat)
        return [[next(each) / (scale or math.nan) for _ in range(size)] for size in sizes]

    return derive(split, backend.fetch(values), divisor)


def _sample(grad: Tensor) -> Tensor:
    flat = tensors.stored(grad).reshape(-1)
    values = tensors.real(flat[:: len(flat) // _SAMPLED | 1][:_SAMPLED])
    # A view takes no launch. But one of a reshaped copy would keep all of that alive.
    return values if grad.layout == torch.strided and grad.is_contiguous() else values.clone()


def _same_norms(then: dict[int, float], now: dict[int, float]) -> bool:
    """A missing gradient counts as one of zeros."""
    for slot in then.keys() | now.keys():
        a = then.get(slot, 0.0)
        b = now.get(slot, 0.0)
        both_nan = math.isnan(a) and math.isnan(b)
        if not (both_nan or math.isclose(a, b, rel_tol=_SAME_NORM, abs_tol=1e-35)):
            return False
    return True


def _same_values(then: list[float], now: list[float]) -> bool:
    """This ignores NaN, since the norms show whether one has come or gone."""
    margin = _SAME_VALUE * max(map(abs, then), default=0.0) + 1e-35
    return not any(abs(a - b) > margin for a, b in zip(then, now, strict=False))
