"""Measures the outputs of modules, for the `activations` option.

One global forward hook feeds it, so no module holds anything of autograd_watch's that could be
pickled or copied.

A module that is called several times in a step shows its last call. The hook would change compiled
graphs, so it is taken off once `torch.compile` is used.
"""

import math
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import Module

from autograd_watch.capture.core.trace import NonFiniteTrace
from autograd_watch.capture.params.readable import readable
from autograd_watch.measure import nonfinite, torch_compat, units
from autograd_watch.measure.backends.waiting import Waiting
from autograd_watch.measure.stats import TensorStats

_MOST_DESCRIBED = 4  # How many tensors of one output get statistics.
_MOST_CHECKED = 64  # How many tensors of one output or input are checked for NaN and Inf.
_DEEPEST_NESTING = 4  # Of the dicts, lists and tuples that are searched for tensors.
_SATURATING_RANGES: dict[type[Module], tuple[float, float]] = {
    nn.Sigmoid: (0.0, 1.0),
    nn.Hardsigmoid: (0.0, 1.0),
    nn.Tanh: (-1.0, 1.0),
}
_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d)


class Output(NamedTuple):
    """The statistics of what a module returned from its last call."""

    module: weakref.ref[Module]
    tensors: dict[str, TensorStats]  # By what follows the module's name: "", "[1]", "[logits]".
    layers_before: int  # The thread's `layers` at the time.


class _ThisThread(threading.local):
    """Holds what this thread's forward passes have shown since their last step."""

    def __init__(self) -> None:
        self.outputs: dict[int, Output] = {}  # By the module's id, in the order of the calls.
        self.layers = 0  # Counts the calls of modules that have parameters.
        self.channels_first = False  # Whether the last such module puts channels on axis 1 of 3.
        self.fault: NonFiniteTrace | None = None  # The first NaN or +Inf.
        self.minus_inf: NonFiniteTrace | None = None  # The first -Inf, which may be only a mask.


class Activations:
    """Checks every module's output for NaN and Inf, and takes its statistics at a snapshot."""

    def __init__(self, backend: Waiting) -> None:
        self._backend = backend
        self._thread = _ThisThread()

    def on_forward(
        self, module: Module, inputs: Any, output: Any, *, in_backward: bool, with_stats: bool
    ) -> None:
        """Check the output of one call, and take its statistics too if `with_stats`.

        Gradient checkpointing calls modules again `in_backward`. Such a call counts only for a
        module that has no output yet, as with re-entrant checkpointing.
        """
        thread = self._thread
        if (in_backward and id(module) in thread.outputs) or _is_being_transformed():
            return
        tensors = dict(islice(_tensors(output), _MOST_CHECKED))
        if not in_backward and thread.fault is None:
            self._check_finite(module, inputs, tensors)
        if not with_stats:
            return
        if getattr(module, torch_compat.OWN_PARAMETERS):
            if not in_backward:
                thread.layers += 1
            thread.channels_first = isinstance(module, _CHANNELS_FIRST)
        described = {}
        for at, (label, tensor) in enumerate(islice(tensors.items(), _MOST_DESCRIBED)):
            suffix = label if at else ""  # The first tensor goes by the module's own name.
            described[suffix] = self._describe(module, tensor)
        thread.outputs.pop(id(module), None)  # So that it moves to the end.
        thread.outputs[id(module)] = Output(weakref.ref(module), described, thread.layers)

    def _describe(self, module: Module, tensor: Tensor) -> TensorStats:
        """Return a tensor's statistics, with its shares of dead units and of saturated values."""
        channels_first = tensor.dim() > 3 or (tensor.dim() == 3 and self._thread.channels_first)
        (stats,) = self._backend.describe([tensor])
        shares = {
            "dead": units.dead_share(tensor, axis=1 if channels_first else -1),
            "saturated": _saturated_share(module, tensor),
        }
        return stats._replace(columns=stats.columns | shares)

    def _check_finite(self, module: Module, inputs: Any, tensors: Mapping[str, Tensor]) -> None:
        thread = self._thread
        for tensor in tensors.values():
            value = nonfinite.worst(tensor)
            if value == "-Inf":
                thread.minus_inf = thread.minus_inf or _find_origin(module, inputs, tensor)
            elif value is not None:
                thread.fault = thread.fault or _find_origin(module, inputs, tensor)

    def take_trace(self) -> NonFiniteTrace | None:
        """Return and forget the origin of the first NaN or Inf in the latest forward pass."""
        thread = self._thread
        trace = thread.fault or thread.minus_inf
        thread.fault = thread.minus_inf = None
        return trace

    def outputs(self) -> list[tuple[weakref.ref[Module], str, TensorStats]]:
        """Return the module, name suffix and statistics of each tensor of the kept outputs."""
        thread = self._thread
        found = []
        for output in thread.outputs.values():
            # An output is that of a hidden layer if a module with parameters ran after it.
            hidden = {"hidden": float(output.layers_before < thread.layers)}
            for suffix, stats in output.tensors.items():
                marked = stats._replace(columns=stats.columns | hidden)
                found.append((output.module, suffix, marked))
        return found

    def forget_trained(self, trained: Callable[[int], bool]) -> None:
        """Forget the outputs of the modules that a step has `trained`, which is asked by id.

        Other outputs stay: in a GAN, one forward pass can serve the next optimizer too.
        """
        thread = self._thread
        if thread.outputs:
            thread.outputs = {
                module_id: output
                for module_id, output in thread.outputs.items()
                if not trained(module_id) and output.module()
            }


def _is_being_transformed() -> bool:
    """Return whether vmap or a JIT trace is active. Reading a value then raises or is recorded."""
    return bool(torch_compat.is_jit_tracing()) or torch_compat.functorch_transform() is not None


def _saturated_share(module: Module, output: Tensor) -> float:
    """Return the share of `output` near an end of its range, or NaN if `module` has no range."""
    for kind, (low, high) in _SATURATING_RANGES.items():
        if isinstance(module, kind):
            return units.saturated_share(output, low, high)
    return math.nan


def _tensors(value: object, label: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yield each readable floating-point tensor in `value`, with a label such as "[0][logits]"."""
    if isinstance(value, Tensor):
        if (value.is_floating_point() or value.is_complex()) and readable(value):
            yield label, value
    elif depth < _DEEPEST_NESTING and isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _tensors(item, f"{label}[{key}]", depth + 1)


def _first_nonfinite(inputs: Any, *, masks_too: bool) -> Tensor | None:
    harmless = (None,) if masks_too else (None, "-Inf")
    tensors = (tensor for _, tensor in islice(_tensors(inputs), _MOST_CHECKED))
    return next((tensor for tensor in tensors if nonfinite.worst(tensor) not in harmless), None)


def _nonfinite_argument(arguments: Any) -> Tensor | None:
    """Return a non-finite argument. -Inf counts only in the first: elsewhere it may be a mask."""
    found = _first_nonfinite(arguments, masks_too=False)
    return _first_nonfinite(arguments[:1], masks_too=True) if found is None else found


def _find_origin(module: Module, inputs: Any, output: Tensor) -> NonFiniteTrace:
    """Trace a non-finite `output` to the innermost running module that was given finite values.

    If every running module was given a non-finite value, it arose before the outermost was called.
    """
    callers = [(caller, given) for caller, given in _running_modules() if caller is not module]
    tensor = output
    label = "output"
    for running, arguments in [(module, inputs), *callers]:
        nonfinite_argument = _nonfinite_argument(arguments)
        if nonfinite_argument is None:
            return NonFiniteTrace(
                "forward",
                observed=True,
                module=weakref.ref(running),
                tensor=label,
                elements=nonfinite.elements(tensor),
            )
        tensor = nonfinite_argument
        label = "result"  # To the caller, this argument is an intermediate result.
    return NonFiniteTrace(
        "input" if tensor.grad_fn is None else "forward",
        observed=True,
        relation="before",
        module=weakref.ref(module),
        tensor="input",
        elements=nonfinite.elements(tensor),
    )


def _running_modules() -> Iterator[tuple[Module, Any]]:
    """Yield the modules whose calls are on the stack, with their arguments, innermost first."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is torch_compat.MODULE_CALL:
            yield torch_compat.module_call(frame)
