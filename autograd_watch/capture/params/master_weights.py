"""The layout of an optimizer that holds float32 or CPU copies of a model's parameters."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from autograd_watch.capture.core.tensor_ref import WeakTensors
from autograd_watch.capture.params import names
from autograd_watch.capture.params.layouts import Grads, Layout
from autograd_watch.capture.params.readable import has_values, readable, sharded
from autograd_watch.measure.tensors import stored

_COMPARED = 64  # Values of each tensor.


class MasterWeights(Layout):
    """Names are the model's, and weights the masters'. Backward fills the model's gradients,
    and the script then copies them to the masters, so either side may be the one to read.
    """

    def __init__(self, masters: Sequence[Tensor], originals: Sequence[Tensor]) -> None:
        super().__init__(masters)
        self.model = Layout(originals)
        self.tensors, self.is_direct = self.model.tensors, False
        self._holders = WeakTensors([*masters, *originals])
        self.needs_scaling = any(tensor.dtype == torch.float16 for tensor in originals)
        self._copied_late: bool | None = None

    def copied_late(self) -> bool:
        """Whether the optimizer makes the copies inside its step. Its first gradients show that."""
        if self._copied_late is None:
            sides = (super().grads().by_slot, self.model.grads().by_slot)
            copies, originals = (any(stored(g).any() for g in side.values()) for side in sides)
            self._copied_late = not copies if copies or originals else None
        return bool(self._copied_late)

    def grads(self, frozen: bool = False) -> Grads:
        if not self._copied_late:
            return super().grads(frozen)
        return Grads({}, [], True) if self.needs_scaling else self.model.grads()

    def parameters(self) -> list[Tensor]:
        return self._slots.alive()

    def side_of(self, grads: Sequence[Tensor]) -> Layout:
        """The layout through which these gradients of ours are to be read."""
        of_masters = set(map(id, self.whole_grads()[: len(self._slots.refs)]))
        return self.model if of_masters.isdisjoint(map(id, grads)) else self


def pair(
    masters: Sequence[Tensor], leaves: Sequence[Tensor], *, again: bool
) -> MasterWeights | None:
    """If these are copies of the parameters of the model that has `leaves`. None when unsure."""
    if not leaves or not all(readable(master) and not sharded(master) for master in masters):
        return None
    # This quick look comes before the search for the model.
    unreached = set(map(id, masters)) - set(map(id, leaves))
    largest = max((m for m in masters if id(m) in unreached), key=Tensor.numel, default=None)
    if largest is None or not (again or any(_is_copy(largest, leaf) for leaf in leaves)):
        return None
    models = [root for _, root in names.name(leaves).roots]
    candidates = [p for model in models for p in model.parameters() if has_values(p)] or leaves
    free = dict(enumerate(candidates))
    originals, certain, ties = [], [], False
    for master in masters:
        matches = [at for at, each in free.items() if each is master]
        matches = matches or [at for at, each in free.items() if _is_copy(master, each)]
        if not matches:
            return None
        originals.append(free.pop(matches[0]))
        if master.dim() > 1 and len(matches) == 1:
            certain.append(matches[0])
        ties |= len(matches) > 1
    # Biases that all begin as zeros can only be paired by their order, if the matrices keep theirs.
    in_order = all(a < b for a, b in pairwise(certain))
    return MasterWeights(masters, originals) if in_order or not ties else None


def _is_copy(master: Tensor, original: Tensor) -> bool:
    """A copy of the same type on the same device is a second model, as a teacher is."""
    wider = master.element_size() > original.element_size()
    if master.shape != original.shape or not (wider or master.device != original.device):
        return False
    if not readable(original) or {master.layout, original.layout} != {torch.strided}:
        return False
    stride = master.numel() // _COMPARED | 1
    ours, theirs = (tensor.reshape(-1)[::stride].cpu() for tensor in (master, original))
    return torch.equal(ours.to(theirs.dtype), theirs)
