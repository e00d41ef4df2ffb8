"""Keeps an account of what a DataLoader gives, to compare batches and to compare loaders.

The digests of samples stay in memory. Only counts, means and standard deviations are reported.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autograd_watch.capture.core.evidence import Report
from autograd_watch.capture.params.readable import is_dense
from autograd_watch.capture.probes.batches import tensors_by_path
from autograd_watch.measure.torch_compat import LoaderState, index_sampler
from autograd_watch.schema.evidence import BatchContents, EvaluationData

_MOST_READINGS = 8  # In one training.
_MOST_BATCHES = 64  # Of one reading.
_MOST_SAMPLES = 4096
_MOST_ROWS = 256  # Of one batch.
_VALUES_IN_A_ROW = 251
_MOST_COPIED = 1 << 20  # Values of a batch that is not contiguous.
_FEWEST_SAMPLES = 8  # The mean of fewer would come close to being the data.
_MOST_TENSORS = 4
_BATCHES_TO_COMPARE = 12


@dataclass
class _Reading:
    """The first batches of one epoch. A batch's first tensor with two axes counts as its inputs."""

    dataset: int  # These two are ids.
    sampler: int
    passes: int  # The count of backward passes when it began.
    form: tuple[object, ...] = ()  # The inputs' place in a batch, their type and their axes.
    batches: int = 0
    samples: int = 0
    digests: set[int] = field(default_factory=set)
    repeats: int = 0  # Batches that were the same as the one before.
    last_batch: int | None = None
    values: int = 0  # These three are of floating-point inputs.
    total: float = 0.0
    squares: float = 0.0

    @property
    def moments(self) -> list[float]:
        """The inputs' mean and standard deviation, if they are floating-point."""
        if not self.values or len(self.digests) < _FEWEST_SAMPLES:
            return []
        mean = self.total / self.values
        return [mean, math.sqrt(max(0.0, self.squares / self.values - mean * mean))]


class LoaderContents:
    """Reads the start of a few loaders. Training has backward passes between its batches."""

    part = "loader-contents"

    def __init__(self, report: Report) -> None:
        self._report = report
        self._readings: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()
        self.begin_training()

    def begin_training(self) -> None:
        self._readings.clear()
        self._training: _Reading | None = None
        self._readings_left = _MOST_READINGS

    @property
    def is_reading(self) -> bool:
        return bool(self._readings)

    def fetched(self, iterator: Any, state: LoaderState, data: object, passes: int) -> None:
        source = id(state.dataset), id(index_sampler(iterator))
        training = self._training
        is_known = training is not None and (training.dataset, training.sampler) == source
        if state.position == 0 and self._readings_left and not is_known:
            self._readings_left -= 1
            self._readings[iterator] = _Reading(*source, passes)
        reading = self._readings.get(iterator)
        if reading is None:
            return
        if not _add(reading, data):
            del self._readings[iterator]
            return
        if passes > reading.passes:
            self._training = reading
            if reading.batches == _BATCHES_TO_COMPARE:
                self._report(BatchContents(reading.batches, reading.repeats, state.workers))
        if reading.batches >= _MOST_BATCHES or reading.samples >= _MOST_SAMPLES:
            self.end(iterator, passes)

    def end(self, iterator: Any, passes: int) -> None:
        reading = self._readings.pop(iterator, None)
        training = self._training
        if reading is None or training is None or passes > reading.passes:
            return
        shared = len(reading.digests & training.digests)
        is_of_training_data = reading.dataset == training.dataset and shared > 0
        if reading.form == training.form and not is_of_training_data:
            found = EvaluationData(
                samples=len(reading.digests),
                shared=shared,
                training_samples=training.samples,
                training_distinct=len(training.digests),
                moments=reading.moments,
                training_moments=training.moments,
            )
            self._report(found)


def _add(reading: _Reading, data: object) -> bool:
    """Add a batch to the account. Return False if it has no inputs that can be read at no cost."""
    tensors = {path: t for path, t in tensors_by_path(data).items() if _can_be_sampled(t)}
    path = next((path for path, tensor in tensors.items() if tensor.dim() > 1), None)
    if path is None:
        return False
    inputs = tensors.pop(path)
    rows = _sampled_rows(inputs)
    digests = [hash(row.tobytes()) for row in rows]
    others: Sequence[Tensor] = list(tensors.values())[:_MOST_TENSORS]
    batch = hash((*digests, *(_sampled_rows(tensor).tobytes() for tensor in others)))
    reading.form = path, inputs.dtype, inputs.dim()
    reading.batches += 1
    reading.samples += len(digests)
    reading.digests.update(digests)
    reading.repeats += batch == reading.last_batch and len(set(digests)) > 1
    reading.last_batch = batch
    if inputs.is_floating_point():
        values = torch.from_numpy(rows)  # Numpy would warn of an overflow or a NaN.
        reading.values += values.numel()
        reading.total += float(values.sum())
        reading.squares += float(values.square().sum())
    return True


def _can_be_sampled(tensor: Tensor) -> bool:
    is_real = not (tensor.is_complex() or tensor.is_quantized)
    return (
        is_dense(tensor) and is_real and tensor.is_cpu and tensor.dim() > 0 and tensor.numel() > 0
    )


def _sampled_rows(tensor: Tensor) -> Any:
    """Return an array with a copy of evenly spaced values from each of the first rows."""
    size = tensor.numel() // len(tensor)
    count = _MOST_ROWS if tensor.is_contiguous() else min(_MOST_ROWS, _MOST_COPIED // size + 1)
    rows = tensor.detach()[:count].reshape(-1, size)
    stride = size // _VALUES_IN_A_ROW | 1  # An odd one does not keep to a few columns of an image.
    return rows[:, ::stride].to(torch.float64, copy=True).contiguous().numpy()
