"""Says which tensors can be read without harm."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from autograd_watch.measure.tensors import DEVICES
from autograd_watch.measure.torch_compat import IS_FLAT_PARAM, IS_FLATTENED

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def readable(tensor: Tensor) -> bool:
    """Return False where reading could start a collective, or would see only some of the values."""
    return (
        type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        and (tensor.is_cpu or tensor.is_cuda or tensor.device.type in DEVICES)
        and not tensor.is_nested
    )


def in_memory(tensor: Tensor) -> bool:
    """Return whether `tensor` is readable, and its storage has not been freed.

    FSDP frees a layer's weights after its forward pass, and reading them would then crash.
    """
    if not readable(tensor):
        return False
    return tensor.layout != torch.strided or bool(tensor.untyped_storage().nbytes())


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def flattened(parameter: Tensor) -> bool:
    """Return whether `parameter` is FSDP1's: it looks plain, but is only one rank's shard."""
    return IS_FLAT_PARAM in vars(parameter) or IS_FLATTENED in vars(parameter)


def sharded(parameter: Tensor) -> bool:
    return is_dtensor(parameter) or flattened(parameter)


def has_values(parameter: Tensor) -> bool:
    """Return False for a lazy layer that has not run, and for a tensor that is used in tracing."""
    fake = type(parameter).__name__ in ("FakeTensor", "FunctionalTensor")
    return not (fake or is_lazy(parameter) or parameter.is_meta)


def is_dense(tensor: Tensor) -> bool:
    """Return whether `tensor` has values, and they lie in ordinary strided memory."""
    return has_values(tensor) and tensor.layout == torch.strided and in_memory(tensor)
