"""Norms and statistics that are reduced on an accelerator, with no wait for it.

Histograms come from sorting. `bincount` waits for the device, `histc` counts in floats, and
scattered additions are refused or slow under deterministic algorithms.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from autograd_watch import bins
from autograd_watch.measure import values
from autograd_watch.measure.scan import DTYPES
from autograd_watch.measure.statistics import Statistics, assembled
from autograd_watch.measure.transit import Post, unsynced

_MOST_ROWS = 64  # Each row needs its own copy of the edges.


def _edges() -> tuple[NDArray[np.float32], NDArray[np.int16]]:
    """The float32 that each bin's values are below, and the bins."""
    every = np.arange(1, bins.PER_SIGN)
    starts = bins.bounds(every)[0]
    with np.errstate(all="ignore"):
        exact = (starts.astype(np.float32) == starts) & (starts > 0)
    starts, every = starts[exact].astype(np.float32), every[exact]
    negative = np.nextafter(-starts[::-1], np.float32(1))
    edges = np.concatenate([negative, starts, [np.inf]]).astype(np.float32)
    return edges, np.concatenate([-every[::-1], [0], every]).astype(np.int16)


_EDGES, _BINS = _edges()


@cache
def _edges_on(device: torch.device) -> Tensor:
    pinned = device.type == "cuda"
    edges = torch.empty(len(_EDGES), dtype=torch.float32, device="cpu", pin_memory=pinned)
    return edges.copy_(torch.from_numpy(_EDGES)).to(device, non_blocking=True)


def suits(tensor: Tensor) -> bool:
    return unsynced(tensor) and tensor.layout == torch.strided and tensor.dtype in DTYPES


def norms(tensors: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Positions, and their norms. In float64 no square overflows, so Inf means an Inf."""
    groups: dict[object, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if tensor.numel():
            groups[tensor.device, tensor.dtype].append(position)
    for positions in groups.values():
        found = torch._foreach_norm([tensors[at] for at in positions], 2, dtype=torch.float64)
        yield positions, torch.stack(found)


def changes(before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
    """For each pair of flat tensors, what `updates.Sample.figures` needs."""
    sizes, old = [each.numel() for each in before], torch.cat(list(before)).float()
    moved = torch.cat(list(after)).float().sub_(old)
    pieces = [piece for x in (moved, old, moved.ne(0).float()) for piece in x.split(sizes)]
    found = torch.stack(torch._foreach_norm(pieces, 2, dtype=torch.float64)).view(3, -1)
    found[2].square_().round_()
    return found.T


def statistics(
    tensors: Mapping[int, Tensor],
    divisor: float | Tensor,
    post: Post,
    receive: Callable[[int, Statistics], object],
) -> None:
    """Small tensors of one size are stacked, and a large one is taken a block at a time."""
    groups: dict[object, list[int]] = defaultdict(list)
    for key, tensor in tensors.items():
        groups[tensor.device, tensor.dtype, tensor.numel()].append(key)
    for keys in groups.values():
        size = tensors[keys[0]].numel()
        together = min(_MOST_ROWS, max(1, values.DEVICE_BLOCK // max(size, 1)))
        for at in range(0, len(keys), together):
            batch = keys[at : at + together]
            if not size:
                for key in batch:
                    receive(key, assembled(0, 0, 0, math.inf, -math.inf, [], _BINS[:0], _BINS[:0]))
                continue
            below, figures = _reduce([tensors[key] for key in batch], divisor)
            held: list[NDArray[Any]] = []
            post.ask(below, held.append)
            post.ask(figures, partial(_unpack, batch, size, held, receive))


def _reduce(tensors: list[Tensor], divisor: float | Tensor) -> tuple[Tensor, Tensor]:
    """For each tensor, how many values lie below each edge; and each block's figures."""
    below, figures = None, []
    several = [[tensor.reshape(-1) for tensor in tensors]] if len(tensors) > 1 else None
    for blocks in several or ([block] for block in values.blocks(tensors[0])):
        x = torch.stack(blocks).float()
        if isinstance(divisor, Tensor) or divisor != 1:
            x = x / (divisor.to(x.device).float() if isinstance(divisor, Tensor) else divisor)
        nans = x.isnan().sum(1)
        # Whatever is not finite goes past the last edge.
        x = x.nan_to_num_(math.inf, math.inf, math.inf).sort(1).values
        edges = _edges_on(x.device).expand(len(x), -1).contiguous()
        found = torch.searchsorted(x, edges)
        below = found if below is None else below.add_(found)
        count, bad = found[:, -1:], x.isinf()
        ends = x[:, 0], x.gather(1, (count - 1).clamp_(min=0))[:, 0]
        wide = x.double().masked_fill_(bad, 0)
        mean = wide.sum(1, keepdim=True) / count
        spread = torch.linalg.vector_norm(wide.sub_(mean).masked_fill_(bad, 0), dim=1)
        row = count[:, 0], nans, *ends, mean[:, 0], spread
        figures.append(torch.stack([figure.double() for figure in row], 1))
    assert below is not None
    return below.int() if tensors[0].numel() < 2**31 else below, torch.stack(figures, 1)


def _unpack(
    keys: list[int],
    size: int,
    held: list[NDArray[Any]],
    receive: Callable[[int, Statistics], object],
    figures: NDArray[Any],
) -> None:
    for key, below, blocks in zip(keys, held[0], figures, strict=True):
        counts = np.diff(below.astype(np.int64), prepend=0)
        nans, rows = int(blocks[:, 1].sum()), blocks[blocks[:, 0] > 0].tolist()
        least = min((row[2] for row in rows), default=math.inf)
        most = max((row[3] for row in rows), default=-math.inf)
        parts = [(int(n), mean, spread / math.sqrt(n)) for n, _, _, _, mean, spread in rows]
        infs, occupied = size - int(below[-1]) - nans, counts != 0
        receive(
            key, assembled(size, nans, infs, least, most, parts, _BINS[occupied], counts[occupied])
        )
