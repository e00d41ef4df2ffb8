"""Outputs and targets have different shapes, so N outputs have become N by N differences, which are
then only averaged. A kernel, a hinge or a softmax over the pairs is assumed to be intentional.

```diff
 def criterion(x, y):
-    return (model(x)[:, :1] - y).square().mean()
+    return (model(x)[:, 0] - y).square().mean()
```
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from autograd_watch.checks import WARNING, Inspection, ModelCheck, Op, Problem, operations
from autograd_watch.checks.builtin._consequences import WRONG_OBJECTIVE

_FEWEST_ROWS = 3
_REDUCING = {"mean", "sum", *operations.DISTANCES}
_AS_IN_A_LOSS = operations.LINEAR | _REDUCING | {"pow", "abs", "minimum", "maximum", "where"}


@dataclass(frozen=True)
class Broadcast:
    """The model's output is broadcast from one shape to another."""

    journal_name: ClassVar[str] = "broadcast"
    shape: list[int]
    to: list[int]


class LossBroadcast(ModelCheck[Broadcast]):
    """Looks for an operation of the loss whose result has a row and a column for each sample."""

    code = "loss-broadcast"
    explains = WRONG_OBJECTIVE
    needs_values = True

    def observe(self, inspection: Inspection) -> Broadcast | None:
        squares = [
            op
            for op in inspection.loss_ops("sub", "rsub", "mul", "div", "expand")
            if any(_makes_square(op, index) for index in range(len(op.operands)))
        ]
        # Torch's own losses compare element with element, even if the target has a graph too.
        pointwise = [op for op in squares if _is_column_against_vector(inspection.path_to_loss(op))]
        if pointwise:
            inspection.point_at(pointwise[-1])
            return Broadcast(pointwise[-1].operand_shape(), pointwise[-1].shape)
        if any(_compares_outputs(op, inspection.path_to_loss(op)) for op in squares):
            return None
        for op in squares:
            if len(op.parents) == 1 and _is_only_averaged(op, inspection.path_to_loss(op)):
                inspection.point_at(op)
                return Broadcast(op.operand_shape(op.operands.index(op.parents[0])), op.shape)
        return None

    def judge(self, broadcast: Broadcast) -> Problem:
        return Problem(
            WARNING,
            f"in the loss, the model's output of shape {tuple(broadcast.shape)} is broadcast to "
            f"{tuple(broadcast.to)}, so each sample is compared with every sample's target.",
            "Give both the same shape: one has an axis of size 1 that the other lacks.",
            numbers={"shape": broadcast.shape, "broadcast_to": broadcast.to},
        )


def _makes_square(op: Op, index: int) -> bool:
    """Say whether the N rows of this operand have become N by N."""
    before = op.operand_shape(index)
    after = op.shape
    while after[:1] == [1]:
        after = after[1:]
    rows = after[0] if len(after) > 1 and after[0] == after[1] else 0
    return bool(before) and rows >= _FEWEST_ROWS and math.prod(after) == rows * math.prod(before)


def _is_column_against_vector(path: list[Op]) -> bool:
    if not path or path[0].name not in operations.DISTANCES or path[0].shape:
        return False
    sides = [side.operand_shape() for side in path[0].parents if side.name == "expand"]
    return sorted(map(len, sides)) == [1, 2]


def _compares_outputs(op: Op, path: list[Op]) -> bool:
    """Say whether both sides have a graph, as in a loss on the pairs of a batch."""
    if op.name == "expand":
        return len((path[0] if path else op).parents) > 1
    operand_shapes = [op.operand_shape(index) for index in range(len(op.operands))]
    return len(op.parents) > 1 and op.shape not in operand_shapes


def _is_only_averaged(square: Op, path: list[Op]) -> bool:
    allowed = _AS_IN_A_LOSS
    if any(op.name == "minimum" for op in path):
        # Proximal policy optimisation takes the exponential of a difference, and clamps it.
        allowed = allowed | {"exp", "clamp"}
    for op in path:
        if op.name not in allowed:
            return False
        if op.name in _REDUCING and len(op.shape) < len(square.shape):
            if not op.shape:
                return True
            allowed = operations.LINEAR
    return False
