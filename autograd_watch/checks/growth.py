"""Finds the tensors whose gradients grew first, for a finding's message and for the report."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from autograd_watch.schema.records import Step

USUAL_STEPS = 50
"""A gradient's usual norm is its median over so many steps before the fault."""

_GROWN = 10  # A tensor's gradient norm, in units of its usual one.


class Growth(NamedTuple):
    """The first step at which any gradient was far above its usual norm."""

    step: int
    ratios: dict[int, float]  # Of each such gradient, by its tensor's position. The largest first.


def first_growth(steps: Iterable[Step], since: int, tensors: int) -> Growth | None:
    """Return the first growth from step `since` on, in a stream that has so many tensors."""
    finite = [step for step in steps if step.finite and len(step.norms) == tensors]
    if not finite:
        return None
    before = [step.norms for step in finite if step.step < since] or [finite[0].norms]
    usual = np.median(before[-USUAL_STEPS:], axis=0).astype(np.float64)
    # Some gradients are zero but for rounding, and their ratios mean nothing.
    usual = np.maximum(usual, 1e-3 * usual.max())
    if not usual.max() > 0:
        return None
    for step in finite:
        if step.step >= since and (ratios := step.norms / usual).max() >= _GROWN:
            largest_first = np.argsort(-ratios, kind="stable").tolist()
            grown = {at: float(ratios[at]) for at in largest_first if ratios[at] >= _GROWN}
            return Growth(step.step, grown)
    return None
