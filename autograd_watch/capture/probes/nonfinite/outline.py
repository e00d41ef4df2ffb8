"""A copy of a graph's shape that keeps nothing of the graph alive.

On an accelerator an outline is taken for many passes and used for few. So it is stored as plain
tuples of numbers and names, which the garbage collector stops tracking, and is made into
`Operation`s only for a fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from autograd_watch.capture.core.tensor_ref import WeakTensors
from autograd_watch.capture.params.readable import in_memory
from autograd_watch.capture.probes import graph, graph_lines
from autograd_watch.capture.probes.graph import Node
from autograd_watch.capture.probes.nonfinite import saved
from autograd_watch.capture.probes.nonfinite.operations import Operation, Value
from autograd_watch.measure import torch_compat

OUTSIDE = -1  # In place of a node's number, for a tensor that no node of the graph made.

# The roles that a tensor can have for a node, other than that of a named input.
OUTPUT = "output"
INPUT_MEAN = "mean of the input"
GUARD = "guard"  # See `guard`.

# In place of a saved tensor's name, in a `Source`.
LOSS = "the loss"
LEAF = "the leaf"
ONE = "a constant one"

_BETWEEN_CHECKS = 8  # How many nodes are visited between two calls of `give_up`.
ONE_TENSOR = torch.ones((), device="cpu")
_NORMALISING = ("layer_norm", "batch_norm", "group_norm")

_NodeRow = tuple[str, int, bool, float | None, tuple[int, ...]]
"""A node's name, its order, whether it is custom, its exponent, and its operands' numbers."""

_ValueRow = tuple[int, str, torch.dtype, int | None, int | None]
"""A tensor's node, its role, its type, the node that made it, and its place in `parameters`."""


class Source(NamedTuple):
    """Where in a live graph one of an outline's tensors is found."""

    node: int  # For `LOSS`, its place among the losses.
    name: str
    unwanted: int | None = None  # If set, what is read is `guard(..., tensor, unwanted)`.


@dataclass
class Outline:
    """The nodes of a graph and the tensors that they saved, as numbers and names.

    Nodes are numbered from the loss outwards, and the roots come first.
    """

    roots: int  # How many there are.
    nodes: list[_NodeRow] = field(default_factory=list)
    values: list[_ValueRow] = field(default_factory=list)
    leaves: dict[int, int] = field(default_factory=dict)  # Places in `parameters`, by node.
    parameters: WeakTensors = field(default_factory=WeakTensors)
    # Each one's id and number of axes. The model may have been freed before a fault is heard of.
    identities: list[tuple[int, int]] = field(default_factory=list)

    @property
    def shape(self) -> graph_lines.Shape:
        return tuple((name, operands) for name, *_, operands in self.nodes)

    def with_parameters(self, parameters: Sequence[Tensor]) -> "Outline":
        """Return the outline of the same graph with other tensors as its leaves."""
        identities = [(id(each), each.dim()) for each in parameters]
        return replace(self, parameters=WeakTensors(parameters), identities=identities)

    def operations(self, readings: Sequence[Tensor | float | None] = ()) -> list[Operation]:
        """Build the graph of `Operation`s, and return its roots.

        `readings` has an entry for each of `values`: the tensor, its peak, or None if unread.
        """
        made = [Operation(*node[:4]) for node in self.nodes]
        for operation, lines in zip(made, graph_lines.known.of(self.shape), strict=True):
            operation.source = lines.made_at
        parameters = self.parameters.get()
        for operation, (*_, operands) in zip(made, self.nodes, strict=True):
            operation.operands = [None if at == OUTSIDE else made[at] for at in operands]
        for at, leaf_place in self.leaves.items():
            made[at].leaf = parameters[leaf_place]
            made[at].leaf_id, made[at].leaf_axes = self.identities[leaf_place]
        for (at, role, dtype, maker, place), reading in zip(self.values, readings, strict=False):
            operation = made[at]
            producer = None if maker is None or maker == OUTSIDE else made[maker]
            if reading is None:
                if role not in (INPUT_MEAN, GUARD):
                    operation.has_unread = True
                    if producer is not None:
                        producer.has_unread = True
                continue
            parameter = None if place is None else parameters[place]
            value = Value(dtype, is_outside=maker == OUTSIDE, parameter=parameter)
            if isinstance(reading, Tensor):
                value.tensor = reading
            else:
                value.peak = reading
            if producer is not None:
                producer.outputs.append(value)
            if role == GUARD:
                operation.is_guarded = value.largest() > 0
            elif role not in (OUTPUT, INPUT_MEAN):
                operation.inputs[role] = value
        return made[: self.roots]


def never() -> bool:
    """Serve as `give_up` for work that is to be finished."""
    return False


class OutlineBuilder:
    """Takes a live graph's `outline`, and gathers the `tensors` that its values stand for."""

    def __init__(self, grad_fns: Sequence[Node]) -> None:
        self._roots = list(dict.fromkeys(grad_fns))
        self._parameters: list[Tensor] = []
        self._guards: list[tuple[Source, Tensor]] = []
        self.numbers = {node: at for at, node in enumerate(self._roots)}
        self.outline = Outline(len(self._roots))
        self.tensors: list[Tensor] = []
        self.sources: list[Source] = []  # One for each of `tensors`.
        self.settings: list[tuple[int, str, Any]] = []  # Operands that the outline depends on.
        self.absent: list[tuple[int, str]] = []  # Saved tensors that are not among the values.

    def add_nodes(self, give_up: Callable[[], bool] = never) -> bool:
        """Add the graph's shape to the outline. Return False if `give_up` cut that short."""
        numbers = self.numbers
        for at, node in enumerate(graph.nodes(self._roots)):
            if not at % _BETWEEN_CHECKS and give_up():
                return False
            # A parent is numbered when it is first seen, which is also the order of the walk.
            operands = [
                OUTSIDE if parent is None else numbers.setdefault(parent, len(numbers))
                for parent, _ in graph.edges(node)
            ]
            name = graph.operation(node)
            order = graph.order(node)
            exponent = self._setting(node, "exponent") if name == "pow" else None
            row = name, order, graph.is_custom(node), exponent, tuple(operands)
            self.outline.nodes.append(row)
            if order < 0:
                self.outline.leaves[at] = self._add_parameter(node.variable)
        self.outline.parameters = WeakTensors(self._parameters)
        return True

    def add_values(self, roots: Sequence[Tensor], give_up: Callable[[], bool] = never) -> bool:
        """Add the losses, weights and saved tensors. Return False if `give_up` cut that short.

        Call it after `add_nodes`, and before backward frees what the graph has saved.
        """
        for place, root in enumerate(roots):
            if in_memory(root) and root.grad_fn in self.numbers:
                at = self.numbers[root.grad_fn]
                self._add(at, OUTPUT, root, at, Source(place, LOSS))
        for node, at in self.numbers.items():
            if not at % _BETWEEN_CHECKS and give_up():
                return False
            if at in self.outline.leaves:
                if in_memory(node.variable):
                    self._add(at, "self", node.variable, OUTSIDE, Source(at, LEAF))
            elif saved.names(type(node)):
                self._add_saved(at, node)
        for source, tensor in self._guards:
            name = self.outline.nodes[source.node][0]
            self._add(source.node, GUARD, guard(name, tensor, source.unwanted or 0), None, source)
        self.outline.parameters = WeakTensors(self._parameters)
        return True

    def _add_saved(self, at: int, node: Node) -> None:
        """Add the tensors that a node has saved, and note those that need a guard."""
        name, *_, operands = self.outline.nodes[at]
        found = saved.by_name(node)
        if not graph.is_custom(node):
            names = saved.names(type(node))
            self.absent += [(at, each) for each in names if not can_hold_nan(found.get(each))]
        for role, tensor in found.items():
            if role in saved.OUTPUTS:
                self._add(at, OUTPUT, tensor, at, Source(at, role))
                continue
            maker = OUTSIDE if tensor.grad_fn is None else self.numbers.get(tensor.grad_fn)
            is_known = maker == OUTSIDE or maker in operands
            self._add(at, role, tensor, maker if is_known else None, Source(at, role))
        if name == "div" and "other" in found:
            self._guards.append((Source(at, "other", 0), found["other"]))
        elif name == "div" and self._setting(node, "other"):
            self._guards.append((Source(at, ONE, 0), ONE_TENSOR))
        elif name.startswith("nll_loss") and "target" in found:
            ignored = self._setting(node, "ignore_index")
            self._guards.append((Source(at, "target", ignored), found["target"]))
        elif name.endswith(_NORMALISING) and operands[0] != OUTSIDE:
            # The saved mean is tiny, and is finite only if the whole input is.
            mean = saved.tensor(node, "result1")
            is_running = self._setting(node, "training") is False
            if mean is not None and mean.numel() and not is_running:
                self._add(at, INPUT_MEAN, mean, operands[0], Source(at, "result1"))

    def _setting(self, node: Node, name: str) -> Any:
        """Return an operand that is no tensor, and note that the outline depends on it."""
        value = saved.setting(node, name)
        if value is not None:
            self.settings.append((self.numbers[node], name, value))
        return value

    def _add(self, at: int, role: str, tensor: Tensor, maker: int | None, source: Source) -> None:
        """Add a floating-point tensor. A view of a parameter is added as the whole parameter."""
        if not can_hold_nan(tensor):
            return
        place = None
        if maker == OUTSIDE and isinstance(whole(tensor), Parameter):
            tensor = whole(tensor)
            place = self._add_parameter(tensor)
        self.outline.values.append((at, role, tensor.dtype, maker, place))
        self.tensors.append(tensor)
        self.sources.append(source)

    def _add_parameter(self, parameter: Tensor) -> int:
        """Add a parameter to the outline's, and return its place among them."""
        self._parameters.append(parameter)
        self.outline.identities.append((id(parameter), parameter.dim()))
        return len(self._parameters) - 1


def can_hold_nan(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


def whole(tensor: Tensor) -> Tensor:
    """Return the tensor that this is a view of, or else the tensor itself."""
    base = torch_compat.base(tensor)
    return tensor if base is None else base


def guard(operation: str, tensor: Tensor, unwanted: int) -> Tensor:
    """Return 1 if a divisor has no zero, or if a loss has any label that counts. Otherwise 0."""
    return (tensor.all() if operation == "div" else (tensor != unwanted).any()).float()


def of(grad_fns: Sequence[Node]) -> Outline:
    """Return a graph's outline without its values. That can still be taken after backward."""
    builder = OutlineBuilder(grad_fns)
    builder.add_nodes()
    return builder.outline
