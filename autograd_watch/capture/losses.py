"""The loss that belongs to an update."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autograd_watch.capture import shards
from autograd_watch.capture.graph import Node
from autograd_watch.capture.origins.trace import Trace, only_a_mask
from autograd_watch.capture.readable import readable
from autograd_watch.measure.transit import unsynced

_MOST_HELD = 256


class Share(NamedTuple):
    """The fraction of the user's loss that a framework passed to backward, under accumulation."""

    fraction: float
    batch: object = None  # Passes with the same one are parts of one batch's loss.


WHOLE = Share(0.0)
"""The passes add up to the user's loss as they are."""


class Loss(NamedTuple):
    """What one backward pass differentiated. An accelerator's stays there until the step."""

    value: float | Tensor | None
    scale: Tensor | None = None
    share: Share = WHOLE
    trace: Trace | None = None  # Of a NaN or Inf in its forward pass.


def value_of(roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> float | Tensor | None:
    """A copy of the scalar being differentiated. The original would keep its graph alive."""
    if len(roots) == 1 and not seeds and type(root := roots[0]) is Tensor and not root.dim():
        return _kept(root) if readable(root) and not root.is_complex() else None
    total = None
    for root, seed in zip(roots, seeds or [None] * len(roots), strict=False):
        held = shards.local(root) if shards.piece(root) == shards.WHOLE else None
        if held is None or root.numel() != 1 or root.is_complex():
            return None
        term = held.detach().reshape(())
        if seed is not None and (seed.numel() != 1 or not readable(seed)):
            return None
        term = term if seed is None else term * seed.reshape(()).to(term.device)
        total = term if total is None else total + term.to(total.device)
    return None if total is None else _kept(total)


def _kept(scalar: Tensor) -> float | Tensor:
    if unsynced(scalar):
        return scalar.to(torch.float64, copy=True)
    return scalar.item() if scalar.is_cpu else scalar.clone()


class Window:
    """The losses whose gradients have accumulated since the last update or `zero_grad`."""

    def __init__(self) -> None:
        self.passes = 0
        self.scale: Tensor | None = None
        self.trace: Trace | None = None
        self.tops: list[Node] = []  # Of the last pass's graph, if the step is expected next.
        self.leftovers: list[int] = []  # The ids of parameters that began with an old gradient.
        self._held: list[Loss] = []
        self._sum: float | Tensor | None = None
        self._incomplete = False
        self._shares = 0.0
        self._batch: object = None

    def add(self, loss: Loss) -> None:
        self.passes += 1
        self.scale = loss.scale
        if loss.trace is not None and (self.trace is None or only_a_mask(self.trace)):
            self.trace = loss.trace
        self._held.append(loss)
        if len(self._held) >= _MOST_HELD:
            self._fold()

    def loss(self) -> float | Tensor | None:
        """Their sum; or, where a framework divided them, the mean of the user's own."""
        self._fold()
        if self._incomplete or self._sum is None:
            return None
        return self._sum / self._shares if self._shares else self._sum

    def _fold(self) -> None:
        for loss in self._held:
            self._incomplete |= loss.value is None
            if loss.value is not None:
                value = _unscaled(loss.value, loss.scale)
                if isinstance(self._sum, Tensor) and isinstance(value, Tensor):
                    value = value.to(self._sum.device)
                self._sum = value if self._sum is None else self._sum + value
                fraction, batch = loss.share
                if batch is None or batch is not self._batch:
                    self._shares, self._batch = self._shares + fraction, batch
        self._held.clear()


def _unscaled(value: float | Tensor, scale: Tensor | None) -> float | Tensor:
    if isinstance(value, Tensor) and unsynced(value):
        return value if scale is None else value / scale.to(value.device)
    return float(value) / (1.0 if scale is None else float(scale) or math.nan)
