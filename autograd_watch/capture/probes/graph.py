"""Walks and names the nodes of an autograd graph."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from autograd_watch.checks.operations import COMPILED
from autograd_watch.checks.operations import RESHAPING as RESHAPING
from autograd_watch.measure.tensors import Number
from autograd_watch.measure.torch_compat import BROADCAST, sequence_number

Node = Any

ZERO_LINEAR = "LinearFunctionForZeroStage3Backward"
# DeepSpeed's stage 3 puts these in the place of linear layers, and around every module.
_STANDS_FOR = {
    ZERO_LINEAR: "addmm",
    "PreBackwardFunctionForModuleBackward": "alias",
    "PostBackwardFunctionModuleBackward": "alias",
    "GatherBackward": "cat",  # These two are `nn.DataParallel`'s.
    "ScatterBackward": "split",
}

_ORIGINALS = "autograd_watch.originals"
_SCALE = "autograd_watch.scale"
_BETWEEN_CHECKS = 64  # How many nodes are visited between two calls of `give_up`.
_NODES_TO_FIND_SCALE = 32  # A loss is scaled just before its backward.


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors in an argument that is one, or a list or tuple of them."""
    # Never any other iterable: going through a generator would leave it empty for its owner.
    if isinstance(value, (list, tuple)):
        return [item for item in value if isinstance(item, Tensor)]
    return [value] if isinstance(value, Tensor) else []


def nodes(first: Sequence[Node], stops_at: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Yield these nodes and all that they depend on, the nearest first.

    The walk does not go beyond a node that `stops_at` accepts.
    """
    queue = list(first)
    seen = {None, *queue}
    for node in queue:
        yield node
        if stops_at is None or not stops_at(node):
            for parent, _ in edges(node):
                if parent not in seen:
                    seen.add(parent)
                    queue.append(parent)


def fingerprint(
    first: Sequence[Node], give_up: Callable[[], bool]
) -> tuple[list[Node], tuple[int, ...]] | None:
    """Return a graph's nodes, and numbers that are the same for graphs that are built alike.

    Nodes that match have the same place in the list. Return None if `give_up` cut the walk short.
    On an accelerator this runs before most backward passes, so it has a loop of its own, without
    the function calls that `nodes` makes for each node.
    """
    found = list(dict.fromkeys(first))
    places = {node: at for at, node in enumerate(found)} | {None: -1}
    links: list[int] = []
    for at, node in enumerate(found):
        if not at % _BETWEEN_CHECKS and give_up():
            return None
        for parent, output in node.next_functions:
            place = places.get(parent)
            if place is None:
                place = places[parent] = len(found)
                found.append(parent)
            links += (at, place, output)
    # A class may hold a compiled graph, so only its id is kept.
    return found, (*map(id, map(type, found)), *links)


def edges(node: Node) -> Sequence[tuple[Node, int]]:
    """Return the node that made each operand, or None, and which of its outputs the operand is.

    `nn.DataParallel` copies all parameters in one node, which would make every layer seem to use
    them all. An edge to such a copy is returned as an edge to its own parameter.
    """
    found: Sequence[tuple[Node, int]] = node.next_functions
    for parent, _ in found:
        if type(parent) is BROADCAST:
            return [_past_broadcast(*edge) for edge in found]
    return found


def _past_broadcast(node: Node, output: int) -> tuple[Node, int]:
    if type(node) is not BROADCAST:
        return node, output
    if _ORIGINALS not in node.metadata:  # Torch builds that long tuple anew at each reading.
        node.metadata[_ORIGINALS] = node.next_functions
    originals: Sequence[tuple[Node, int]] = node.metadata[_ORIGINALS]
    return originals[output % len(originals)]


def parents(node: Node) -> list[Node]:
    return [parent for parent, _ in edges(node) if parent is not None]


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def operation(node: Node) -> str:
    """Return `log_softmax` for LogSoftmaxBackward0. A custom function keeps its class's name."""
    return _operation(type(node).__name__, is_custom(node))


@cache
def _operation(kind: str, custom: bool) -> str:
    if kind in _STANDS_FOR:
        return _STANDS_FOR[kind]
    name = re.sub(r"Backward\d*$", "", kind)
    if custom:
        return COMPILED if name == "CompiledFunction" else name
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    return name.removeprefix("native_").removeprefix("linalg_")


def is_custom(node: Node) -> bool:
    """Say whether it is a `torch.autograd.Function`, whose inside we cannot see."""
    return isinstance(node, BackwardCFunction) and type(node).__name__ not in _STANDS_FOR


def order(node: Node) -> int:
    """Return a number that rises as the forward pass goes on."""
    return -1 if is_leaf(node) else sequence_number(node)


def leaves(first: Sequence[Node]) -> list[Tensor]:
    """Return the tensors that backward gives gradients to, those furthest from the loss first."""
    return [node.variable for node in nodes(first) if is_leaf(node)][::-1]


def own_leaves(node: Node) -> list[Tensor]:
    """Return the parameters that an operation uses directly, or after a transpose, cast or view."""
    found = []
    for parent in parents(node):
        while operation(parent) in RESHAPING and len(parents(parent)) == 1:
            (parent,) = parents(parent)
        if is_leaf(parent):
            found.append(parent.variable)
    return sorted(found, key=Tensor.dim, reverse=True)


def depths(grad_fns: Sequence[Node], tensors: Sequence[Tensor | None]) -> dict[int, int]:
    """Return, by each tensor's index, the most layers between the input and its first use.

    Layers that follow one another differ in this. Alternatives, such as experts or heads, do not.
    """
    indices = {id(tensor): index for index, tensor in enumerate(tensors)}
    found: dict[int, int] = {}
    layers_up_to: dict[Node, int] = {}
    for node in sorted(nodes(grad_fns), key=order):
        depth = max((layers_up_to.get(parent, 0) for parent in parents(node)), default=0)
        own = [] if operation(node) in RESHAPING else own_leaves(node)
        layers_up_to[node] = depth + 1 if own else depth
        if not is_custom(node):  # A compiled region may hold any number of layers.
            for leaf in own:
                if id(leaf) in indices:
                    found.setdefault(indices[id(leaf)], depth)
    return found


def mark_scaled(output: Tensor, scale: Number) -> None:
    """Note a loss scale on the graph, where it outlives `(scaler.scale(loss) / n).backward()`."""
    if output.grad_fn is not None:
        node: Node = output.grad_fn
        node.metadata[_SCALE] = scale


def scale_of(grad_fns: Sequence[Node]) -> Number | None:
    """Return the scale that `mark_scaled` has noted on this loss, if it has."""
    marks = (node.metadata.get(_SCALE) for node in islice(nodes(grad_fns), _NODES_TO_FIND_SCALE))
    return next((mark for mark in marks if mark is not None), None)
