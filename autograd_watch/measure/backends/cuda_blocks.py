"""A snapshot from torch's own operations, a block at a time and with no wait.

`bincount` would wait for the device, and CUDA's `_foreach_max` can give 0 for negative values.
Each operation is a launch, so whatever can be left to the host is done in `_joined`.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from autograd_watch.measure import tensors, torch_compat
from autograd_watch.measure.backends.cuda_slots import BINS, SLOTS, Results
from autograd_watch.measure.pending import Later, derive, on_host
from autograd_watch.schema import bins

SCRATCH = 54 << 20  # Bytes, for the work on one block.
_FLOAT64_BYTES = 8
_MOST_BYTES_EACH = 12  # A value's float64 copy, and either its stacked copy or its int32 slot.
_MOST_ROWS = 128
_SORTED_AT_ONCE = 1 << 18  # A sort takes 24 bytes more for each.


def most_together(tensor: Tensor) -> int:
    """Return how many tensors of this size fit into one block. Stacking them makes a copy."""
    return max(1, min(_MOST_ROWS, SCRATCH // (_MOST_BYTES_EACH * tensor.numel())))


def scratch_for(some: Sequence[Tensor]) -> Tensor:
    """Return the memory in which all of these tensors' blocks are worked on.

    With deterministic algorithms torch fills each new tensor, so few are made for a block.
    """
    size = min(SCRATCH, _MOST_BYTES_EACH * sum(map(Tensor.numel, some)))
    return some[0].new_empty(size, dtype=torch.uint8)


def reduce(alike: Sequence[Tensor], divisor: Tensor | None, scratch: Tensor) -> Later[Results]:
    """Reduce one tensor, or several of one size that fit into a block together."""
    sizes = []
    sent: list[object] = []
    for rows in _blocks(alike, bytes_each=_FLOAT64_BYTES if divisor is None else _MOST_BYTES_EACH):
        sizes.append(rows[0].numel())
        sent += map(on_host, _reduce_block(rows, divisor, scratch))
    return derive(_joined, sizes, *sent)


def _blocks(alike: Sequence[Tensor], bytes_each: int) -> Iterator[list[Tensor]]:
    """Yield each block as a list of flat rows, one for each tensor."""
    if len(alike) > 1:
        yield [tensor.reshape(-1) for tensor in alike]
        return
    (tensor,) = alike
    count = math.ceil(tensor.numel() / (SCRATCH // bytes_each))
    yield from ([block] for block in tensors.blocks(tensor, math.ceil(tensor.numel() / count)))


def _reduce_block(
    rows: list[Tensor], divisor: Tensor | None, scratch: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's counts; and its least and greatest value, its mean and its variance.

    For the mean and the variance, each NaN or Inf is replaced by the row's greatest value.
    """
    shape = torch.Size([len(rows), rows[0].numel()])
    wide = _view(scratch, torch.float64, shape)
    narrow = scratch[wide.nbytes :]
    if len(rows) > 1:
        x = torch.stack(rows, out=_view(narrow, rows[0].dtype, shape))
    else:
        x = rows[0].contiguous().unsqueeze(0)
    if divisor is None:  # The slots are counted before `wide` is written, so they share memory.
        counts = _count(x, slots=_view(scratch, torch.int32, shape))
        wide.copy_(x)
    else:
        wide.copy_(x).div_(divisor)
        counts = _count(wide, slots=_view(narrow, torch.int32, shape))
    figures = wide.new_empty(4, len(rows))
    least, most, mean, variance = figures
    torch.amax(wide.nan_to_num_(-math.inf, -math.inf, -math.inf), 1, out=most)
    torch.amin(wide.nan_to_num_(neginf=math.inf), 1, out=least)
    torch.minimum(wide, most.unsqueeze(1), out=wide)
    torch.mean(wide, 1, out=mean)
    torch.var(wide, 1, correction=0, out=variance)
    return counts, figures


def _view(memory: Tensor, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    """Return the start of some bytes as a tensor of this type and shape."""
    return memory[: shape.numel() * dtype.itemsize].view(dtype).view(shape)


@cache
def _edges(device: torch.device, dtype: torch.dtype, stream: int) -> Tensor:
    """Return the greatest value of this type in each slot. `bucketize` puts a NaN past the last."""
    upper = bins.bounds(BINS)[1]
    upper = np.where(BINS > 0, np.nextafter(upper, 0), upper)
    exact = torch.from_numpy(np.concatenate([[-math.inf], upper, [math.inf]]))
    nearest = exact.to(dtype)
    lower = nearest.nextafter(torch.full_like(nearest, -math.inf))
    return _to_device(torch.where(nearest.double() > exact, lower, nearest), device)


@cache
def _row_offsets(device: torch.device, stream: int) -> Tensor:
    """Return what is added to each row's slots, so that all rows can be counted at once."""
    offsets = torch.arange(0, _MOST_ROWS * SLOTS, SLOTS, dtype=torch.int32, device="cpu")
    return _to_device(offsets.unsqueeze(1), device)


def _to_device(constant: Tensor, device: torch.device) -> Tensor:
    """Copy a constant to a device. Only a copy from pinned memory does not wait."""
    pinned = constant.pin_memory() if device.type == "cuda" else constant
    return pinned.to(device, non_blocking=True)


def _count(x: Tensor, slots: Tensor) -> Tensor:
    """Return how many of each row's values fall into each slot. This overwrites `slots`."""
    # Each stream has constants of its own, since another stream's may not have been filled yet.
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
    torch.bucketize(x, _edges(x.device, x.dtype, stream), out_int32=True, out=slots)
    rows = len(slots)
    size = rows * SLOTS
    if rows > 1:
        slots += _row_offsets(slots.device, stream)[:rows]
    if slots.is_cuda and torch_compat.allows_integer_histc():  # A CPU takes no integers.
        return torch.histc(slots, size, 0, size).view(rows, SLOTS)
    every = torch.arange(size + 1, dtype=slots.dtype, device=slots.device)
    below = torch.zeros_like(every)
    for chunk in slots.view(-1).split(_SORTED_AT_ONCE):
        below += torch.searchsorted(chunk.sort().values, every, out_int32=True)
    return below.diff().view(rows, SLOTS)


def _joined(sizes: list[int], *sent: NDArray[Any]) -> Results:
    """Put the blocks' results together. `sent` has the two arrays of each block in turn."""
    counts = np.stack(sent[::2], axis=1).astype(np.int64)  # By tensor, block and slot.
    least, most, mean, variance = np.stack(sent[1::2], axis=2)  # Each by tensor and block.
    finite = counts[:, :, 1:-2].sum(axis=2)
    # With the greatest value as the pivot, the values that it has replaced add nothing to the sums.
    with np.errstate(invalid="ignore"):  # A block may have no finite value.
        offset = mean - most
    sums = offset * sizes, (variance + offset**2) * sizes
    figures = np.stack([finite, least, most, most, *sums], axis=2)
    return Results(counts.sum(axis=1), figures, [len(sizes)] * len(counts))
