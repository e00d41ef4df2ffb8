"""Finds the script's models that a kept step belongs to, and gives them its state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from autograd_watch.capture.params.layouts import Layout
from autograd_watch.capture.replay import model_state, tensor_table
from autograd_watch.capture.replay.model_state import ModelState, can_be_kept
from autograd_watch.journal.kept_step import KeptStepFile, StoredModel, StoredTensor
from autograd_watch.measure.torch_compat import DisableTorchFunction


class MatchedModels:
    """The script's live models, each with the stored one that has the same parameters."""

    def __init__(self, file: KeptStepFile, live: Mapping[int, ModelState]) -> None:
        """`live` is keyed by position in the step's `models`."""
        self._file = file
        self._live = live
        faulty = live[file.step.faulty_model]
        self.faulty_layout = Layout(model_state.parameters_of(faulty.optimizer))

    def restore(self) -> None:
        """Give each model its weights, buffers, modes and optimizer's state."""
        with torch.no_grad(), DisableTorchFunction():
            for at, model in self._live.items():
                stored = self._file.step.models[at]
                self._restore_tensors(model.parameters, stored.parameters)
                self._restore_tensors(model.buffers, stored.buffers)
                self._restore_optimizer(model, stored)
                _restore_modes(model, stored)

    def _restore_tensors(self, live: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> None:
        for name, values in tensor_table.read(self._file, stored):
            tensor = live.get(name)
            if tensor is not None and is_lazy(tensor):
                tensor.materialize(values.shape)
            # A buffer may be a cache, which the script has yet to make or to enlarge.
            if tensor is not None and tensor.shape == values.shape:
                tensor.data.copy_(values)  # Through `data`, so that a live graph stays usable.

    def _restore_optimizer(self, model: ModelState, stored: StoredModel) -> None:
        for name, entry in stored.optimizer_state.items():
            parameter = model.parameters[name]
            tensors = {key: each for key, each in entry.items() if isinstance(each, StoredTensor)}
            state: dict[str, object] = dict(entry)
            for key, values in tensor_table.read(self._file, tensors):
                state[key] = values.to(parameter.device) if values.dim() else values
            model.optimizer.state[parameter] = state


def _restore_modes(model: ModelState, stored: StoredModel) -> None:
    """Restore what a script changes as it goes on: modules' modes, and which weights are frozen."""
    in_eval_mode = set(stored.in_eval_mode)
    frozen = set(stored.frozen)
    for name, module in model.modules.items():
        module.training = name not in in_eval_mode
    for name in stored.parameters:
        model.parameters[name].requires_grad_(name not in frozen)


def match(file: KeptStepFile, optimizers: Sequence[Any]) -> MatchedModels | None:
    """Pair the stored models with these optimizers' in order, or return None for lack of one."""
    unpaired = [model_state.of_optimizer(optimizer) for optimizer in optimizers]
    paired = {}
    for at, stored in enumerate(file.step.models):
        for position, model in enumerate(unpaired):
            if _difference(model, stored) is None:
                paired[at] = unpaired.pop(position)
                break
    return MatchedModels(file, paired) if file.step.faulty_model in paired else None


def why_none_matches(file: KeptStepFile, optimizers: Sequence[Any]) -> str:
    """Say how the script's newest model differs from the one that had the fault."""
    if not optimizers:
        return "the script makes a backward pass before it has built an optimizer"
    stored = file.step.models[file.step.faulty_model]
    difference = _difference(model_state.of_optimizer(optimizers[-1]), stored)
    difference = difference or "the run trained more models like it"
    return f"the script trains another model than the run did: {difference}"


def _difference(model: ModelState, stored: StoredModel) -> str | None:
    """Describe the first difference between two models' parameters, or return None."""
    for name, kept in stored.parameters.items():
        tensor: Tensor | None = model.parameters.get(name)
        if tensor is None:
            return f"it has no {name}"
        if not is_lazy(tensor) and list(tensor.shape) != kept.shape:
            return f"{name} has the shape {list(tensor.shape)}, and had {kept.shape}"
    for name, tensor in model.parameters.items():
        if name not in stored.parameters and can_be_kept(tensor):
            return f"the run's had no {name}"
    return None
