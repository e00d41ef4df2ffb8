"""Finds the trained parameters that `torch.save` has never been given."""

from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.nn import Module

from autograd_watch.capture.params.readable import is_dense

_DEEPEST = 4


class SavedParameters:
    """Remembers which of one optimizer's parameters have been in any file so far."""

    def __init__(self) -> None:
        self._saved: set[str] = set()
        self.missing: list[str] | None = None

    def add(self, contents: list[Tensor], trained: Mapping[str, Tensor]) -> list[str] | None:
        """Take in a file's tensors. Return the names of those never saved, if that has changed.

        Files that come before the first with any of these parameters are passed over.
        """
        places = set(map(_place, contents))
        own = {name for name, tensor in trained.items() if _place(tensor) in places}
        if not (own or self._saved):
            return None
        # A parameter may have been saved as a copy: averaged, cast, or moved to the CPU.
        own_places = set(map(_place, trained.values()))
        copies = {tensor.shape for tensor in contents if _place(tensor) not in own_places}
        self._saved |= own | {name for name, tensor in trained.items() if tensor.shape in copies}
        missing = [name for name in trained if name not in self._saved]
        has_changed = missing != self.missing
        self.missing = missing
        return missing if has_changed else None


def tensors_in(value: object, depth: int = _DEEPEST) -> Iterator[Tensor]:
    """Yield the tensors in what is being saved, without an optimizer's state."""
    kind = type(value)
    if isinstance(value, Tensor):
        if is_dense(value):
            yield value
    elif isinstance(value, Module):
        yield from filter(is_dense, Module.parameters(value))
    elif depth and isinstance(value, dict) and not dict.__contains__(value, "param_groups"):
        for item in list(dict.values(value)):
            yield from tensors_in(item, depth - 1)
    elif depth and kind in (list, tuple):
        for item in value[:1000]:  # type: ignore[index]
            yield from tensors_in(item, depth - 1)


def _place(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
