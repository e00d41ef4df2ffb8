"""Statistics that are reduced on a device, with torch's operations and no wait.

Histograms come from sorting. `bincount` waits for the device, `histc` counts in floats, and
scattered additions are refused or slow under deterministic algorithms.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from autograd_watch import bins
from autograd_watch.measure import tensors
from autograd_watch.measure.stats import TensorStats, assembled
from autograd_watch.measure.tensors import Number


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
EMPTY = assembled(0, 0, 0, math.inf, -math.inf, [], _BINS[:0], _BINS[:0])


@cache
def _edges_on(device: torch.device) -> Tensor:
    pinned = device.type == "cuda"
    edges = torch.empty(len(_EDGES), dtype=torch.float32, device="cpu", pin_memory=pinned)
    return edges.copy_(torch.from_numpy(_EDGES)).to(device, non_blocking=True)


def reduce(alike: list[Tensor], loss_scale: Number) -> tuple[Tensor, Tensor]:
    """For tensors of one size: how many values lie below each edge, and each block's figures."""
    below, figures = None, []
    several = [[tensor.reshape(-1) for tensor in alike]] if len(alike) > 1 else None
    for blocks in several or ([block] for block in tensors.blocks(alike[0])):
        x = torch.stack(blocks).float()
        if isinstance(loss_scale, Tensor):
            x = x / loss_scale.to(x.device).float()
        elif loss_scale != 1:
            x = x / loss_scale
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
    return below.int() if alike[0].numel() < 2**31 else below, torch.stack(figures, 1)


def unpack(size: int, belows: NDArray[Any], figures: NDArray[Any]) -> list[TensorStats]:
    """What `reduce` gave for tensors of this size, once it is on the host."""
    found = []
    for below, blocks in zip(belows, figures, strict=True):
        counts = np.diff(below.astype(np.int64), prepend=0)
        nans, rows = int(blocks[:, 1].sum()), blocks[blocks[:, 0] > 0].tolist()
        least = min((row[2] for row in rows), default=math.inf)
        most = max((row[3] for row in rows), default=-math.inf)
        parts = [(int(n), mean, spread / math.sqrt(n)) for n, _, _, _, mean, spread in rows]
        infs, occupied = size - int(below[-1]) - nans, counts != 0
        histogram = _BINS[occupied], counts[occupied]
        found.append(assembled(size, nans, infs, least, most, parts, *histogram))
    return found
