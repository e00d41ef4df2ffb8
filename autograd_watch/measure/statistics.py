"""A tensor's full statistics and histogram: the measurement that is made at a snapshot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from autograd_watch import bins
from autograd_watch.measure import fast, scan, values
from autograd_watch.moments import pool
from autograd_watch.records import Floats, Ints

# Between these, squares neither overflow nor underflow in float64.
_SAFE_RANGE = (1e-100, 1e100)

_FEW = 1024  # Sorting this many values takes less than going through a table of keys.

_PER_DOUBLING = 8
# The keys of normal numbers in the order of their values, with one for zero, and each one's bin.
# The two types' exponents differ in their bias.
_HALF = scan.KEYS // 2
_NORMAL = np.arange(_PER_DOUBLING, _HALF - _PER_DOUBLING)
_ORDER = np.concatenate([_NORMAL[::-1], [_HALF], _HALF + _NORMAL])
_POSITIVE = _NORMAL + (1023 - 127) * _PER_DOUBLING + 1
_BINS = np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE]).astype(np.int16)


@dataclass(frozen=True, eq=False)
class Statistics:
    columns: dict[str, float]  # Those in `records.STATISTICS`. Empty until a device sends them.
    bins: Ints
    counts: Ints


def statistics(tensor: Tensor, divisor: float = 1.0) -> Statistics:
    """The statistics of `tensor / divisor`."""
    plain = tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype in scan.DTYPES
    found = None
    # Dividing by a power of two is exact, and only moves the bins along.
    if plain and tensor.numel() and math.frexp(divisor)[0] == 0.5:
        if tensor.numel() <= _FEW:
            found = _by_sorting(tensor, divisor)
        else:
            found = _of_scan(tensor, fast.scan(tensor.resolve_neg()), divisor)
    return found or _in_float64(tensor, divisor)


def assembled(
    numel: int,
    nans: int,
    infs: int,
    least: float,
    most: float,
    parts: Sequence[tuple[int, float, float]],
    occupied: Ints,
    counts: Ints,
) -> Statistics:
    """`parts` are the counts, means and deviations of the finite values."""
    finite = numel - nans - infs
    mean, std = parts[0][1:] if len(parts) == 1 else pool(parts)
    scale = max(-least, most) if finite and (least or most) else 1.0
    # Rounded, so that the largest float's own norm does not overflow by its last bit.
    norm = round(math.hypot(mean / scale, std / scale) * math.sqrt(finite), 14) * scale
    zero = occupied.searchsorted(0)
    columns = {
        "numel": numel,
        "norm": norm if numel else 0.0,
        "mean": mean,
        "std": std,
        "min": least if finite else math.nan,
        "max": most if finite else math.nan,
        "median": bins.median(occupied, counts, least, most),
        "zeros": int(counts[zero]) if zero < len(occupied) and not occupied[zero] else 0,
        "nans": nans,
        "infs": infs,
    }
    return Statistics(columns, occupied, counts)


def _by_sorting(tensor: Tensor, divisor: float) -> Statistics | None:
    """None if it holds a NaN or an Inf."""
    x = values.as_float64(tensor.detach()).numpy().ravel()
    x.sort()
    if not (math.isfinite(x[0]) and math.isfinite(x[-1])):
        return None
    if divisor != 1:
        x /= divisor
    each = bins.of(x)
    ends = np.append((each[1:] != each[:-1]).nonzero()[0], len(x) - 1)
    counts = ends + 1
    counts[1:] -= ends[:-1] + 1
    least, most, mean = x.item(0) + 0.0, x.item(-1) + 0.0, float(x.sum()) / len(x)
    x -= mean
    parts = [(len(x), mean, math.sqrt(x.dot(x) / len(x)))]
    return assembled(len(x), 0, 0, least, most, parts, each[ends].astype(np.int16), counts)


def _of_scan(tensor: Tensor, found: scan.Scan, divisor: float) -> Statistics | None:
    """None if it holds a NaN or an Inf."""
    found.counts[_HALF] = found.zeros
    ordered = found.counts.take(_ORDER)
    (occupied,) = (ordered != 0).nonzero()
    own: Ints = _BINS.take(occupied)
    counts: Ints = ordered.take(occupied)
    if missing := tensor.numel() - int(counts.sum()):
        if found.counts.reshape(2, _HALF)[:, -_PER_DOUBLING:].any():
            return None
        finer = bins.of(_subnormals(tensor))
        finer = np.pad(finer, (0, missing - len(finer)))  # `set_flush_denormal` makes them zeros.
        own, counts = bins.add(np.append(own, finer), np.append(counts, np.ones_like(finer)))
    if divisor != 1:
        own = own - np.sign(own) * _PER_DOUBLING * (math.frexp(divisor)[1] - 1)
    parts = [(count, mean / divisor, std / divisor) for count, mean, std in found.parts]
    ends = found.least / divisor + 0.0, found.most / divisor + 0.0
    return assembled(tensor.numel(), 0, 0, *ends, parts, own.astype(np.int16), counts)


def _subnormals(tensor: Tensor) -> Floats:
    """Their bins are finer than their float32 bits show."""
    blocks, limit = map(values.widened, values.blocks(tensor)), torch.finfo(torch.float32).tiny
    return np.concatenate([b[(b.abs() < limit) & (b != 0)].double().numpy() for b in blocks])


def _in_float64(tensor: Tensor, divisor: float) -> Statistics:
    """The slower way, for any tensor."""
    numel = implicit = values.size(tensor)
    nans = infs = zeros = 0
    least, most = math.inf, -math.inf
    parts: list[tuple[int, float, float]] = []
    by_prefix: Tensor | None = None
    for block in values.blocks(tensor):
        implicit -= block.numel()
        x = values.as_float64(block)
        if divisor != 1.0:
            x.div_(divisor)
        low, high = _ends(x)
        if not (math.isfinite(low) and math.isfinite(high)):
            nans += int(x.isnan().sum())
            infs += int(x.isinf().sum())
            x = x[x.isfinite()]
            if not x.numel():
                continue
            low, high = _ends(x)
        least, most = min(least, low), max(most, high)
        x.add_(0.0)  # Turns -0.0 into 0.0, so that all zeros have the same bits.
        bits = x.view(torch.int64)
        zeros += x.numel() - int(torch.count_nonzero(bits))
        prefixes = (bits >> bins.SHIFT).add_(bins.PER_SIGN)
        found = torch.bincount(prefixes, minlength=2 * bins.PER_SIGN)
        by_prefix = found if by_prefix is None else by_prefix.add_(found)
        parts.append(_moments(x, max(-low, high)))
    if implicit:
        parts.append((implicit, 0.0, 0.0))
        least, most = min(least, 0.0), max(most, 0.0)
    histogram = _histogram(by_prefix, zeros, implicit)
    return assembled(numel, nans, infs, least, most, parts, *histogram)


def _ends(x: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(x)
    return float(low), float(high)


def _moments(x: Tensor, largest: float) -> tuple[int, float, float]:
    """The count, mean and deviation. Overwrites `x`."""
    scale = 1.0
    if largest and not _SAFE_RANGE[0] < largest < _SAFE_RANGE[1]:
        scale = largest
        x.div_(scale)
    mean = float(x.mean())
    std = float(torch.linalg.vector_norm(x.sub_(mean))) / math.sqrt(x.numel())
    return x.numel(), mean * scale, std * scale


def _histogram(by_prefix: Tensor | None, zeros: int, implicit: int) -> tuple[Ints, Ints]:
    """Counts by bit prefix, where negative values come first, to occupied bins in order."""
    half = bins.PER_SIGN
    counts = np.zeros(2 * half + 1, np.int64)
    if by_prefix is not None:
        found = by_prefix.cpu().numpy()
        counts[:half], counts[half + 1 :] = found[half - 1 :: -1], found[half:]
    counts[half + 1] -= zeros
    counts[half] = zeros + implicit
    occupied = np.flatnonzero(counts != 0)
    return (occupied - half).astype(np.int16), counts[occupied]
