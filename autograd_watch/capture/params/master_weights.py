"""The layout of an optimizer that holds float32 or CPU copies of a model's parameters.

An optimizer's tensors are taken for master weights if they have the values of a model's parameters
at the first backward pass. Each must be a wider copy of one, a copy on another device, or a flat
tensor that packs several in the model's order. Tensors that begin alike, such as zero biases, are
paired by their order.

If they cannot be paired, they are named `tensor_N` and there is no loss. The loss is also left out
if several passes are added up in the masters' gradients, or if a float16 model's loss scale cannot
be seen.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from autograd_watch.capture.core.tensor_ref import WeakTensors
from autograd_watch.capture.params import names
from autograd_watch.capture.params.layouts import Grads, Layout
from autograd_watch.capture.params.readable import has_values, readable, sharded
from autograd_watch.measure.backends import cpu
from autograd_watch.measure.tensors import Number, stored

_COMPARED = 64  # How many values of two tensors are compared.
# A factor that is small, or round in decimal, may be a weight that the loss is meant to have.
_LEAST_LOSS_SCALE = 64
_LEAST_FLOAT16_SCALE = 2**14  # With float16 weights, a factor this large need be no power of two.


class _MasterCopy(NamedTuple):
    """Says where a parameter's master copy lies."""

    master: int  # Its index among the optimizer's tensors.
    span: slice | None = None  # Of a flat master, which packs several.


class MasterWeights(Layout):
    """A layout that takes its names from the model, and its weights from the master copies.

    Backward fills the model's gradients, and the script then copies them to the masters, so either
    side may be the one to read.
    """

    def __init__(
        self, masters: Sequence[Tensor], originals: Sequence[Tensor], copies: Sequence[_MasterCopy]
    ) -> None:
        super().__init__(masters)
        self.model = Layout(originals)
        self.tensors = self.model.tensors
        self.is_direct = False
        self._masters = Layout(masters)
        self._copies = copies
        self._holders = WeakTensors([*masters, *originals])
        self._shapes = [original.shape for original in originals]
        self._is_half = any(tensor.dtype == torch.float16 for tensor in originals)
        self._scales_by_hand = False
        self._copied_late: bool | None = None
        self._scaled_norm = math.nan  # Of the model's gradients, as backward left them.
        self._clips_unscaled: bool | None = None

    def of_backward(self) -> Layout:
        return self.model

    def scale_by_hand(self, factor: float | None) -> float | None:
        """Return `factor` if it is a loss scale that the script applies by hand, and else None.

        `factor` is the number by which the loss was last multiplied, if there is one.
        """
        if factor is not None and factor >= _LEAST_LOSS_SCALE:
            is_power_of_two = math.frexp(factor)[0] == 0.5
            self._scales_by_hand |= is_power_of_two or (
                self._is_half and factor >= _LEAST_FLOAT16_SCALE
            )
        return factor if self._scales_by_hand else None

    @property
    def needs_scaling(self) -> bool:
        """Whether its loss is sure to be scaled: by hand, if not by a `GradScaler`."""
        return self._is_half or self._scales_by_hand

    def after_scaled_backward(self) -> None:
        """Note the norm of the model's gradients, which the script may clear before it clips."""
        self._scaled_norm = _total_norm(self.model) if self._clips_unscaled is None else math.nan

    def clips_unscaled(self, loss_scale: Number) -> bool | None:
        """Return whether the masters' gradients, which are about to be clipped, have been unscaled.

        The first finite step shows what the script does. Until then the result is None.
        """
        scaled_norm = self._scaled_norm
        self._scaled_norm = math.nan
        if scaled_norm > 0 and float(loss_scale) > 0:
            share = _total_norm(self) / scaled_norm
            if math.isclose(share, 1 / float(loss_scale), rel_tol=0.01):
                self._clips_unscaled = True
            elif math.isclose(share, 1.0, rel_tol=0.01):
                self._clips_unscaled = False
        return self._clips_unscaled

    def copied_late(self) -> bool:
        """Return whether the optimizer copies the gradients to the masters inside its step.

        The first step that has a non-zero gradient shows that.
        """
        if self._copied_late is None:
            if _has_nonzero_grad(self._masters):
                self._copied_late = False
            elif _has_nonzero_grad(self.model):
                self._copied_late = True
        return bool(self._copied_late)

    def grads(self, frozen: bool = False) -> Grads:
        if self._copied_late:
            return self.model.grads()
        masters = self._masters.grads()
        absent = [slot for slot, copy in enumerate(self._copies) if copy.master in masters.absent]
        return Grads(self._by_slot(masters.by_slot), absent, masters.unreadable)

    def weights(self) -> dict[int, Tensor]:
        return self._by_slot(self._masters.weights())

    def _by_slot(self, by_master: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return each parameter's part of the masters' weights or gradients."""
        found = {}
        for slot, (master, span) in enumerate(self._copies):
            if master in by_master:
                whole = by_master[master]
                part = whole if span is None else whole.reshape(-1)[span].view(self._shapes[slot])
                found[slot] = part
        return found

    def parameters(self) -> list[Tensor]:
        return self._slots.alive()

    def side_of(self, grads: Sequence[Tensor]) -> Layout:
        """Return the layout that reads `grads`: this one for the masters', else the model's."""
        of_masters = set(map(id, self._masters.whole_grads()))
        return self.model if of_masters.isdisjoint(map(id, grads)) else self


def _has_nonzero_grad(layout: Layout) -> bool:
    return any(stored(grad).any() for grad in layout.grads().by_slot.values())


def _total_norm(layout: Layout) -> float:
    return math.hypot(*cpu.norms(list(layout.grads().by_slot.values())))


def pair(
    masters: Sequence[Tensor], leaves: Sequence[Tensor], *, was_paired: bool
) -> MasterWeights | None:
    """Return a layout if `masters` are copies of a model's parameters, and None when unsure.

    `leaves` are the tensors that a backward pass reached, by which the model is found. That search
    is slow, so it is made only with `was_paired`, or if the largest master is a copy of a leaf.
    """
    if not leaves or not all(readable(master) and not sharded(master) for master in masters):
        return None
    unreached = set(map(id, masters)) - set(map(id, leaves))
    largest = max((m for m in masters if id(m) in unreached), key=Tensor.numel, default=None)
    if largest is None:
        return None
    if not (
        was_paired or any(_is_copy(largest, leaf) or _holds_at(largest, leaf) for leaf in leaves)
    ):
        return None
    models = [root for _, root in names.name(leaves).roots]
    candidates = [p for model in models for p in model.parameters() if has_values(p)] or leaves
    return _pair_one_to_one(masters, candidates) or _pair_flat(masters, candidates)


def _pair_one_to_one(
    masters: Sequence[Tensor], candidates: Sequence[Tensor]
) -> MasterWeights | None:
    """Return a layout if each master is a copy of one candidate."""
    free = dict(enumerate(candidates))
    originals = []
    certain = []  # The positions of the matrices that had only one match.
    ties = False
    for master in masters:
        matches = [at for at, each in free.items() if each is master]
        matches = matches or [at for at, each in free.items() if _is_copy(master, each)]
        if not matches:
            return None
        originals.append(free.pop(matches[0]))
        if master.dim() > 1 and len(matches) == 1:
            certain.append(matches[0])
        ties |= len(matches) > 1
    # Biases that all begin as zeros can only be paired by their order, if the matrices keep theirs.
    if ties and not all(a < b for a, b in pairwise(certain)):
        return None
    return MasterWeights(masters, originals, list(map(_MasterCopy, range(len(masters)))))


def _pair_flat(masters: Sequence[Tensor], candidates: Sequence[Tensor]) -> MasterWeights | None:
    """Return a layout if each master packs some of the candidates, in the model's order."""
    copies: dict[int, _MasterCopy] = {}
    for index, master in enumerate(masters):
        start = 0
        for at, each in enumerate(candidates):
            if at not in copies and _holds_at(master, each, start):
                copies[at] = _MasterCopy(index, slice(start, start + each.numel()))
                start += each.numel()
        if start != master.numel():
            return None
    order = sorted(copies)
    return MasterWeights(masters, [candidates[at] for at in order], [copies[at] for at in order])


def _is_copy(master: Tensor, original: Tensor) -> bool:
    """Return whether `master` has the values of `original`, in a wider type or on another device.

    A copy of the same type on the same device is a second model, as a teacher is.
    """
    wider = master.element_size() > original.element_size()
    if master.shape != original.shape or not (wider or master.device != original.device):
        return False
    return master.layout == torch.strided and _same_values(master.reshape(-1), original)


def _holds_at(master: Tensor, original: Tensor, start: int = 0) -> bool:
    """Return whether a flat master holds `original` from `start` on, and other values too."""
    size = original.numel()
    is_flat = master.layout == torch.strided and master.numel() in master.shape
    if not is_flat or not 0 < size < master.numel() or start + size > master.numel():
        return False
    return _same_values(master.reshape(-1)[start : start + size], original)


def _same_values(flat: Tensor, original: Tensor) -> bool:
    """Return whether evenly spaced values of `flat` round to those of `original`."""
    if not readable(original) or original.layout != torch.strided:
        return False
    stride = len(flat) // _COMPARED | 1
    expected = original.reshape(-1)[::stride].cpu()
    return torch.equal(flat[::stride].cpu().to(expected.dtype), expected)
