"""The tensors that a graph has saved for backward, read without running anything again."""

from typing import Any

from torch import Tensor

from autograd_watch.capture.params.readable import in_memory
from autograd_watch.capture.probes import graph
from autograd_watch.torch_compat import RAW_SAVED, SAVED

_OUTPUTS = ("result", "result0", "output", "out")
# Statistics and workspaces: neither what the operation was given nor what it gave.
_INCIDENTAL = ("result", "running_", "logsumexp", "log_sumexp", "total_weight", "log_alpha")


def tensors(node: graph.Node) -> tuple[dict[str, Tensor], Tensor | None]:
    """An operation's inputs by name, and its output. Most operations save only some, or none."""
    inputs, output = {}, None
    if graph.is_custom(node):  # What it saves may be anything.
        return {}, None
    for attribute in dir(node):
        if not attribute.startswith(RAW_SAVED):
            continue
        name, entry = attribute.removeprefix(RAW_SAVED), getattr(node, attribute)
        if getattr(entry, "unpack_hook", True) is not None:  # Checkpointed, offloaded, or a list.
            continue
        tensor = entry.data
        if tensor is None or not in_memory(tensor):
            continue
        if name in _OUTPUTS:
            output = tensor
        elif not name.startswith(_INCIDENTAL):
            inputs[name] = tensor
    return inputs, output


def number(node: graph.Node, name: str) -> Any:
    """An operand that is a plain number. None for a tensor, which may not be read in this way."""
    return None if hasattr(node, RAW_SAVED + name) else getattr(node, SAVED + name)
