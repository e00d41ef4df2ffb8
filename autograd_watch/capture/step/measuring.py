"""Reads a `ParamSet` through its backend, and puts the figures into a step's data."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autograd_watch.capture.core.step_data import BySlot, GradData, PassTerm, StepData
from autograd_watch.capture.params.layouts import Grads
from autograd_watch.capture.params.param_set import ParamSet
from autograd_watch.core.errors import ErrorGuard
from autograd_watch.measure import transit
from autograd_watch.measure.backend import Backend
from autograd_watch.measure.pending import Later, derive, on_host
from autograd_watch.measure.stats import TensorStats, norms_of
from autograd_watch.measure.tensors import Number
from autograd_watch.measure.updates import WeightSample, sample_size
from autograd_watch.schema.loss_terms import Term

Samples = dict[int, WeightSample]


def fetch(value: Number | None, backend: Backend) -> Later[Any]:
    """Return a scalar as a number, or as one that is on its way from the device."""
    return backend.fetch(value.reshape(())) if isinstance(value, Tensor) else value


def fetch_loss(total: Number | None, backend: Backend) -> Later[Any]:
    """Fetch a `LossAccumulator`'s total. Nothing changes that tensor, so it needs no copy."""
    if backend.is_async and isinstance(total, Tensor) and transit.is_async(total):
        return derive(float, on_host(total.double().reshape(())))
    return fetch(total, backend)


def fetch_terms(data: StepData, terms: Sequence[PassTerm], backend: Backend) -> None:
    """Put the terms of a step's loss into its data."""
    data.terms = [
        derive(Term, term.name, fetch(term.weight, backend), fetch(term.value, backend))
        for term in terms
    ]
    data.terms_rounding = max((term.rounding for term in terms), default=0.0)


def read_grads(
    data: GradData, grads: Grads, backend: Backend, loss_scale: Number, error_guard: ErrorGuard
) -> None:
    """Read the gradients once: their statistics for a snapshot, and otherwise their norms."""
    data.absent = grads.absent
    if grads.unreadable:
        data.caveats += ("unreadable-gradients",)
    if data.is_snapshot:
        data.stats = describe(grads.by_slot, backend, loss_scale, error_guard)
    if data.stats is not None:
        data.norms = BySlot(data.stats.slots, derive(norms_of, data.stats.figures))
    elif grads.by_slot:
        norms = backend.norms(list(grads.by_slot.values()), loss_scale)
        data.norms = BySlot(list(grads.by_slot), norms)
    data.complete = True


def describe(
    tensors: dict[int, Tensor], backend: Backend, loss_scale: Number, error_guard: ErrorGuard
) -> BySlot[TensorStats] | None:
    stats = error_guard.call("snapshot", backend.describe, list(tensors.values()), loss_scale)
    return None if stats is None or not tensors else BySlot(list(tensors), stats)


def read_weights(
    step: StepData, params: ParamSet, error_guard: ErrorGuard, among: int = 0
) -> Samples:
    """Describe the weights before the update, and return samples for `read_updates`.

    `among` is how many tensors share the budget for samples.
    """
    weights = params.layout.weights()
    stats = describe(weights, params.backend, 1.0, error_guard)
    if stats is None:
        return {}
    step.snapshots["weight"] = stats
    return error_guard.call("update-ratio", _sample, weights, max(among, len(weights))) or {}


def _sample(weights: dict[int, Tensor], among: int) -> Samples:
    return {slot: WeightSample(weight, sample_size(among)) for slot, weight in weights.items()}


def check_weights(step: StepData, params: ParamSet) -> None:
    """Read the weights' norms after the update, which show later whether it made a NaN."""
    weights = params.layout.weights()
    step.weights_after = BySlot(list(weights), params.backend.norms(list(weights.values()), 1.0))


def read_updates(step: StepData, params: ParamSet, samples: Samples) -> None:
    """Measure how far the update has moved the weights since they were sampled."""
    weights = params.layout.weights()
    slots = [slot for slot in samples if slot in weights]
    pairs = [(samples[slot], weights[slot]) for slot in slots]
    step.updates = BySlot(slots, params.backend.updates(pairs))
