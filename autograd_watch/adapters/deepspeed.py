"""The adapter for DeepSpeed's engine, which the Hugging Face Trainer and Accelerate drive too.

In float32 without ZeRO the engine steps the user's optimizer, which torch's hooks see. Otherwise it
wraps that in an optimizer of its own, and `capture/params/deepspeed_zero.py` knows where the
gradients are.

Each rank reads its own partition just before the step, so we start no collective. At stage 0 in
float16, DeepSpeed 0.20.3 unscales gradients whose loss it has not scaled. We then record what
backward gave, with no clipped norm.
"""

import math
import weakref
from types import ModuleType
from typing import Any

from torch import Tensor, distributed

from autograd_watch.capture.core.loop import LossWeight, TuningLoop
from autograd_watch.capture.core.patches import Observation, Patches
from autograd_watch.capture.core.step_data import Scaling
from autograd_watch.capture.params import deepspeed_zero
from autograd_watch.capture.params.layouts import grads_of
from autograd_watch.capture.params.param_set import OptimizerSource, ParamSet
from autograd_watch.capture.step import measuring
from autograd_watch.capture.step.clipping import Clip
from autograd_watch.capture.step.loss import Scaler
from autograd_watch.capture.step.thread_state import Claim
from autograd_watch.capture.step.tracker import OpenStep, OptimizerTracker
from autograd_watch.capture.watcher import Watcher

_PART = "deepspeed-hooks"


class _ZeroSource(OptimizerSource):
    """Supplies the parameters of one of DeepSpeed's optimizers. They never change."""

    def refresh(self) -> ParamSet:
        return self.params

    def read_engine(self, engine: Any) -> None:
        """Find the engine's parameters, and where it keeps their gradients."""
        trainable = [p for p in engine.module.parameters() if p.requires_grad]
        layout = deepspeed_zero.layout_of(engine.optimizer, trainable)
        self.params = ParamSet(layout.flat_weights() or trainable, self._backends, layout)
        self.claims_passes = layout.hides_grads
        self.kind = type(engine.basic_optimizer).__name__
        self.pairing_tries = 0


def attach(module: ModuleType, watcher: Watcher, patches: Patches) -> None:
    trackers = watcher.trackers
    thread = watcher.thread
    known_engines: weakref.WeakSet[Any] = weakref.WeakSet()

    def tracker_of(engine: Any) -> OptimizerTracker:
        """Return the tracker of the engine's optimizer, which is set up on first use."""
        if engine not in known_engines and _wraps_optimizer(engine):
            created_at = trackers.release(engine.basic_optimizer)
            source = trackers.of(engine.optimizer, created_at, _ZeroSource).source
            assert isinstance(source, _ZeroSource)
            source.read_engine(engine)
        tracker = trackers.of(engine.optimizer)
        if engine not in known_engines:
            known_engines.add(engine)
            tracker.source.stage = _stage(engine)
        return tracker

    def backward(
        engine: Any, /, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Observation:
        tracker = tracker_of(engine)
        weight = thread.loop.loss_weight()
        if not _wraps_optimizer(engine):
            return
        if weight is not None and scale_wrt_gas:  # Lightning has divided the loss once already.
            weight = LossWeight(weight.fraction / engine.gradient_accumulation_steps())
        try:
            thread.claim = Claim(tracker, weight, _loss_scale(engine))
            yield
        finally:
            thread.claim = None
        reduced = engine.enable_backward_allreduce and engine.is_gradient_accumulation_boundary()
        if reduced and tracker.source.claims_passes:
            tracker.on_averaged()

    def in_backward(engine: Any) -> None:
        """Claim a plain `loss.backward()`. The engine divides its gradient, and not its loss."""
        if tracker_of(engine).source.claims_passes:
            watcher.backward.claim(Claim(tracker_of(engine), LossWeight(1.0), _loss_scale(engine)))

    def configure_optimizer(engine: Any, /, *args: Any, **kwargs: Any) -> Observation:
        """Ignore the steps on zero gradients by which DeepSpeed creates the optimizer's state."""
        return watcher.looping(TuningLoop())

    def allreduce_gradients(engine: Any, /, *args: Any, **kwargs: Any) -> Observation:
        tracker = tracker_of(engine)
        if not tracker.source.claims_passes:
            yield
            tracker.on_averaged()

    def clip(engine: Any) -> None:
        watcher.on_clip(Clip(grads_of(engine.module.parameters()), engine.gradient_clipping()))

    def step(engine: Any, /, *args: Any, **kwargs: Any) -> Observation:
        tracker = tracker_of(engine)
        scale = _loss_scale(engine)
        if _wraps_optimizer(engine):
            if tracker.losses.total is None:  # A pipeline's later stage has scaled the loss.
                tracker.losses.scale = scale
            opened = watcher.open_step(tracker, Scaler(found_inf=False), "DeepSpeed's optimizers")
            try:
                yield
            finally:
                thread.in_step = None
            if opened is not None:
                _note_outcome(opened, engine, scale)
            tracker.after_step(opened)

    engine = module.DeepSpeedEngine
    patches.around(engine, "_configure_optimizer", configure_optimizer, _PART)
    patches.around(engine, "backward", backward, _PART)
    if hasattr(engine, "_backward_prologue"):
        patches.wrap(engine, "_backward_prologue", _PART, in_backward)
    patches.around(engine, "allreduce_gradients", allreduce_gradients, _PART)
    patches.wrap(engine, "clip_fp32_gradients", _PART, clip)
    patches.around(engine, "_take_model_step", step, _PART)


def _wraps_optimizer(engine: Any) -> bool:
    """Return whether the engine steps an optimizer of its own around the user's."""
    return engine.basic_optimizer is not None and engine.optimizer is not engine.basic_optimizer


def _loss_scale(engine: Any) -> float | None:
    if not engine.fp16_enabled():
        return None
    optimizer = engine.optimizer
    if getattr(optimizer, "custom_loss_scaler", False):
        return float(optimizer.external_loss_scale)
    return float(getattr(optimizer, "loss_scale_config", optimizer).cur_scale)


def _stage(engine: Any) -> tuple[int, int] | None:
    """Return which part of the model this rank has, and how many parts there are.

    Under pipeline or tensor parallelism, each data-parallel group has its own part. The result is
    None if the model is not split.
    """
    ranks = distributed.get_process_group_ranks(engine.seq_data_parallel_group)
    parts = distributed.get_world_size() // len(ranks)
    if parts == 1:
        return None
    is_contiguous = max(ranks) - min(ranks) < len(ranks)
    return (min(ranks) // len(ranks) if is_contiguous else min(ranks)), parts


def _note_outcome(step: OpenStep, engine: Any, scale: float | None) -> None:
    """Note whether DeepSpeed skipped the step, and how it clipped the gradients.

    It clips as torch does, by a norm that it has summed over all ranks.
    """
    data = step.data
    optimizer = engine.optimizer
    data.skipped = data.skipped or bool(getattr(optimizer, "overflow", False))
    limit = engine.gradient_clipping()
    total = engine.get_global_grad_norm()
    # DeepSpeed does not always divide by what the loss was multiplied by, as when the scale rises.
    exact = _loss_scale(engine) == scale == data.grads.loss_scale
    if data.skipped or not exact or total is None or not 0 < limit < math.inf:
        return
    if type(optimizer).__name__ == "FP16_UnfusedOptimizer":
        total = total / (scale or 1.0)
    if data.grads.norms is not None:
        total = measuring.fetch(total, step.params.backend)
        data.grads.scalings.append(Scaling(data.grads.norms.slots, limit, total))
