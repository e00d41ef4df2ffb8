"""The backend that never waits: figures are reduced on the device, and arrive a step later."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from autograd_watch import errors
from autograd_watch.measure import transit
from autograd_watch.measure.backends import cuda_sort
from autograd_watch.measure.backends.cpu import Cpu
from autograd_watch.measure.pending import Later, derive, on_host
from autograd_watch.measure.stats import TensorStats
from autograd_watch.measure.tensors import DEVICE_BLOCK, FLOAT32_OR_NARROWER, Number
from autograd_watch.measure.updates import NO_UPDATE, Update, WeightSample, sample_size
from autograd_watch.torch_compat import foreach_norm

T = TypeVar("T")

_MOST_ROWS = 64  # Of tensors that are sorted together. Each needs its own copy of the edges.


class Cuda:
    """A `Backend`. It hands on a list that holds a sparse, wide or CPU tensor, and so waits."""

    is_async = True

    def __init__(self, fallback: Cpu) -> None:
        self._fallback = fallback

    def norms(self, some: Sequence[Tensor], loss_scale: Number) -> Later[list[float]]:
        groups = _groups(some, by_size=False)
        if groups is None:
            return self._fallback.norms(some, loss_scale)
        parts = []
        for group in groups:
            # In float64 no square overflows, so an Inf here means an Inf there.
            found = torch.stack(foreach_norm(list(group.values()), 2, dtype=torch.float64))
            if isinstance(loss_scale, Tensor):
                found = found / loss_scale.to(found.device)
            elif loss_scale != 1:
                found = found / loss_scale
            parts.append(derive(_inf_as_nan, on_host(found)))
        return _in_order([0.0] * len(some), groups, parts)

    def describe(self, some: Sequence[Tensor], loss_scale: Number) -> Later[list[TensorStats]]:
        """Small tensors of one size are stacked, and a large one is taken a block at a time."""
        if self._fallback.kernels == "fused":
            message = "there is no fused kernel for CUDA. Torch's operations are used."
            errors.process.warn("kernels-unavailable", message)
        groups = _groups(some, by_size=True)
        if groups is None:
            return self._fallback.describe(some, loss_scale)
        parts = []
        for group in groups:
            alike = list(group.values())
            size = alike[0].numel()
            together = min(_MOST_ROWS, max(1, DEVICE_BLOCK // size))
            for start in range(0, len(alike), together):
                reduced = cuda_sort.reduce(alike[start : start + together], loss_scale)
                parts.append(derive(cuda_sort.unpack, size, *map(on_host, reduced)))
        return _in_order([cuda_sort.EMPTY] * len(some), groups, parts)

    def updates(self, pairs: Sequence[tuple[WeightSample, Tensor]]) -> Later[list[Update]]:
        groups = _groups([sample.before for sample, _ in pairs], by_size=False)
        if groups is None:
            return self._fallback.updates(pairs)
        together = DEVICE_BLOCK // sample_size(len(pairs))
        batches, parts = [], []
        for places in map(list, groups):
            for start in range(0, len(places), together):
                taken = {at: pairs[at][0].after(pairs[at][1]) for at in places[start:][:together]}
                batch = {at: after for at, after in taken.items() if after is not None}
                if batch:
                    samples = [pairs[at][0] for at in batch]
                    found = changes([sample.before for sample in samples], list(batch.values()))
                    batches.append(dict.fromkeys(batch))
                    parts.append(derive(_figures, samples, on_host(found)))
        return _in_order([NO_UPDATE] * len(pairs), batches, parts)

    def fetch(self, small: Tensor) -> Later[Any]:
        if not transit.is_async(small):
            return small.tolist()
        return derive(np.ndarray.tolist, on_host(small.to(torch.float64, copy=True)))


def changes(before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
    """For each pair of flat tensors, what `WeightSample.figures` needs."""
    sizes, old = [each.numel() for each in before], torch.cat(list(before)).float()
    moved = torch.cat(list(after)).float().sub_(old)
    pieces = [piece for x in (moved, old, moved.ne(0).float()) for piece in x.split(sizes)]
    found = torch.stack(foreach_norm(pieces, 2, dtype=torch.float64)).view(3, -1)
    found[2].square_().round_()
    return found.T


def _groups(some: Sequence[Tensor], *, by_size: bool) -> list[dict[int, Tensor]] | None:
    """Tensors that one operation can take together, by their places. None if any does not suit."""
    groups: dict[tuple[Any, ...], dict[int, Tensor]] = defaultdict(dict)
    for at, tensor in enumerate(some):
        size = tensor.numel()
        if size:
            groups[tensor.device, tensor.dtype, tensor.layout, by_size and size][at] = tensor
    for device, dtype, layout, _ in groups:
        dense = layout is torch.strided and dtype in FLOAT32_OR_NARROWER
        if not (dense and device.type in transit.UNSYNCED):
            return None
    return list(groups.values())


def _in_order(
    row: list[T], groups: Sequence[dict[int, Any]], parts: Sequence[Later[list[T]]]
) -> Later[list[T]]:
    """The groups' figures, each in its own place of `row`. What is left is the empty tensors'."""
    return derive(partial(_fill, row, list(chain.from_iterable(groups))), *parts)


def _fill(row: list[T], places: list[int], *parts: list[T]) -> list[T]:
    for at, figure in zip(places, chain.from_iterable(parts), strict=True):
        row[at] = figure
    return row


def _inf_as_nan(norms: Any) -> list[float]:
    found: list[float] = np.where(np.isinf(norms), math.nan, norms).tolist()
    return found


def _figures(samples: list[WeightSample], found: Any) -> list[Update]:
    return [sample.figures(row) for sample, row in zip(samples, found.tolist(), strict=True)]
