"""Brings an accelerator's small results to the host without waiting for it.

Arrival shows in a flag that is copied after them. Asking a CUDA event instead, from any thread,
would break a graph capture that is under way.
"""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

UNSYNCED = ("cuda",)
"""Devices that we never wait for. Other accelerators may lack float64 or pinned memory."""

_SMALLEST = 1024

Receiver = Callable[[NDArray[Any]], object]


def unsynced(tensor: Tensor) -> bool:
    return ("cpu" if tensor.is_cpu else tensor.device.type) in UNSYNCED


class _Landing:
    """Pinned memory that is used again and again, and never freed.

    Freeing it calls CUDA from a destructor. That aborts a forked child, such as a DataLoader's
    worker, and also a process whose device has failed.
    """

    def __init__(self, dtype: torch.dtype, size: int, pinned: bool) -> None:
        with torch.inference_mode(False):
            whole = torch.empty(size + 1, dtype=dtype, device="cpu", pin_memory=pinned)
            self.values, self.flag = whole[:-1], whole[-1:]
        self.array = whole.numpy()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(whole))


_vacant: dict[tuple[torch.dtype, int, bool], list[_Landing]] = defaultdict(list)


class Parcel:
    def __init__(self, flat: Tensor) -> None:
        self._size = flat.numel()
        self._kind = flat.dtype, max(_SMALLEST, 1 << self._size.bit_length()) - 1, flat.is_cuda
        vacant = _vacant[self._kind]
        self._landing = landing = vacant.pop() if vacant else _Landing(*self._kind)
        landing.array[-1] = 0
        landing.values[: self._size].copy_(flat, non_blocking=True)
        landing.flag.copy_(flat.new_ones(1), non_blocking=True)

    def arrived(self) -> bool:
        return bool(self._landing.array[-1])

    def take(self) -> NDArray[Any]:
        """Once only, after it has arrived."""
        landing = self._landing
        del self._landing
        values = landing.array[: self._size].copy()
        _vacant[self._kind].append(landing)
        return values


class Post:
    """Gathers results, so that each step makes one copy for each device and type."""

    def __init__(self) -> None:
        self._asked: list[tuple[Tensor, Receiver]] = []
        self._places: list[tuple[int, slice, tuple[int, ...], Receiver]] = []
        self.parcels: list[Parcel] = []

    def __bool__(self) -> bool:
        return bool(self._asked or self._places)

    def ask(self, tensor: Tensor, receiver: Receiver) -> None:
        """`tensor` must be ours alone. Receivers are called in order, with numpy arrays."""
        self._asked.append((tensor, receiver))

    def take_over(self, other: "Post", then: Callable[[], object]) -> None:
        """Carry what `other` was asked for, and call `then` once that has been received."""
        *first, (tensor, receiver) = other._asked
        self._asked += [*first, (tensor, lambda found: (receiver(found), then()))]
        other._asked = []

    def send(self) -> None:
        groups: dict[object, list[Tensor]] = defaultdict(list)
        sizes: dict[object, int] = defaultdict(int)
        for tensor, receiver in self._asked:
            key = tensor.device, tensor.dtype
            groups[key].append(tensor.reshape(-1))
            span = slice(sizes[key], sizes[key] + tensor.numel())
            sizes[key] = span.stop
            at = len(self.parcels) + list(groups).index(key)
            self._places.append((at, span, tuple(tensor.shape), receiver))
        self._asked = []
        self.parcels += [Parcel(torch.cat(group)) for group in groups.values()]

    def arrived(self, wait: float = 0.0) -> bool:
        deadline = time.monotonic() + wait
        while not all(parcel.arrived() for parcel in self.parcels):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        return True

    def deliver(self) -> None:
        contents = [parcel.take() for parcel in self.parcels]
        places, self._places = self._places, []
        for at, span, shape, receiver in places:
            receiver(contents[at][span].reshape(shape))
