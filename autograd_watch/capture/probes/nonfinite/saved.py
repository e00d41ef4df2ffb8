"""Reads the tensors that a graph has saved for backward, without running anything again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autograd_watch.capture.params.readable import in_memory
from autograd_watch.capture.probes import graph
from autograd_watch.measure.torch_compat import RAW_SAVED, SAVED, SHOWS_SAVED_TENSORS

OUTPUTS = ("result", "result0", "output", "out")
# Statistics and workspaces: neither what the operation was given nor what it gave.
_INCIDENTAL = ("result", "running_", "logsumexp", "log_sumexp", "total_weight", "log_alpha")
_names: dict[str, list[str]] = {}


def tensors(node: graph.Node) -> tuple[dict[str, Tensor], Tensor | None]:
    """Return an operation's inputs by name, and its output. Most save only some, or none."""
    inputs = by_name(node)
    outputs = [inputs.pop(name) for name in OUTPUTS if name in inputs]
    return inputs, outputs[0] if outputs else None


def by_name(node: graph.Node) -> dict[str, Tensor]:
    """Return the inputs and the output that an operation has saved, and that can be read."""
    if graph.is_custom(node):  # A user's own function may save anything.
        return {}
    found = ((name, tensor(node, name)) for name in names(type(node)))
    return {name: each for name, each in found if each is not None}


def names(kind: type) -> list[str]:
    """Return the names of the inputs and the output that this kind of node can save."""
    if kind.__name__ not in _names:  # Not keyed by the class, which may hold a compiled graph.
        every = [each.removeprefix(RAW_SAVED) for each in dir(kind) if each.startswith(RAW_SAVED)]
        _names[kind.__name__] = [n for n in every if n in OUTPUTS or not n.startswith(_INCIDENTAL)]
    return _names[kind.__name__]


def tensor(node: graph.Node, name: str) -> Tensor | None:
    """Return a node's saved tensor of this name, or None if it cannot be read as it is."""
    entry: Any = getattr(node, RAW_SAVED + name, None)
    if type(node).__name__ == graph.ZERO_LINEAR:  # It saves its input, weight and bias.
        entry = entry[0]
    if getattr(entry, "unpack_hook", True) is not None:  # Checkpointed, offloaded, or a list.
        return None
    found: Tensor | None = entry.data
    return found if found is not None and in_memory(found) else None


def constant_factor(grad_fns: Sequence[graph.Node]) -> float | None:
    """Return what a loss was last multiplied by, if that is a number.

    Divisions and casts that came after the multiplication are passed over.
    """
    node = grad_fns[0] if len(grad_fns) == 1 else None
    while node is not None and graph.operation(node) in ("div", "to_copy"):
        node = node.next_functions[0][0]
    if node is None or graph.operation(node) != "mul" or len(graph.parents(node)) != 1:
        return None
    if SHOWS_SAVED_TENSORS:
        factor = next(iter(tensors(node)[0].values()), None)
    else:
        factor = getattr(node, SAVED + ("other" if node.next_functions[0][0] else "self"))
    return float(factor) if factor is not None and factor.is_cpu and factor.numel() == 1 else None


def number(node: graph.Node, name: str) -> Any:
    """Return an operand that is a plain number. A tensor must not be unpacked, so it gives None."""
    return None if hasattr(node, RAW_SAVED + name) else getattr(node, SAVED + name)


def setting(node: graph.Node, name: str, default: Any = None) -> Any:
    """Return an operand that is no tensor, or `default` if the node has none of this name."""
    value = number(node, name) if hasattr(type(node), SAVED + name) else default
    # Torch gives a saved -1 as an unsigned number.
    return value - 2**64 if type(value) is int and value >= 2**63 else value
