"""Judges from its stack what the training thread is doing while it makes no step.

A thread that has left its training loop, as in an idle notebook, is not stalled. Nor is one in a
debugger, or one whose stack keeps changing. Evaluating, saving and compiling are given longer. From
Python 3.12, a hang in the loop's own `except` block is not seen.
"""

from collections import deque
from enum import Enum

from autograd_watch.capture.core.loop_frames import Stack

_SLOW_MODULES = (
    # Saving.
    "torch.serialization",
    "torch.distributed.checkpoint",
    "safetensors",
    "fsspec",
    # Compiling.
    "torch._dynamo.convert_frame",
    "torch._inductor",
    "torch._functorch._aot_autograd.graph_compile",
    "torch.utils.cpp_extension",
    "triton",
)
_SLOW_FUNCTIONS = ("save", "validat", "evaluat")  # Found in a function's name.
_DEBUGGERS = ("bdb", "pydevd", "_pydevd_bundle")
_SAMPLES = 6  # How many samples of the stack are kept.
_VARIED = 3  # A thread that is in this many different places among them is working.


class Activity(Enum):
    """What a thread is doing, as far as its stack shows."""

    WORKING = "working"
    IN_SLOW_CALL = "in a slow call"  # Standing still, in something that is known to take long.
    WAITING = "waiting"


class StackSampler:
    """Keeps the last few samples of a stack. A thread that waits is nearly always in one place.

    Without `any_work_counts`, only evaluating, saving and compiling count as work.
    """

    def __init__(self, any_work_counts: bool) -> None:
        self._any_work_counts = any_work_counts
        self._places: deque[int] = deque(maxlen=_SAMPLES)

    def clear(self) -> None:
        self._places.clear()

    def judge(self, stack: Stack, in_eval_mode: bool) -> Activity:
        """Add a sample, and return what the thread is doing."""
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in stack]
        if any(module.startswith(_DEBUGGERS) for module in modules):
            return Activity.WORKING
        self._places.append(hash(tuple((frame.f_code, frame.f_lasti) for frame, _ in stack)))
        slow = in_eval_mode or any(module.startswith(_SLOW_MODULES) for module in modules)
        if len(set(self._places)) >= _VARIED and (slow or self._any_work_counts):
            return Activity.WORKING
        names = [frame.f_code.co_name.lower() for frame, _ in stack]
        names = [name for name in names if "train" not in name]  # As in `train_and_evaluate`.
        slow = slow or any(word in name for name in names for word in _SLOW_FUNCTIONS)
        return Activity.IN_SLOW_CALL if slow else Activity.WAITING
