"""Words the result of a replay. It goes to the terminal alone, and so may show values."""

import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from autograd_watch.capture.replay import tensor_table
from autograd_watch.capture.replay.model_state import can_be_kept
from autograd_watch.core import console
from autograd_watch.journal.kept_step import StoredStep
from autograd_watch.replay import stacks
from autograd_watch.replay.operations import Origin

_MOST_LISTED = 8  # Tensors of an argument that is a list.


def no_fault(step: StoredStep) -> str:
    """Say that the fault did not come back, and what may have differed from the run."""
    if not step.batches:
        cause = (
            "Its data did not come from one DataLoader, so the batch was the same only if the "
            "script draws it from the global random state. save_batches needs a DataLoader too."
        )
    elif all(batch.values for batch in step.batches):
        cause = (
            "The batch had its saved values. So the code has changed, or the step depends on "
            "something that is not kept, such as the step's number or a generator of its own."
        )
    elif all(batch.indices is not None for batch in step.batches):
        cause = (
            "Its samples were fetched again by their indices. If the code is unchanged they may "
            "have differed, as augmentation in workers does: set save_batches to keep their values."
        )
    else:
        cause = "Its dataset has no indices, so it got another batch: set save_batches to keep it."
    return f"the fault of step {step.step:,} did not come back. {cause}"


def print_fault(step: StoredStep, origin: Origin) -> None:
    """Print the traceback of the operation that made the NaN or Inf, and its inputs."""
    summaries = [traceback.FrameSummary(f.file, f.line, f.function) for f in origin.stack]
    title = "Traceback" if origin.node is None else "Traceback of the forward pass"
    sys.stdout.flush()
    print(f"{title} (most recent call last):", file=sys.stderr)
    print(*traceback.format_list(summaries), sep="", end="", file=sys.stderr)
    console.say(f"the fault of step {step.step:,} came back. {_sentence(origin)}")
    for name, value in origin.inputs.items():
        for line in _input_lines(name, value, origin):
            print(f"  {line}", file=sys.stderr)
    if origin.infinity is not None and not origin.was_in_input:
        console.say(f"before that: {_sentence(origin.infinity)}")


def _sentence(origin: Origin) -> str:
    place = _place(origin)
    if not origin.operation:
        return f"We saw no operation make the {origin.kind} that was there{place}."
    if origin.was_in_input:
        return (
            f"{origin.kind} was already in an input of {origin.operation}{place}. "
            "It came with the data, or from outside torch."
        )
    if origin.node is not None:
        return (
            f"{origin.kind} was made in backward, by {origin.operation} in {origin.node}, "
            f"whose forward operation is{place}."
        )
    return f"{origin.kind} was made by {origin.operation}{place}."


def _place(origin: Origin) -> str:
    for frame in stacks.up_to_the_script(origin.stack)[-1:]:
        return f" at {os.path.basename(frame.file)}:{frame.line} in {frame.function}"
    return " at an unknown line"


def _input_lines(name: str, value: Any, origin: Origin) -> Iterator[str]:
    if isinstance(value, list) and any(isinstance(each, Tensor) for each in value):
        # Of many samples that are being stacked, those that are not finite matter.
        items = sorted(enumerate(value), key=lambda item: _is_finite(item[1]))
        for at, each in items[:_MOST_LISTED]:
            yield from _input_lines(f"{name}[{at}]", each, origin)
        if len(value) > _MOST_LISTED:
            yield f"and {len(value) - _MOST_LISTED:,} more"
    elif isinstance(value, Tensor):
        yield f"{name}: {', '.join(_facts(value, origin))}"
    else:
        yield f"{name}: {value!r}"


def _is_finite(value: Any) -> bool:
    return not (isinstance(value, Tensor) and can_be_kept(value)) or tensor_table.is_finite(value)


def _facts(tensor: Tensor, origin: Origin) -> Iterator[str]:
    yield f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    if not can_be_kept(tensor) or tensor.is_complex() or not tensor.numel():
        return
    values = tensor.cpu().double()
    finite = values[values.isfinite()]
    if finite.numel():
        yield f"from {finite.min().item():.4g} to {finite.max().item():.4g}"
    for kind, is_of_kind in (
        ("NaN", values.isnan()),
        ("Inf", values.isinf()),
        ("zero", values == 0),
    ):
        if is_of_kind.any():
            yield f"{int(is_of_kind.sum()):,} {kind}"
    if origin.first_bad is not None:
        value = values.expand(origin.shape)[origin.first_bad].item()
        yield f"and {value:.4g} at the first {origin.kind}, {list(origin.first_bad)}"
