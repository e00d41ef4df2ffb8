"""Living beside `torch.compile` without adding a graph, a break or a recompile.

While Dynamo traces one of our wrappers, the wrapper may only call the original and store a
value on `traced`. Dynamo replays such a store each time the compiled code runs, which tells us
afterwards what we could not watch. Reading state that changes would cause recompiles.
"""

import traceback
from typing import Any

from torch.optim import Optimizer

_STEP_WRAPPER_FILE = Optimizer.profile_hook_step.__code__.co_filename


class _Traced:
    """What compiled code has done since we last looked."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.stepped = False  # An optimizer stepped.
        self.edited = False  # Gradients were clipped or unscaled.
        self.scaler: Any = None  # This GradScaler scaled a loss.
        self.open_steps = 0  # Uncompiled steps under way. Compiled code reads only zero here.


traced = _Traced()


def edit_traced(*args: Any, **kwargs: Any) -> None:
    traced.edited = True


def inside_a_step() -> bool:
    """Whether an optimizer's `step` is on the stack. Compiled frames keep their file's name."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(c.co_filename == _STEP_WRAPPER_FILE and "wrapper" in c.co_name for c in codes)
