"""Watches every operation of the replayed step, to learn which one made each NaN or Inf.

Not every NaN is a fault: a script may mask one out, and an attention mask is made of Inf. So each
is followed from tensor to tensor, and only one that reaches the loss or a gradient is reported.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autograd_watch.capture.replay.model_state import can_be_kept
from autograd_watch.measure import torch_compat
from autograd_watch.replay import stacks
from autograd_watch.replay.stacks import Stack

NAN = "NaN"
INF = "Inf"
_TESTS = {NAN: torch.isnan, INF: torch.isinf}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.cfloat, torch.cdouble)
# These read nothing of their first argument, or return memory that has not been initialised.
_OVERWRITING = ("copy_", "fill_")
_UNINITIALISED = ("empty", "new_empty", "resize", "set_")


@dataclass(frozen=True)
class Origin:
    """The call of an operation whose result held a NaN or an Inf that no earlier one had made."""

    order: int
    kind: str  # `NAN` or `INF`.
    operation: str  # Empty if we saw none.
    inputs: dict[str, Any]  # Its arguments by name, with copies of the tensors.
    first_bad: tuple[int, ...] | None  # An index into the result, if the operation is elementwise.
    shape: tuple[int, ...]  # Of the result.
    stack: Stack  # For an operation in backward, that of the forward operation behind it.
    node: str | None = None  # The autograd node that ran it, if it was in backward.
    was_in_input: bool = False  # The operation is only the first that we saw reading the value.
    infinity: "Origin | None" = None  # For a NaN: the origin of an Inf among its inputs.


class OperationTracer(torch_compat.DispatchMode):  # type: ignore[misc]
    """A dispatch mode that notes the origin of each tensor's NaN and Inf."""

    def __init__(self, *, follows_backward: bool, keeps_variables: bool) -> None:
        super().__init__()
        self._follows_backward = follows_backward
        self._keeps_variables = keeps_variables
        self._order = itertools.count()
        # By storage, so that views share them. Each has an origin for each kind of value.
        self._origins: weakref.WeakKeyDictionary[Any, dict[str, Origin]]
        self._origins = weakref.WeakKeyDictionary()
        self._forward_stacks: dict[int, Stack] = {}  # By the sequence number of an autograd node.

    def start(self) -> None:
        """Trace this thread, and its backward passes, until the process ends."""
        self.__enter__()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the replay's own operations untraced, and unseen by tensor subclasses."""
        with torch_compat.disable_dispatch_modes(), torch_compat.DisableTorchFunction():
            yield

    def origin_of(self, tensors: Sequence[Tensor]) -> Origin | None:
        """Return the origin of a NaN in these tensors, or else of an Inf, or else None."""
        for kind in _TESTS:
            holders = _holding(kind, tensors)
            if holders:
                unseen = Origin(0, kind, "", {}, None, (), self._stack(), was_in_input=True)
                return _to_blame(self._earliest(kind, holders) or unseen)
        return None

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        if self._follows_backward and torch_compat.current_node() is None:
            self._note_forward_stack()
        if operation.is_view or name.startswith(_UNINITIALISED):
            return operation(*args, **kwargs)
        inputs = dict(zip(torch_compat.argument_names(operation), args, strict=False)) | kwargs
        if name in _OVERWRITING:
            del inputs["self"]
        with torch_compat.DisableTorchFunction():
            before = _copied(inputs) if torch_compat.writes_to_inputs(operation) else inputs
        result = operation(*args, **kwargs)
        with torch_compat.DisableTorchFunction():
            for output in _tensors([result]):
                if not output.isfinite().all():
                    self._note_origins(operation, inputs, before, output)
        return result

    def _note_forward_stack(self) -> None:
        """Autograd makes a node just before it runs that node's operation."""
        number = torch_compat.next_sequence_number() - 1
        if number not in self._forward_stacks:
            self._forward_stacks[number] = self._stack()

    def _note_origins(
        self, operation: Any, inputs: dict[str, Any], before: dict[str, Any], output: Tensor
    ) -> None:
        """`before` has the values that `inputs` had before the operation, which may change them."""
        pairs = list(zip(_tensors(inputs.values()), _tensors(before.values()), strict=True))
        holders = {
            kind: [tensor for tensor, values in pairs if test(values).any()]
            for kind, test in _TESTS.items()
        }
        inherited = {kind: self._earliest(kind, holders[kind]) for kind in _TESTS}
        for kind, test in _TESTS.items():
            is_bad = test(output)
            if not is_bad.any():
                continue
            node = torch_compat.current_node()
            is_elementwise = torch.Tag.pointwise in operation.tags
            origin = inherited[kind] or Origin(
                order=next(self._order),
                kind=kind,
                operation=operation.overloadpacket.__name__,
                inputs=_copied(before),
                first_bad=_first_index(is_bad) if is_elementwise else None,
                shape=tuple(output.shape),
                stack=self._stack_of(node),
                node=None if node is None else node.name(),
                was_in_input=bool(holders[kind]),
                infinity=inherited[INF] if kind == NAN else None,
            )
            self._origins.setdefault(output.untyped_storage(), {})[kind] = origin

    def _earliest(self, kind: str, holders: Sequence[Tensor]) -> Origin | None:
        """Return the first origin of these tensors' values. One that we saw being made is best."""
        known = (self._origins.get(tensor.untyped_storage(), {}).get(kind) for tensor in holders)
        return min(filter(None, known), key=lambda o: (o.was_in_input, o.order), default=None)

    def _stack_of(self, node: Any) -> Stack:
        number = -1 if node is None else torch_compat.sequence_number(node)
        return self._forward_stacks.get(number) or self._stack()

    def _stack(self) -> Stack:
        return stacks.current(with_variables=self._keeps_variables)


def _to_blame(origin: Origin) -> Origin:
    """An infinite gradient is the fault, even if it only becomes a NaN some operations later."""
    infinity = origin.infinity
    return infinity if infinity is not None and infinity.node is not None else origin


def _tensors(values: Any) -> Iterator[Tensor]:
    """Yield the tensors that can hold a NaN, among these values and in lists of them."""
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif isinstance(value, Tensor) and value.dtype in _DTYPES and can_be_kept(value):
            yield value


def _holding(kind: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in _tensors(tensors) if _TESTS[kind](tensor).any()]


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copied(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_copied(each) for each in value]
    return value.detach().clone() if isinstance(value, Tensor) and can_be_kept(value) else value


def _first_index(mask: Tensor) -> tuple[int, ...]:
    flat = int(mask.reshape(-1).byte().argmax())
    return tuple(map(int, np.unravel_index(flat, tuple(mask.shape))))
