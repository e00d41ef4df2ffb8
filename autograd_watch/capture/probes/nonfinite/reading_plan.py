"""Which of a graph's tensors are read on a device, and where to find them in the next such graph.

Working that out takes over half as much Python time as the model's own passes. Most graphs are
built like an earlier one, so a plan is made once, and later passes only fetch what it lists.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autograd_watch.capture.params.readable import in_memory
from autograd_watch.capture.probes.graph import Node
from autograd_watch.capture.probes.nonfinite import saved
from autograd_watch.capture.probes.nonfinite.outline import (
    INPUT_MEAN,
    LEAF,
    LOSS,
    ONE,
    ONE_TENSOR,
    OUTSIDE,
    Outline,
    OutlineBuilder,
    guard,
    whole,
)
from autograd_watch.measure.tensors import in_memory_order

_READABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# The result of each of these holds all of its operand's values, and no others.
_KEEPING_VALUES = frozenset(
    "view unsafe_view reshape_alias t transpose permute squeeze unsqueeze alias".split()
)


class Reading(NamedTuple):
    """What is read for one backward pass."""

    outline: Outline
    tensors: list[Tensor]
    places: list[int | None]  # For each of the outline's values, its place among `tensors`.


class _Item(NamedTuple):
    """One tensor that a plan reads."""

    value: int  # The place of its first use among the outline's values.
    node: int  # Its node's place in `graph.fingerprint`'s list; or for `LOSS`, as in `Source`.
    name: str
    dtype: torch.dtype
    unwanted: int | None  # As in `Source`.
    is_whole: bool  # Whether it is read in the place of a view of it.
    parameter: int | None  # Its place among the outline's parameters.


class ReadingPlan:
    """Reads the data first, and then the smallest tensors, up to a budget of values.

    It holds numbers and weak references, and so keeps no graph alive.
    """

    def __init__(self, builder: OutlineBuilder, nodes: list[Node], budget: float) -> None:
        """Plan for a graph that `builder` has outlined, and whose fingerprint gave `nodes`."""
        place_of = {node: at for at, node in enumerate(nodes)}
        places = [place_of[node] for node in builder.numbers]
        self._outline = builder.outline
        self._leaves = [(places[at], leaf) for at, leaf in self._outline.leaves.items()]
        self._settings = [(places[at], name, value) for at, name, value in builder.settings]
        self._packed = [(places[at], name) for at, name in builder.packed]
        self._budget = budget
        joined = _join_slices(builder.tensors)
        firsts, self._places = _choose(builder, budget)
        self._items: list[_Item] = []
        self._data = []  # The places among the items of those that come from outside the graph.
        for at in firsts:
            _, _, dtype, maker, parameter = self._outline.values[at]
            node, name, unwanted = builder.sources[at]
            node = node if name == LOSS else places[node]
            is_whole = at in joined or (parameter is not None and name != LEAF)
            if maker == OUTSIDE and name != LEAF:
                self._data.append(len(self._items))
            self._items.append(_Item(at, node, name, dtype, unwanted, is_whole, parameter))

    def reading(self, builder: OutlineBuilder) -> Reading:
        """Return what to read in the graph that the plan was made for."""
        return self._without_repeats([builder.tensors[item.value] for item in self._items])

    def follow(self, nodes: list[Node], roots: Sequence[Tensor]) -> Reading | None:
        """Return what to read in a graph with the same fingerprint, or None if the plan is unfit.

        Such a graph may still have other weights, types, sizes or settings.
        """
        parameters = self._outline.parameters.get()
        if any(nodes[at].variable is not parameters[leaf] for at, leaf in self._leaves):
            return None
        if any(saved.setting(nodes[at], name) != value for at, name, value in self._settings):
            return None
        if not all(saved.is_packed(nodes[at], name) for at, name in self._packed):
            return None
        tensors = []
        for value, node, name, dtype, unwanted, is_whole, parameter in self._items:
            tensor = _fetch(node, name, nodes, roots)
            if tensor is None or tensor.layout is not torch.strided:
                return None
            if is_whole:
                tensor = whole(tensor)
            if unwanted is not None:
                operation = self._outline.nodes[self._outline.values[value][0]][0]
                tensor = guard(operation, tensor, unwanted)
            is_another = parameter is not None and tensor is not parameters[parameter]
            if is_another or tensor.dtype is not dtype:
                return None
            tensors.append(tensor)
        reading = self._without_repeats(tensors)
        return reading if sum(map(Tensor.numel, reading.tensors)) <= self._budget else None

    def _without_repeats(self, tensors: list[Tensor]) -> Reading:
        """Read a mask that every layer uses only once. The graph does not show that it is one."""
        firsts: dict[Hashable, int] = {}
        same_as = list(range(len(tensors)))
        for at in self._data:
            same_as[at] = firsts.setdefault(_memory(tensors[at]), at)
        new_places = {at: new for new, at in enumerate(dict.fromkeys(same_as))}
        places = [None if at is None else new_places[same_as[at]] for at in self._places]
        return Reading(self._outline, [tensors[at] for at in new_places], places)


def _fetch(node: int, name: str, nodes: list[Node], roots: Sequence[Tensor]) -> Tensor | None:
    if name == ONE:
        return ONE_TENSOR
    if name in (LEAF, LOSS):
        tensor: Tensor = nodes[node].variable if name == LEAF else roots[node]
        return tensor if in_memory(tensor) else None
    return saved.tensor(nodes[node], name)


def _choose(builder: OutlineBuilder, budget: float) -> tuple[list[int], list[int | None]]:
    """Return the values whose tensors are read, and for each value its place among those.

    Two values share a place only if they are the same tensor in every graph with this fingerprint.
    """
    ranked = []
    for at, (_, role, dtype, maker, parameter) in enumerate(builder.outline.values):
        tensor = builder.tensors[at]
        if dtype in _READABLE and tensor.layout is torch.strided:
            comes_first = role == INPUT_MEAN or (maker == OUTSIDE and parameter is None)
            ranked.append((not comes_first, tensor.numel(), at))
    leaves = {
        builder.outline.identities[leaf][0]: at for at, leaf in builder.outline.leaves.items()
    }
    firsts: list[int] = []
    places: list[int | None] = [None] * len(builder.tensors)
    paid_for: set[Hashable] = set()
    place_of: dict[Hashable, int] = {}
    for _, size, at in sorted(ranked):
        tensor = builder.tensors[at]
        memory = _memory(tensor)
        if memory not in paid_for:
            if size > budget:
                continue
            paid_for.add(memory)
            budget -= size
        origin = leaves.get(id(tensor), _origin(builder, at))
        key = at if origin is None else (origin, memory)
        if key not in place_of:
            place_of[key] = len(firsts)
            firsts.append(at)
        places[at] = place_of[key]
    return firsts, places


def _origin(builder: OutlineBuilder, value: int) -> int | None:
    """Return the node that computed a value, before any change of its shape, if that is known."""
    _, role, _, maker, _ = builder.outline.values[value]
    if maker is None or maker == OUTSIDE or role == INPUT_MEAN:
        return None
    at = builder.numbers.get(builder.tensors[value].grad_fn, maker)
    while True:
        name, *_, operands = builder.outline.nodes[at]
        if name not in _KEEPING_VALUES or len(operands) != 1:
            return at
        at = operands[0]


def _memory(tensor: Tensor) -> Hashable:
    """Return what is equal for a tensor and its reshaped or transposed views."""
    if tensor.is_contiguous() or in_memory_order(tensor).is_contiguous():
        return tensor.data_ptr(), tensor.dtype, tensor.numel()
    return tensor.data_ptr(), tensor.dtype, *sorted(zip(tensor.stride(), tensor.shape, strict=True))


def _join_slices(tensors: list[Tensor]) -> set[int]:
    """Put the whole in the place of slices that together make it up, and return those places.

    Queries, keys and values are often slices of one layer's output. A slice has gaps, so each
    would take a launch of its own.
    """
    slices: dict[Tensor, dict[int, Tensor]] = defaultdict(dict)
    for at, tensor in enumerate(tensors):
        base = whole(tensor)
        if base is not tensor and base.grad_fn is not None and tensor.numel() < base.numel():
            slices[base][at] = tensor
    joined: set[int] = set()
    for base, parts in slices.items():
        sizes = {part.storage_offset(): part.numel() for part in parts.values()}
        if sum(sizes.values()) == base.numel():
            joined |= parts.keys()
            for at in parts:
                tensors[at] = base
    return joined
