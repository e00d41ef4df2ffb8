"""The backend that never waits: figures are reduced on the device, and arrive a step later."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from autograd_watch.core import errors
from autograd_watch.measure import transit
from autograd_watch.measure.backends import cuda_blocks, cuda_kernel, cuda_slots, kernel_approval
from autograd_watch.measure.backends.cpu import Cpu
from autograd_watch.measure.backends.cuda_compile import MOST_TENSORS
from autograd_watch.measure.backends.cuda_kernel import Kernel
from autograd_watch.measure.pending import Later, derive, on_host, scalars_on_host
from autograd_watch.measure.stats import TensorStats
from autograd_watch.measure.tensors import (
    DEVICE_BLOCK,
    FLOAT32_OR_NARROWER,
    Number,
    in_memory_order,
)
from autograd_watch.measure.torch_compat import foreach_norm
from autograd_watch.measure.updates import NO_UPDATE, Update, WeightSample, sample_size

T = TypeVar("T")

_MANY_VALUES = 300_000_000  # A snapshot of so many takes about two thousand launches.

Batch = dict[int, Tensor]
"""Some of a list's tensors, by their places in it."""


class Cuda:
    """The `Backend` that returns `Pending` figures, and never waits for the device.

    A list that holds a sparse, float64, complex or CPU tensor goes to `fallback`, which does wait.
    """

    is_async = True

    def __init__(self, fallback: Cpu) -> None:
        self._fallback = fallback
        self._kernels: dict[tuple[torch.device, torch.dtype], Kernel | None] = {}

    def norms(self, some: Sequence[Tensor], loss_scale: Number) -> Later[list[float]]:
        groups = _groups(some)
        if groups is None:
            return self._fallback.norms(some, loss_scale)
        scale = self.fetch(loss_scale.reshape(())) if isinstance(loss_scale, Tensor) else loss_scale
        parts = []
        for group in groups:
            # In float64 no square overflows, so an Inf here means an Inf there.
            found = foreach_norm(list(group.values()), 2, dtype=torch.float64)
            parts.append(derive(_unscaled, scalars_on_host(found), scale))
        return _in_order([0.0] * len(some), groups, parts)

    def prepare(self, weight: Tensor) -> Kernel | None:
        """Return the fused kernel for such tensors, if it is wanted. Start compiling it if new."""
        key = weight.device, weight.dtype
        if key not in self._kernels:
            self._kernels[key] = errors.process.call("fused-kernel", self._new_kernel, *key)
        return self._kernels[key]

    def _new_kernel(self, device: torch.device, dtype: torch.dtype) -> Kernel | None:
        option = self._fallback.kernels
        may_be_approved = option == "auto" and device.type == "cuda"
        is_wanted = option == "fused" or (may_be_approved and kernel_approval.is_approved(device))
        return Kernel(device, dtype) if is_wanted and dtype in FLOAT32_OR_NARROWER else None

    def _suggest_kernel(self, group: Batch, device: torch.device) -> None:
        is_large = sum(map(Tensor.numel, group.values())) >= _MANY_VALUES
        if is_large and self._fallback.kernels == "auto" and device.type == "cuda":
            message = (
                "each snapshot of this model takes thousands of launches, where our fused kernel "
                f"takes a few. To test it on this GPU and then use it, run once: "
                f"autograd-watch doctor --device {device}"
            )
            errors.process.warn("kernel-untested", message, "note")

    def describe(self, some: Sequence[Tensor], loss_scale: Number) -> Later[list[TensorStats]]:
        groups = _groups(some)
        if groups is None:
            return self._fallback.describe(some, loss_scale)
        batches = []
        parts = []
        for group in groups:
            first = next(iter(group.values()))
            scale, divisor = cuda_slots.scale_on(first.device, loss_scale)
            sent_scale = on_host(scale) if isinstance(scale, Tensor) else scale
            kernel = self.prepare(first)
            if kernel is None:
                self._suggest_kernel(group, first.device)
            for batch, results in _reduce(group, kernel, divisor):
                batches.append(batch)
                parts.append(derive(cuda_slots.unpack, results, sent_scale))
        return _in_order([cuda_slots.EMPTY] * len(some), batches, parts)

    def updates(self, pairs: Sequence[tuple[WeightSample, Tensor]]) -> Later[list[Update]]:
        groups = _groups([sample.before for sample, _ in pairs])
        if groups is None:
            return self._fallback.updates(pairs)
        together = DEVICE_BLOCK // sample_size(len(pairs))
        batches = []
        parts = []
        for befores in chain.from_iterable(_split(group, together) for group in groups):
            afters: Batch = {}
            for at in befores:
                sample, weight = pairs[at]
                after = sample.after(weight)
                if after is not None:
                    afters[at] = after
            if afters:
                samples = [pairs[at][0] for at in afters]
                found = changes([befores[at] for at in afters], list(afters.values()))
                batches.append(list(afters))  # The places alone, so that the copies are freed.
                parts.append(derive(_figures, samples, on_host(found)))
        return _in_order([NO_UPDATE] * len(pairs), batches, parts)

    def fetch(self, small: Tensor) -> Later[Any]:
        if not transit.is_async(small):
            return small.tolist()
        return derive(np.ndarray.tolist, on_host(small.to(torch.float64, copy=True)))


def changes(before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
    """Return a row for each pair of flat tensors, as `WeightSample.figures` takes it."""
    sizes = [each.numel() for each in before]
    old = torch.cat(list(before)).float()
    moved = torch.cat(list(after)).float().sub_(old)
    changed = moved.ne(0).float()
    parts = [*moved.split(sizes), *old.split(sizes), *changed.split(sizes)]
    found = torch.stack(foreach_norm(parts, 2, dtype=torch.float64)).view(3, -1)
    found[2].square_().round_()  # The squared norm of zeros and ones counts the ones.
    return found.T


def peaks(some: Sequence[Tensor]) -> Later[list[float]]:
    """Return each tensor's largest absolute value, or NaN if it holds one.

    All must be strided floating-point tensors.
    """
    groups: dict[tuple[Any, ...], Batch] = defaultdict(dict)
    for at, tensor in enumerate(some):
        if tensor.numel():
            # One with gaps would make torch launch a kernel for each of its group.
            is_dense = tensor.is_contiguous() or in_memory_order(tensor).is_contiguous()
            groups[tensor.device, tensor.dtype, is_dense][at] = tensor
    found = (torch.stack(foreach_norm([*group.values()], math.inf)) for group in groups.values())
    parts = [derive(np.ndarray.tolist, on_host(each.double())) for each in found]
    return _in_order([0.0] * len(some), list(groups.values()), parts)


def _groups(some: Sequence[Tensor]) -> list[Batch] | None:
    """Group the tensors that one operation can take together. Return None if any does not suit."""
    groups: dict[tuple[Any, ...], Batch] = defaultdict(dict)
    for at, tensor in enumerate(some):
        if tensor.numel():  # With an empty one, older torch mixes up the others' norms.
            groups[tensor.device, tensor.dtype, tensor.layout][at] = tensor
    for device, dtype, layout in groups:
        dense = layout is torch.strided and dtype in FLOAT32_OR_NARROWER
        if not (dense and device.type in transit.UNSYNCED):
            return None
    return list(groups.values())


def _reduce(
    group: Batch, kernel: Kernel | None, divisor: Tensor | None
) -> Iterator[tuple[Batch, Later[cuda_slots.Results]]]:
    """Reduce a group in batches: by the kernel where it can, and else by torch's operations."""
    fused: Batch = {}
    if kernel is not None and kernel.is_ready():
        fused = {at: tensor for at, tensor in group.items() if cuda_kernel.takes(tensor)}
        for batch in _split(fused, MOST_TENSORS):
            some = list(batch.values())
            sent = map(on_host, kernel.reduce(some, divisor))
            yield batch, derive(cuda_slots.Results, *sent, list(map(cuda_kernel.chunks, some)))
    rest = {at: tensor for at, tensor in group.items() if at not in fused}
    if rest:
        yield from _reduce_in_blocks(rest, divisor)


def _reduce_in_blocks(
    group: Batch, divisor: Tensor | None
) -> Iterator[tuple[Batch, Later[cuda_slots.Results]]]:
    scratch = cuda_blocks.scratch_for(list(group.values()))
    by_size: dict[int, Batch] = defaultdict(dict)
    for at, tensor in group.items():
        by_size[tensor.numel()][at] = tensor
    for alike in by_size.values():
        for batch in _split(alike, cuda_blocks.most_together(next(iter(alike.values())))):
            yield batch, cuda_blocks.reduce(list(batch.values()), divisor, scratch)


def _split(batch: Batch, most: int) -> list[Batch]:
    items = list(batch.items())
    return [dict(items[start : start + most]) for start in range(0, len(items), most)]


def _in_order(
    row: list[T], groups: Sequence[Iterable[int]], parts: Sequence[Later[list[T]]]
) -> Later[list[T]]:
    """Return `row` with each group's figures in the places of that group's tensors.

    `row` starts with a default in each place, which remains for a tensor that is in no group.
    """
    return derive(partial(_fill, row, list(chain.from_iterable(groups))), *parts)


def _fill(row: list[T], places: list[int], *parts: list[T]) -> list[T]:
    for at, figure in zip(places, chain.from_iterable(parts), strict=True):
        row[at] = figure
    return row


def _unscaled(norms: Any, scale: float) -> list[float]:
    """Return the norms divided by the loss scale, with NaN for each that is not finite."""
    with np.errstate(all="ignore"):  # The scale can collapse to zero.
        norms = norms / scale
    found: list[float] = np.where(np.isinf(norms), math.nan, norms).tolist()
    return found


def _figures(samples: list[WeightSample], found: Any) -> list[Update]:
    return [sample.figures(row) for sample, row in zip(samples, found.tolist(), strict=True)]
