"""Each tensor's L2 norm in one read: the measurement that is made on every step."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter

import torch
from torch import Tensor

from autograd_watch.measure import values
from autograd_watch.moments import total_norm

# The CPU adds float32 squares one after another, and is 2.5e-3 out after 40 million of them.
# Contiguous rows of this length are each within 2e-5, and are then added in float64.
_ROW = 4096
# Below this, squares that underflowed in float32 could matter.
_SMALLEST_TRUSTED = 1e-12

_vector_norm = torch.linalg.vector_norm
_on_cpu = attrgetter("is_cpu")


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's norm, or NaN for one that holds a NaN or an Inf."""
    found = [0.0] * len(tensors)  # A zero is looked at again.
    small, elsewhere = {}, {}
    for position, tensor in enumerate(tensors):
        if not _on_cpu(tensor):
            elsewhere[position] = tensor
        elif (
            tensor.dtype is not torch.float32
            or tensor.layout is not torch.strided
            or not (dense := values.in_memory_order(tensor)).is_contiguous()
        ):
            found[position] = _by_blocks(tensor)
        elif dense.numel() <= _ROW:
            small[position] = dense
        else:
            found[position] = _by_rows(dense)
    if small:
        for position, norm in zip(small, torch._foreach_norm([*small.values()]), strict=True):
            found[position] = norm.item()
    if elsewhere:
        _together(elsewhere, found)
    for position, rough in enumerate(found):
        if rough <= _SMALLEST_TRUSTED or rough == math.inf:
            found[position] = exact_norm(tensors[position])
    return found


def exact_norm(tensor: Tensor) -> float:
    """The slower way, for values whose squares overflow or underflow."""
    parts = []
    for block in values.blocks(tensor):
        least, most = (float(end) for end in torch.aminmax(values.widened(block)))
        if not (math.isfinite(least) and math.isfinite(most)):
            return math.nan
        if scale := max(-least, most):
            scaled = values.as_float64(block).div_(scale)
            parts.append(float(torch.linalg.vector_norm(scaled)) * scale)
    return total_norm(parts)


def _by_blocks(tensor: Tensor) -> float:
    return math.hypot(*(_by_rows(values.widened(b).contiguous()) for b in values.blocks(tensor)))


def _by_rows(dense: Tensor) -> float:
    size = dense.numel()
    if row := _row_length(size):
        return math.hypot(*_vector_norm(dense.reshape(-1, row), 2, 1).tolist())
    flat, whole = dense.reshape(-1), size - size % _ROW
    return math.hypot(_by_rows(flat[:whole]), _by_rows(flat[whole:]))


@lru_cache(1024)
def _row_length(size: int) -> int | None:
    """One that leaves no remainder, which would take as many operations again."""
    if size <= _ROW:
        return size
    return next((row for row in range(_ROW, _ROW // 8, -1) if not size % row), None)


def _together(tensors: Mapping[int, Tensor], found: list[float]) -> None:
    """Accelerators add in a tree, which is accurate enough as it is."""
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for position, tensor in tensors.items():
        if (held := values.stored(tensor)).numel():
            groups[held.get_device(), held.dtype][position] = held
    for group in groups.values():
        same = list(group.values())
        if same[0].dtype in (torch.float32, torch.float64):
            each = torch._foreach_norm(same)
        elif same[0].dtype in (torch.float16, torch.bfloat16):
            each = torch._foreach_norm(same, 2, dtype=torch.float32)
        else:
            continue
        for position, norm in zip(group, torch.stack(each).tolist(), strict=True):
            found[position] = norm
