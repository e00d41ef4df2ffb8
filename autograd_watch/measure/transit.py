"""Brings an accelerator's small results to the host. Only `wait_for` waits for the device.

Their place on the host is first filled with a value that no result has. They have arrived when none
of that is left. Asking a CUDA event instead, from any thread, would break a graph capture that is
under way.
"""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from autograd_watch.core.signals import ignoring
from autograd_watch.measure.pending import HostCopy, copies_of
from autograd_watch.measure.tensors import Number

UNSYNCED = ("cuda",)
"""Devices that we do not wait for by default. Others may lack float64 or pinned memory."""

_SMALLEST_BUFFER = 1024  # Elements.
_NOT_YET = {torch.float64: -1.2345e308, torch.int32: -1, torch.int64: -1}  # Integers are counts.
_MOST_SCALARS = 255  # How many `AsyncScalar`s can be on their way at once.


def is_async(tensor: Tensor) -> bool:
    """Return whether `tensor` is on a device that we do not wait for by default."""
    return ("cpu" if tensor.is_cpu else tensor.device.type) in UNSYNCED


def copy_of(scalar: Tensor) -> Number:
    """Copy a scalar. The original may be changed in place, and would keep its graph alive."""
    if is_async(scalar):
        return scalar.to(torch.float64, copy=True)
    return scalar.item() if scalar.is_cpu else scalar.to(torch.float32, copy=True)


class PinnedBuffer:
    """Host memory that is used again and again, and never freed.

    Freeing it calls CUDA from a destructor. That aborts a forked child, such as a DataLoader's
    worker, and also a process whose device has failed.
    """

    def __init__(self, dtype: torch.dtype, size: int, pinned: bool) -> None:
        self.kind = dtype, size, pinned
        self.not_yet = _NOT_YET[dtype]
        with torch.inference_mode(False):
            self.values = torch.empty(size, dtype=dtype, device="cpu", pin_memory=pinned)
        self.array = self.values.numpy()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.values))  # Not even the exit frees it.


_vacant: dict[tuple[torch.dtype, int, bool], list[PinnedBuffer]] = defaultdict(list)


class _Sent(NamedTuple):
    """Copies that are on their way into the start of one buffer."""

    buffer: PinnedBuffer
    size: int
    copies: list[HostCopy]

    def has_arrived(self) -> bool:
        values = self.buffer.array[: self.size]
        # A snapshot has many values, so they are scanned only once the last has arrived.
        return self.buffer.not_yet not in values[-1:] and self.buffer.not_yet not in values


class Transfer:
    """Copies one step's results to the host, in one copy for each device and type."""

    def __init__(self, copies: Sequence[HostCopy]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[HostCopy]] = defaultdict(list)
        for copy in dict.fromkeys(copies):
            if copy.parts:
                groups[copy.parts[0].device, copy.parts[0].dtype].append(copy)
        self._sent = [_send(group) for group in groups.values()]
        self._devices = {device for device, _ in groups}

    def submit(self) -> None:
        """Make the driver submit the copies. On Windows it holds work back until it is asked.

        Only the training thread may call this.
        """
        for device in self._devices:
            with ignoring(RuntimeError):  # The device may have failed, or we may have been forked.
                if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                    torch.cuda.current_stream(device).query()

    def wait(self) -> None:
        """Wait until the devices have done all that this thread has asked of them."""
        for device in self._devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()

    def arrived(self, wait: float = 0.0) -> bool:
        """Return whether all copies have arrived, after waiting for up to `wait` seconds.

        It reads host memory, and never calls the device.
        """
        deadline = time.monotonic() + wait
        for sent in self._sent:
            while not sent.has_arrived():
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
        return True

    def deliver(self) -> None:
        """Give each `HostCopy` its values, and put the buffers back. Call it after `arrived`."""
        while self._sent:
            buffer, _, copies = self._sent.pop()
            start = 0
            for copy in copies:
                end = start + math.prod(copy.shape)
                copy.array = buffer.array[start:end].reshape(copy.shape).copy()
                start = end
            _vacant[buffer.kind].append(buffer)


def wait_for(figures: Sequence[object]) -> None:
    """Bring these figures to the host now, with one wait for each device."""
    if copies := copies_of(figures):
        transfer = Transfer(copies)
        transfer.wait()
        transfer.deliver()


class AsyncScalar:
    """One float64 on its way to the host, for whoever has other work to do until it is there."""

    def __init__(self, scalar: Tensor) -> None:
        self._buffer = _scalar_buffer(pinned=scalar.is_cuda)
        self._index = _free_index(self._buffer)
        if self._index is not None:
            self._buffer.array[self._index] = self._buffer.not_yet
            self._buffer.values[self._index].copy_(scalar, non_blocking=True)

    def value(self) -> float | None:
        """Return the value, or None until it has arrived.

        Ask before making another `AsyncScalar`, which may reuse this one's place in the buffer.
        """
        if self._index is None:
            return None
        found = float(self._buffer.array[self._index])
        return None if found == self._buffer.not_yet else found


@cache
def _scalar_buffer(pinned: bool) -> PinnedBuffer:
    buffer = PinnedBuffer(torch.float64, _MOST_SCALARS, pinned)
    buffer.array[:] = 0
    return buffer


def _free_index(buffer: PinnedBuffer) -> int | None:
    """Return a place in `buffer` to which no copy is still on its way, if there is one."""
    index = int((buffer.array != buffer.not_yet).argmax())
    return None if buffer.array[index] == buffer.not_yet else index


def _send(copies: list[HostCopy]) -> _Sent:
    """Start copying tensors of one device and type."""
    parts = [part for copy in copies for part in copy.parts]
    flat = torch.hstack(parts) if len(parts) > 1 else parts[0].reshape(-1)
    kind = flat.dtype, max(_SMALLEST_BUFFER, 1 << len(flat).bit_length()), flat.is_cuda
    buffer = _vacant[kind].pop() if _vacant[kind] else PinnedBuffer(*kind)
    buffer.array[: len(flat)] = buffer.not_yet
    buffer.values[: len(flat)].copy_(flat, non_blocking=True)
    for copy in copies:
        copy.parts = ()  # No later transfer sends it again.
    return _Sent(buffer, len(flat), copies)
