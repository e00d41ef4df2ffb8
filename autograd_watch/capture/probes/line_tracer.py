"""Takes the lines of a few forward passes, with torch's anomaly mode.

In that mode, autograd asks `format_stack` for the call stack whenever it makes a node. We answer
with the user's line alone, which is many times quicker and reads no source text. The mode is never
on during backward, and never checks for NaN. If the script asks for the mode's setting or changes
it, we stop first, so that it only ever sees its own.

A script that sets the mode in every step therefore gets no lines for its operations.
"""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from autograd_watch.capture.core.patches import Patches, keeps_plan
from autograd_watch.capture.probes import graph, graph_lines
from autograd_watch.capture.probes.declarations import Declarations
from autograd_watch.capture.probes.graph_lines import OpLines
from autograd_watch.capture.probes.nonfinite import outline
from autograd_watch.checks import operations
from autograd_watch.measure import torch_compat
from autograd_watch.process import source_lines
from autograd_watch.process.replacements import Replacements
from autograd_watch.schema.source import SourceLine

PART = "source-lines"

_FIRST_PASSES = 2  # Of a training. The second shows whether its passes take turns, as in a GAN.
_FREE_PASSES = 6  # So many can be traced at once, and after that one in `_PASSES_EACH`.
_PASSES_EACH = 500
_SECONDS_EACH = 5.0  # After this long, a new training is traced in any case, as in a notebook.
_MOST_NODES = 100_000  # In one pass. A script may build graphs and never call backward.


class _Stack(list[str]):
    """What autograd stores on a node, and prints if that node's backward fails."""

    lines = OpLines()


class LineTracer:
    """Decides which forward passes are traced, and gives their lines to `graph_lines`."""

    def __init__(self, patches: Patches, declarations: Declarations) -> None:
        self.is_on = False
        self._patches = patches
        self._declarations = declarations
        self._replacements = Replacements()
        self._passes_wanted = 0
        self._allowance = float(_FREE_PASSES)
        self._nodes = 0
        self._started_at = time.monotonic()
        graph_lines.known.clear()
        patches.replacements.on_undo(self.stop)

    def begin_training(self) -> None:
        """Forget all lines, since other code may now make graphs of the same shape."""
        graph_lines.known.clear()
        self._passes_wanted = _FIRST_PASSES
        if time.monotonic() - self._started_at > _SECONDS_EACH:
            self._allowance = max(self._allowance, _FIRST_PASSES)
        self.start_if_wanted()

    def take_lines(self, grad_fns: Sequence[graph.Node]) -> SourceLine | None:
        """Keep the lines of a graph that has just been traced, and return that of its loss."""
        self._passes_wanted = max(0, self._passes_wanted - 1)
        self._allowance -= 1
        if not grad_fns or _lines_of(grad_fns[0]).made_at is None:
            return None
        nodes = list(graph.nodes(list(dict.fromkeys(grad_fns))))
        graph_lines.known.learn(outline.of(grad_fns).shape, [_lines_of(node) for node in nodes])
        graph_lines.known.was_asked_for_unknown_shape = False
        losses = [node for node in nodes if graph.operation(node) in operations.LOSSES]
        lines = [_lines_of(node).made_at for node in losses or nodes[:1]]
        return lines[0] if lines.count(lines[0]) == len(lines) else None

    def after_backward(self) -> None:
        self._allowance = min(self._allowance + 1 / _PASSES_EACH, _FREE_PASSES)
        if self._passes_wanted or graph_lines.known.was_asked_for_unknown_shape:
            self._patches.error_guard.call(PART, self.start_if_wanted)

    def start_if_wanted(self) -> None:
        is_wanted = self._passes_wanted or graph_lines.known.was_asked_for_unknown_shape
        if is_wanted and self._allowance >= 1 and not (self.is_on or torch_compat.compile_in_use()):
            self._start()

    def stop(self) -> None:
        self.is_on = False
        self._replacements.undo()

    def _start(self) -> None:
        self.is_on = True
        self._started_at = time.monotonic()
        self._nodes = 0
        is_users_mode = torch.is_anomaly_enabled()
        self._replace_format_stack(keep_text=is_users_mode)
        if is_users_mode:
            return
        restore = functools.partial(
            torch.set_anomaly_enabled, False, torch.is_anomaly_check_nan_enabled()
        )
        self._replacements.add("torch's anomaly mode", restore)
        torch.set_anomaly_enabled(True, False)
        for name in ("is_anomaly_enabled", "is_anomaly_check_nan_enabled", "set_anomaly_enabled"):
            self._stop_when_called(name)

    def _replace_format_stack(self, keep_text: bool) -> None:
        original: Callable[[], list[str]] = torch_compat.stack_formatter.format_stack

        def format_stack() -> list[str]:
            if torch.compiler.is_compiling():
                return original()
            lines = self._patches.observe(PART, self._lines_here, sys._getframe().f_back)
            if lines is None:
                return original()
            stack = _Stack(original() if keep_text else _as_text(lines.made_at))
            stack.lines = lines
            return stack

        self._replace(torch_compat.stack_formatter, "format_stack", format_stack)

    def _stop_when_called(self, name: str) -> None:
        original = getattr(torch, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._patches.observe(PART, self.stop)
            return original(*args, **kwargs)

        self._replace(torch, name, wrapper)

    def _replace(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(wrapper, getattr(owner, name))
        torch_compat.never_compile(wrapper)
        self._replacements.replace(owner, name, wrapper)

    @keeps_plan
    def _lines_here(self, frame: FrameType | None) -> OpLines | None:
        """Return the lines of the node that is being made, or None once tracing has stopped."""
        self._nodes += 1
        if self._nodes > _MOST_NODES or torch_compat.compile_in_use():
            self._allowance -= self.is_on
            self.stop()
            return None
        module_calls = []  # Those between the node and the user's code, the innermost first.
        called_at = None
        while frame is not None and (called_at := source_lines.of_frame(frame)) is None:
            if frame.f_code is torch_compat.MODULE_CALL:
                module_calls.append(frame)
            frame = frame.f_back
        if not module_calls:
            return OpLines(called_at)
        declared_at = self._declarations.of(torch_compat.module_call(module_calls[0])[0])
        # The script has called a container, such as a `Sequential`. That says less than the line
        # which put the layer there.
        is_in_container = len(module_calls) > 1 and declared_at is not None
        return OpLines(declared_at if is_in_container else called_at, declared_at)


def _lines_of(node: graph.Node) -> OpLines:
    return getattr(node.metadata.get(torch_compat.NODE_STACK), "lines", OpLines())


def _as_text(source: SourceLine | None) -> list[str]:
    if source is None:
        return []
    return [f'  File "{source["file"]}", line {source["line"]}, in {source["function"]}\n']
