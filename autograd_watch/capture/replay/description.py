"""Describes a step's models, batches and random states in the form in which they are stored."""

from collections.abc import Sequence
from numbers import Integral

from torch import Tensor

from autograd_watch.capture.core import random_state
from autograd_watch.capture.core.random_marks import PassStart
from autograd_watch.capture.core.step_data import BatchData, BatchUse
from autograd_watch.capture.probes.batches import as_numbers
from autograd_watch.capture.replay.model_state import ModelState, can_be_kept
from autograd_watch.capture.replay.tensor_table import TensorTable, is_finite
from autograd_watch.journal.kept_step import StoredBatch, StoredModel, StoredPass, StoredTensor


def of_model(model: ModelState, table: TensorTable, *, with_optimizer: bool) -> StoredModel:
    """Describe a model, and add its tensors to `table`.

    A buffer that is not finite is left out. The bad forward pass has spoilt it, as it does
    BatchNorm's statistics, or else it is a constant mask that the script will build again.
    """
    parameters = {name: each for name, each in model.parameters.items() if can_be_kept(each)}
    buffers = {name: each for name, each in model.buffers.items() if can_be_kept(each)}
    return StoredModel(
        parameters={name: table.add(each) for name, each in parameters.items()},
        buffers={name: table.add(each) for name, each in buffers.items() if is_finite(each)},
        optimizer_state=_optimizer_state(model, table) if with_optimizer else {},
        in_eval_mode=[name for name, module in model.modules.items() if not module.training],
        frozen=[name for name, each in parameters.items() if not each.requires_grad],
    )


def _optimizer_state(
    model: ModelState, table: TensorTable
) -> dict[str, dict[str, StoredTensor | float]]:
    """Describe the tensors and numbers that the optimizer holds for each parameter.

    `state_dict` is not called, since that runs the user's hooks and marks a checkpoint.
    """
    found: dict[str, dict[str, StoredTensor | float]] = {}
    for name, parameter in model.parameters.items():
        entry = model.optimizer.state.get(parameter)
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if isinstance(value, Tensor) and can_be_kept(value):
                found.setdefault(name, {})[str(key)] = table.add(value)
            elif type(value) in (int, float):
                found.setdefault(name, {})[str(key)] = value
    return found


def of_batches(
    uses: Sequence[BatchUse], starts: Sequence[PassStart], table: TensorTable
) -> list[StoredBatch]:
    """Describe each of the step's batches once, or none unless every pass's batch is known."""
    if len(uses) != len(starts):
        return []
    found: dict[int, StoredBatch] = {}
    for use, start in zip(uses, starts, strict=True):
        found[id(use.batch)] = _of_batch(use.batch, start, table)
    return list(found.values())


def _of_batch(batch: BatchData, start: PassStart, table: TensorTable) -> StoredBatch:
    given = start.indices if batch.indices is None else batch.indices
    values = batch.values or {}
    return StoredBatch(
        indices=int(given) if isinstance(given, Integral) else as_numbers(given),
        random_state=random_state.as_text(batch.random_state),
        values={path: table.add(tensor) for path, tensor in values.items() if can_be_kept(tensor)},
    )


def of_pass(start: PassStart, tracker: object) -> StoredPass:
    """Describe how a pass began. `tracker` is that of the optimizer whose step this is."""
    # A loop that makes several updates on one batch is replayed as if it had just fetched it.
    has_stepped_on_batch = start.last_to_step == id(tracker)
    after_fetch = start.latest if has_stepped_on_batch else start.after_fetch
    return StoredPass(random_state.as_text(after_fetch), random_state.as_text(start.latest))
