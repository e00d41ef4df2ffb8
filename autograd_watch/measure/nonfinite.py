"""Finds a tensor's NaN and Inf, and where they are."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from autograd_watch.measure import tensors

_SHOWN = 5
_BLOCK = 1 << 20


@dataclass(frozen=True)
class NonFiniteElements:
    """Where in a tensor its NaN and Inf lie, as a finding shows them."""

    value: str  # NaN, Inf or -Inf: the worst that is there.
    count: int
    shape: list[int]
    indices: list[list[int]]  # The first few.


def extent(tensor: Tensor) -> tuple[float, float]:
    """The least and greatest value. Both are NaN if any value is."""
    least, most = math.inf, -math.inf
    for block in tensors.blocks(tensor):
        low, high = map(float, torch.aminmax(tensors.widened(block)))
        if math.isnan(low):
            return low, low
        least, most = min(least, low), max(most, high)
    return (least, most) if least <= most else (0.0, 0.0)


def worst(tensor: Tensor) -> str | None:
    """None if all is finite. -Inf is told apart, because a healthy mask holds it."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    least, most = extent(tensor)
    if math.isnan(least):
        return "NaN"
    return "Inf" if most == math.inf else "-Inf" if least == -math.inf else None


def elements(tensor: Tensor) -> NonFiniteElements | None:
    value = worst(tensor)
    if value is None:
        return None
    tensor = tensor.coalesce() if tensor.is_sparse else tensor
    held = tensors.stored(tensor)
    rows = held.reshape(1) if held.dim() == 0 else held
    count, passed = 0, 0
    places: list[int] = []
    for piece in rows.split(max(1, _BLOCK * len(rows) // rows.numel())):
        bad = ~piece.isfinite().reshape(-1)
        count += int(bad.sum())
        if len(places) < _SHOWN:
            places += (bad.nonzero()[: _SHOWN - len(places), 0] + passed).tolist()
        passed += piece.numel()
    indices = [list(map(int, np.unravel_index(place, held.shape))) for place in places]
    if tensor.is_sparse:
        indices = [[*tensor.indices()[:, entry].tolist(), *rest] for entry, *rest in indices]
    elif held is not tensor:
        indices = []
    return NonFiniteElements(value, count, list(tensor.shape), indices)
