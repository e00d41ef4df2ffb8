"""Keeps a run's first step with a NaN or Inf, just before its update, or says why it cannot."""

import math
import os
import sys
from pathlib import Path
from typing import Any

import torch

from autograd_watch.capture.core.distributed import several_ranks
from autograd_watch.capture.core.step_data import Finiteness
from autograd_watch.capture.params.param_set import OptimizerSource
from autograd_watch.capture.replay import description, model_state
from autograd_watch.capture.replay.model_state import ModelState, can_be_kept
from autograd_watch.capture.replay.tensor_table import TensorTable, is_finite
from autograd_watch.capture.step.loss import LossAccumulator
from autograd_watch.capture.step.tracker import OpenStep, OptimizerTracker
from autograd_watch.capture.step.trackers import Trackers
from autograd_watch.core import console
from autograd_watch.core.signals import from_signal_handler, ignoring
from autograd_watch.journal import kept_step
from autograd_watch.measure.pending import known
from autograd_watch.process.disks import FreeSpaceLimit
from autograd_watch.schema.replay import Keeping

_MOST_OTHER_MODELS = 7  # That are trained in the same run, as a GAN's other half is.
_MEGABYTE = 1000**2


class _NotKept(Exception):
    """Says why a step cannot be kept, in words that complete "It was not kept for replay: "."""


class BadStepKeeper:
    """Is shown each step whose gradients have been read, and writes the first bad one of a run."""

    def __init__(self, limit: int, trackers: Trackers) -> None:
        self._limit = limit
        self._trackers = trackers

    def before_update(self, tracker: OptimizerTracker, step: OpenStep) -> None:
        if step.place is None or step.place.stream.queue.bad_steps.has_tried_to_keep:
            return
        if tracker.is_private() or not _is_known_to_be_bad(step, tracker.losses):
            return
        queue = step.place.stream.queue
        queue.bad_steps.has_tried_to_keep = True
        # This stands if an error reaches the error guard, which gives the details.
        step.data.keeping = Keeping(reason="we met an error, or ran out of memory.")
        try:
            _refuse_what_cannot_be_replayed(tracker)
            journal = queue.sink.folder()
            if journal is None:
                raise _NotKept("the journal could not be written.")
            self._keep(tracker, step, journal)
            step.data.keeping = Keeping(command=_command(journal))
        except _NotKept as refusal:
            step.data.keeping = Keeping(reason=str(refusal))

    def _keep(self, tracker: OptimizerTracker, step: OpenStep, journal: Path) -> None:
        trackers = self._trained_with(tracker)
        models = [
            model_state.of_optimizer(_optimizer(each), step.loop.model()) for each in trackers
        ]
        # No forward or backward pass reads the optimizer's state, so a replay can do without it.
        for with_optimizer in (True, False):
            table = TensorTable()
            stored = [description.of_model(m, table, with_optimizer=with_optimizer) for m in models]
            content = _describe(tracker, step, stored, trackers.index(tracker), table).as_json()
            size = len(content) + table.size
            if size <= self._limit:
                break
        else:
            needed = f"{math.ceil(size / _MEGABYTE)}MB"
            raise _NotKept(f"it is larger than replay_limit. Set that to {needed} or more.")
        if not all(map(_has_sound_weights, models)):
            raise _NotKept("the weights already held NaN or Inf.")
        _write(journal, content, table, size)

    def _trained_with(self, tracker: OptimizerTracker) -> list[OptimizerTracker]:
        """Return this tracker and the others of its run, in the order in which they were built."""
        assert tracker.stream is not None
        others = [
            other
            for other in self._trackers.by_optimizer.values()
            if other.stream is not None
            and other.stream is not tracker.stream
            and other.stream.queue is tracker.stream.queue
            and _optimizer(other) is not None
        ]
        together = [tracker, *others[-_MOST_OTHER_MODELS:]]
        return sorted(together, key=lambda each: each.source.created_at)


def _is_known_to_be_bad(step: OpenStep, losses: LossAccumulator) -> bool:
    """Say whether the step has a NaN or Inf that is not a loss scaler's to handle."""
    grads = step.data.grads
    verdict = grads.verdict or grads.early_verdict
    if verdict is None:
        return _has_nonfinite_loss_on_device(step, losses)
    if verdict is not Finiteness.FAULT:
        return False
    return step.scaler.found_inf is None or not math.isfinite(known(grads.loss) or 0.0)


def _has_nonfinite_loss_on_device(step: OpenStep, losses: LossAccumulator) -> bool:
    """Say whether the loss is known not to be finite, although the step's figures are pending."""
    may_be_the_scales_doing = losses.any_half and losses.scale is not None
    if step.scaler.found_inf is True and losses.total is not None:
        loss = read_after_scalers_wait(losses.total)
        return math.isnan(loss) or (math.isinf(loss) and not may_be_the_scales_doing)
    has_arrived = any(each.loss_is_nonfinite for each in losses.monitored_passes)
    return has_arrived and not may_be_the_scales_doing


def read_after_scalers_wait(loss: Any) -> float:
    """Read a loss from its device, for which the loss scaler has just waited to skip the step."""
    return float(loss)


def _optimizer(tracker: OptimizerTracker) -> Any:
    """Return the tracker's optimizer, if it is of a kind that a replay can find. Otherwise None."""
    source = tracker.source
    optimizer = source.optimizer() if isinstance(source, OptimizerSource) else None
    is_fastais = type(optimizer).__module__.startswith("fastai.")
    is_known = isinstance(optimizer, torch.optim.Optimizer) or is_fastais
    return optimizer if is_known and source.params.layout.is_direct else None


def _refuse_what_cannot_be_replayed(tracker: OptimizerTracker) -> None:
    if tracker.source.params.layout.is_sharded or several_ranks():
        raise _NotKept("one process cannot repeat a step that is sharded or has several ranks.")
    if _optimizer(tracker) is None:
        raise _NotKept("that needs an optimizer of torch or fastai, with no master weights.")
    if not tracker.losses.passes:
        raise _NotKept("its gradients did not come from a call of backward.")
    if len(tracker.losses.starts) != tracker.losses.passes:
        raise _NotKept("it has too many backward passes, or a library has added them up.")


def _has_sound_weights(model: ModelState) -> bool:
    return all(is_finite(tensor) for tensor in model.parameters.values() if can_be_kept(tensor))


def _describe(
    tracker: OptimizerTracker,
    step: OpenStep,
    models: list[kept_step.StoredModel],
    faulty_model: int,
    table: TensorTable,
) -> kept_step.StoredStep:
    assert step.place is not None
    losses = tracker.losses
    grads = step.data.grads
    has_arrived = (grads.verdict or grads.early_verdict) is not None
    return kept_step.StoredStep(
        step=step.place.number,
        is_first=not step.place.stream.steps,
        loss_is_finite=has_arrived and math.isfinite(known(grads.loss) or 0.0),
        models=models,
        faulty_model=faulty_model,
        batches=description.of_batches(losses.batches, losses.starts, table),
        passes=[description.of_pass(start, tracker) for start in losses.starts],
    )


def _write(journal: Path, content: bytes, table: TensorTable, size: int) -> None:
    try:
        # As much again is left free, since the script's next checkpoint is about that large.
        FreeSpaceLimit(journal).check_write(2 * size)
        kept_step.write(kept_step.path_in(journal), content, table.contents())
    except OSError as error:
        if from_signal_handler(error):
            raise
        cause = os.strerror(error.errno) if error.errno else type(error).__name__
        room = f"{math.ceil(2 * size / _MEGABYTE):,} MB"
        raise _NotKept(
            f"it could not be written ({cause}). Set dir to a folder with {room} to spare."
        ) from None


def _command(journal: Path) -> str:
    """Return the command that replays the step, from the folder in which the script is running."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_a_script = isinstance(script, str) and os.path.basename(script) != "__main__.py"
    words = [_shortened(journal), _shortened(Path(str(script))) if is_a_script else "SCRIPT"]
    arguments = " ARGS" if len(sys.argv) > 1 else ""
    return f"autograd-watch replay --pdb {' '.join(map(console.shell_word, words))}{arguments}"


def _shortened(path: Path) -> Path:
    with ignoring(OSError, ValueError):  # The current folder has gone, or does not hold the path.
        return path.relative_to(Path.cwd())
    return path
