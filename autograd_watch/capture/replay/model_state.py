"""Finds, by name, the modules and tensors that make up what one optimizer trains.

Training and a replay both use this, so the same model gets the same names in both.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from autograd_watch.capture.params import names
from autograd_watch.capture.params.readable import has_values, in_memory
from autograd_watch.measure.torch_compat import OWN_BUFFERS, OWN_PARAMETERS


@dataclass(frozen=True)
class ModelState:
    """The live models that hold an optimizer's parameters, with their frozen parts and buffers."""

    optimizer: Any
    modules: dict[str, Module]
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]


def of_optimizer(optimizer: Any, hint: Module | None = None) -> ModelState:
    """Return what `optimizer` trains. A `hint` of the model can save a search of the heap."""
    trained = parameters_of(optimizer)
    named = names.of_modules(names.name(trained, hint)).values()
    modules = {name: module for reference, name in named if (module := reference()) is not None}
    parameters = _own_tensors(modules, OWN_PARAMETERS)
    in_modules = set(map(id, parameters.values()))
    bare = [tensor for tensor in trained if id(tensor) not in in_modules]
    parameters |= {f"tensor_{number}": tensor for number, tensor in enumerate(bare)}
    return ModelState(optimizer, modules, parameters, _own_tensors(modules, OWN_BUFFERS))


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def can_be_kept(tensor: Tensor) -> bool:
    """Return whether the tensor's values are ordinary memory, which can be kept and restored."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return has_values(tensor) and is_dense and (in_memory(tensor) or not tensor.numel())


def _own_tensors(modules: dict[str, Module], kind: str) -> dict[str, Tensor]:
    return {
        f"{name}.{attribute}": tensor
        for name, module in modules.items()
        for attribute, tensor in vars(module)[kind].items()
        if tensor is not None
    }
