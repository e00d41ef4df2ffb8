"""Figures that a device has yet to send. They have no stand-in value that could be mistaken."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")


class HostCopy:
    """A small result on a device, and its values once a `Transfer` has brought them to the host."""

    def __init__(self, parts: Sequence[Tensor], shape: tuple[int, ...]) -> None:
        self.parts = parts  # Of one device and type, with one axis at most. Empty once sent.
        self.shape = shape
        self.array: NDArray[Any] | None = None

    def result(self) -> NDArray[Any]:
        if self.array is None:
            raise LookupError("this figure has not arrived from the device")
        return self.array


class Pending(Generic[T]):
    """A figure that is computed, once, when the copies that it needs have arrived."""

    def __init__(self, copies: list[HostCopy], build: Callable[[], T]) -> None:
        self.copies = copies
        self._build = build
        self._built: list[T] = []

    @property
    def has_arrived(self) -> bool:
        return all(copy.array is not None for copy in self.copies)

    def result(self) -> T:
        """Return the figure. This never waits, and raises if the copies have not arrived."""
        if not self._built:
            self._built.append(self._build())
        return self._built[0]


Later: TypeAlias = T | Pending[T]
"""A figure itself, where there was nothing to wait for, or else a `Pending` one."""


def known(figure: Later[T]) -> T:
    """Return a figure's value. A pending one must have arrived."""
    return figure.result() if isinstance(figure, Pending) else figure


def on_host(tensor: Tensor) -> Pending[NDArray[Any]]:
    """Return the pending values of `tensor`, which must not change until its step has ended.

    It must be float64, or hold integer counts: see how `transit` tells that values have arrived.
    """
    copy = HostCopy([tensor.reshape(-1)], tensor.shape)
    return Pending([copy], copy.result)


def scalars_on_host(scalars: Sequence[Tensor]) -> Pending[NDArray[Any]]:
    """Return what `on_host(torch.stack(scalars))` would, without the launches for stacking."""
    copy = HostCopy(scalars, (len(scalars),))
    return Pending([copy], copy.result)


def derive(function: Callable[..., T], *figures: Any) -> Later[T]:
    """Return `function(*figures)`: at once, or as a `Pending` if any of the figures is one."""
    copies = copies_of(figures)
    if not copies:
        return function(*figures)
    return Pending(copies, lambda: function(*map(known, figures)))


def copies_of(figures: Sequence[object]) -> list[HostCopy]:
    """Return the copies that `figures` are waiting for, each once."""
    copies: dict[HostCopy, None] = {}
    for figure in figures:
        if isinstance(figure, Pending):
            copies.update(dict.fromkeys(figure.copies))
    return list(copies)
