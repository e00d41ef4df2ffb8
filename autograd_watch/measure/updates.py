"""How far a step moved the weights, without keeping a copy of them."""

import cmath
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autograd_watch.measure import tensors

_BUDGET = 1 << 22  # Elements held across a step, over all tensors.
_FEWEST, _MOST = 1 << 9, 1 << 16
_MARGIN = 8
_RUN = 16

Update = tuple[float, float, float]
"""One figure for each of `columns.UPDATE_COLUMNS`."""

NO_UPDATE = math.nan, math.nan, math.nan


def sample_size(tensor_count: int) -> int:
    return max(_FEWEST, min(_MOST, _BUDGET // max(tensor_count, 1)))


class WeightSample:
    """Some of a weight's values, which a backend compares with the same ones after the update."""

    def __init__(self, weight: Tensor, size: int) -> None:
        self._size = size
        self.before = _take(weight, size)
        self._numel = tensors.stored(weight).numel()
        self._parts = 1 + weight.is_complex()

    def after(self, weight: Tensor) -> Tensor | None:
        """A copy of those values as they are now, if there still are such."""
        if not self._numel or tensors.stored(weight).numel() != self._numel:
            return None
        return _take(weight, self._size).to(self.before.device)

    def figures(self, change: Sequence[float]) -> Update:
        """From the norm of the change, the norm before it, and how many values it changed."""
        moved, norm = (figure if math.isfinite(figure) else math.nan for figure in change[:2])
        held = self.before.numel()
        whole = moved * math.sqrt(self._numel * self._parts / held)
        return whole, moved / norm if norm else math.nan, 1 - change[2] / held


class UpdateDetector:
    """Watches the one element of a weight that its gradient would move furthest."""

    def __init__(self, weight: Tensor, gradient: Tensor) -> None:
        self._at: tuple[int, ...] | None = None
        gradient = gradient.coalesce() if gradient.is_sparse else gradient
        held = tensors.stored(gradient)
        if weight.layout != torch.strided or not held.numel():
            return
        held = held.abs() if held.is_complex() else held
        ends = (np.unravel_index(int(end), held.shape) for end in (held.argmax(), held.argmin()))
        at = max((tuple(map(int, end)) for end in ends), key=lambda end: abs(float(held[end])))
        self._gradient = abs(float(held[at]))
        self._at = (*gradient.indices()[:, at[0]].tolist(), *at[1:]) if gradient.is_sparse else at
        self._shape, self._before = weight.shape, weight[self._at].item()
        self._resolution = abs(self._before) * torch.finfo(weight.dtype).eps

    def rate(self, weight: Tensor) -> float:
        """How far it has moved for each unit of gradient: 0 if it has not."""
        if self._at is None or weight.shape != self._shape or not cmath.isfinite(self._before):
            return 0.0
        moved: float = abs(weight[self._at].item() - self._before)
        rate = moved / (self._gradient or 1.0) if moved else 0.0
        return math.inf if moved and not rate > 0 else rate

    def would_show(self, rate: float) -> bool:
        """Whether an update at this rate would certainly have changed it."""
        return self._at is not None and rate * self._gradient > _MARGIN * self._resolution


def _take(weight: Tensor, size: int) -> Tensor:
    """Up to `size` values, always from the same places, without drawing a random number."""
    stored = tensors.stored(weight)
    count = stored.numel()
    if count <= size:
        return tensors.real(stored.reshape(-1)).clone()
    # Runs of neighbours share a cache line. A stride that has no factor in common with the
    # element count cannot keep to a few columns.
    run = _RUN if size >= _RUN * _FEWEST else 1
    stride = -(-count // (size // run))
    while math.gcd(stride, count) != 1:
        stride += 1
    stored = tensors.in_memory_order(stored)
    if stored.is_contiguous():
        return tensors.real(stored.view(-1).unfold(0, run, stride).clone().reshape(-1))
    places = torch.arange(0, count, stride, device=stored.device)
    return tensors.real(stored[torch.unravel_index(places, stored.shape)])
