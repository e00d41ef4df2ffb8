"""Which of a graph's tensors are read on a device, and where to find them in the next such graph.

Working that out takes over half as much Python time as the model's own passes. Most graphs are
built like an earlier one, so a plan is made once, and later passes only fetch what it lists.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from autograd_watch.capture.params.readable import in_memory
from autograd_watch.capture.probes import graph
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
    can_hold_nan,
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

    first_value: int  # The index of its first use among the outline's values.
    node: int  # An index into `graph.fingerprint`'s nodes; or for `LOSS`, into the losses.
    name: str
    dtype: torch.dtype
    unwanted: int | None  # As in `Source`.
    is_whole: bool  # Whether it is read instead of a view of it.
    parameter: int | None  # An index into the outline's parameters.


class ReadingPlan:
    """Reads the data first, and then the smallest tensors, up to a budget of values.

    It holds numbers and weak references, and so keeps no graph alive. It is kept when batches
    shrink, though more would then fit, so that batches of varying length do not keep replacing it.
    """

    def __init__(self, builder: OutlineBuilder, nodes: list[Node], budget: float) -> None:
        """Plan for a graph that `builder` has outlined, and whose fingerprint gave `nodes`."""
        index_of = {node: at for at, node in enumerate(nodes)}
        indices = [index_of[node] for node in builder.numbers]  # By number in the outline.
        self._outline = builder.outline
        self._leaves = [(indices[at], leaf) for at, leaf in self._outline.leaves.items()]
        self._settings = [(indices[at], name, value) for at, name, value in builder.settings]
        self._absent = [(indices[at], name) for at, name in builder.absent]
        self._budget = budget
        joined = _joined_slices(builder.tensors)
        tensors = [joined.get(at, tensor) for at, tensor in enumerate(builder.tensors)]
        firsts, self._places = _choose(builder, tensors, budget)
        self._items: list[_Item] = []
        self._data: list[int] = []  # The indices of the items that come from outside the graph.
        for at in firsts:
            _, _, dtype, maker, parameter = self._outline.values[at]
            node, name, unwanted = builder.sources[at]
            node = node if name == LOSS else indices[node]
            is_whole = at in joined or (parameter is not None and name != LEAF)
            if maker == OUTSIDE and name != LEAF:
                self._data.append(len(self._items))
            self._items.append(_Item(at, node, name, dtype, unwanted, is_whole, parameter))

    def reading(self, builder: OutlineBuilder) -> Reading:
        """Return what to read in the graph that the plan was made for."""
        tensors = []
        for item in self._items:
            tensor = builder.tensors[item.first_value]
            tensors.append(whole(tensor) if item.is_whole else tensor)
        return self._without_repeats(self._outline, tensors)

    def follow(self, nodes: list[Node], roots: Sequence[Tensor]) -> Reading | None:
        """Return what to read in a graph with the same fingerprint, or None if the plan is unfit.

        Such a graph may still have other weights, types, sizes or settings.
        """
        parameters = self._outline.parameters.get()
        outline = self._with_leaves_of(nodes, parameters)
        if outline is None:
            return None
        if any(saved.setting(nodes[at], name) != value for at, name, value in self._settings):
            return None
        if any(can_hold_nan(saved.tensor(nodes[at], name)) for at, name in self._absent):
            return None
        tensors = []
        for first_value, node, name, dtype, unwanted, is_whole, parameter in self._items:
            tensor = _fetch(node, name, nodes, roots)
            if tensor is None or tensor.layout is not torch.strided:
                return None
            if is_whole:
                tensor = whole(tensor)
            if unwanted is not None:
                operation = outline.nodes[outline.values[first_value][0]][0]
                tensor = guard(operation, tensor, unwanted)
            is_another = parameter is not None and tensor is not parameters[parameter]
            if is_another or tensor.dtype is not dtype:
                return None
            tensors.append(tensor)
        reading = self._without_repeats(outline, tensors)
        return reading if sum(map(Tensor.numel, reading.tensors)) <= self._budget else None

    def _with_leaves_of(self, nodes: list[Node], known: Sequence[Tensor | None]) -> Outline | None:
        """Return the outline with this graph's leaves, or None if it has other parameters.

        An input that requires a gradient is a new leaf in every pass.
        """
        leaves = {leaf: nodes[at].variable for at, leaf in self._leaves}
        changed = {leaf: tensor for leaf, tensor in leaves.items() if tensor is not known[leaf]}
        if not changed:
            return self._outline
        parameters = [changed.get(at, tensor) for at, tensor in enumerate(known)]
        alive = [tensor for tensor in parameters if tensor is not None]
        swapped = [*changed.values(), *(known[leaf] for leaf in changed)]
        if len(alive) < len(known) or any(isinstance(each, Parameter) for each in swapped):
            return None
        return self._outline.with_parameters(alive)

    def _without_repeats(self, outline: Outline, tensors: list[Tensor]) -> Reading:
        """Read a piece of data once even if several layers have saved it, as they do a mask.

        The graph does not show that those are one tensor, so it is checked in every pass.
        """
        firsts: dict[Hashable, int] = {}
        same_as = list(range(len(tensors)))
        for at in self._data:
            same_as[at] = firsts.setdefault(_memory(tensors[at]), at)
        new_places = {at: new for new, at in enumerate(dict.fromkeys(same_as))}
        places = [None if at is None else new_places[same_as[at]] for at in self._places]
        return Reading(outline, [tensors[at] for at in new_places], places)


def _fetch(node: int, name: str, nodes: list[Node], roots: Sequence[Tensor]) -> Tensor | None:
    if name == ONE:
        return ONE_TENSOR
    if name in (LEAF, LOSS):
        tensor: Tensor = nodes[node].variable if name == LEAF else roots[node]
        return tensor if in_memory(tensor) else None
    return saved.tensor(nodes[node], name)


def _choose(
    builder: OutlineBuilder, tensors: list[Tensor], budget: float
) -> tuple[list[int], list[int | None]]:
    """Return the values whose tensors are read, and for each value its place among those.

    Two values share a place only if they are the same tensor in every graph with this fingerprint.
    """
    values = builder.outline.values
    ranked = []
    for at, (_, role, dtype, maker, parameter) in enumerate(values):
        if dtype in _READABLE and tensors[at].layout is torch.strided:
            comes_first = role == INPUT_MEAN or (maker == OUTSIDE and parameter is None)
            ranked.append((not comes_first, tensors[at].numel(), at))
    nodes = list(builder.numbers)
    leaves = {id(nodes[at].variable): (nodes[at], 0) for at in builder.outline.leaves}
    firsts: list[int] = []
    places: list[int | None] = [None] * len(tensors)
    paid_for: set[Hashable] = set()
    place_of: dict[Hashable, int] = {}
    for _, size, at in sorted(ranked):
        _, role, _, maker, _ = values[at]
        tensor = tensors[at]
        origin = leaves.get(id(tensor))
        if maker is not None and maker != OUTSIDE and role != INPUT_MEAN:
            origin = _origin(tensor, nodes[maker])
        key = at if origin is None else (origin, _memory(tensor))
        is_data = origin is None and maker == OUTSIDE  # Its repeats are left out in each pass.
        charge = _memory(tensor) if is_data else key
        if charge not in paid_for:
            if size > budget:
                continue
            paid_for.add(charge)
            budget -= size
        if key not in place_of:
            place_of[key] = len(firsts)
            firsts.append(at)
        places[at] = place_of[key]
    return firsts, places


def _origin(tensor: Tensor, maker: Node) -> tuple[Node, int]:
    """Return the node and the output that computed a tensor, before any change of its shape."""
    node = tensor.grad_fn or maker  # A node's own saved output has no `grad_fn`.
    output = tensor.output_nr
    while graph.operation(node) in _KEEPING_VALUES and len(graph.edges(node)) == 1:
        ((node, output),) = graph.edges(node)
    return node, output


def _memory(tensor: Tensor) -> Hashable:
    """Return what is equal for a tensor and its reshaped or transposed views."""
    if tensor.is_contiguous() or in_memory_order(tensor).is_contiguous():
        return tensor.data_ptr(), tensor.dtype, tensor.numel()
    return tensor.data_ptr(), tensor.dtype, *sorted(zip(tensor.stride(), tensor.shape, strict=True))


def _joined_slices(tensors: list[Tensor]) -> dict[int, Tensor]:
    """Find slices that together make up a tensor, and return that tensor by each slice's index.

    Queries, keys and values are often slices of one layer's output. A slice has gaps, so each
    would take a launch of its own.
    """
    slices: dict[Tensor, dict[int, Tensor]] = defaultdict(dict)
    for at, tensor in enumerate(tensors):
        base = whole(tensor)
        if base is not tensor and base.grad_fn is not None and tensor.numel() < base.numel():
            slices[base][at] = tensor
    joined: dict[int, Tensor] = {}
    for base, parts in slices.items():
        sizes = {part.storage_offset(): part.numel() for part in parts.values()}
        if sum(sizes.values()) == base.numel():
            joined |= dict.fromkeys(parts, base)
    return joined
