"""The norms after clipping. Where torch only multiplied by a factor, they need no second read.

The gradients are read again where that product would not be exact: after clipping by value, if they
are 16-bit, sharded or master copies, if the script edits them afterwards, and before torch 2.6.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from autograd_watch.capture.core.step_data import BySlot, GradData, Scaling
from autograd_watch.capture.core.tensor_ref import TensorRef
from autograd_watch.capture.params.layouts import GradVersions
from autograd_watch.capture.params.param_set import ParamSet
from autograd_watch.capture.probes.edits import EditProbe
from autograd_watch.measure.tensors import Number
from autograd_watch.measure.torch_compat import base, version

MEASURING_ONLY = 1e6  # People call clip_grad_norm_ with a limit like this just to get the norm.

EXACT_TYPES = frozenset((torch.float32, torch.float64))
"""In these, norm times factor is within 3e-8 of the stored norm. In bfloat16 it can be 2e-3 out."""


class Clip(NamedTuple):
    """A call that is about to clip these gradients."""

    grads: Sequence[Tensor]
    limit: float
    total_norm: object = None  # Torch's own, if it is about to scale them by it.
    only: Tensor | None = None  # The parameter, where it was given just one.
    by_guard: bool = False

    def exact_total_norm(self) -> Tensor | None:
        """Return the total norm, if the factor that torch will apply can be had from it."""
        total = self.total_norm
        is_exact = type(total) is Tensor and total.dtype in EXACT_TYPES and not total.dim()
        return total if is_exact else None  # type: ignore[return-value]


@dataclass(slots=True)
class ClipLog:
    """What clipping does to the gradients after `data` has been measured from them."""

    data: GradData
    params: ParamSet
    versions: GradVersions  # As they were when they were measured.
    # One gradient, if the script assigned them. No backward pass will then tell of the next ones.
    assigned_grad: TensorRef | None = None
    clipped: bool = False
    has_real_limit: bool = False  # Otherwise the script has only asked for the norm.
    exact: bool = True  # Whether the factors so far give the norms.
    _slots: dict[int, int] = field(default_factory=dict)  # By each measured gradient's id.
    _clips: dict[int, int] = field(default_factory=dict)  # How many, by `_version_counter`.

    def note_slots(self, grads: Mapping[int, Tensor]) -> None:
        """Note the gradients that were read, which are given by slot."""
        self._slots = {id(grad): slot for slot, grad in grads.items()}

    def add(self, clip: Clip) -> None:
        """Log a clipping. This takes time only for the gradients that it is given."""
        own = [grad for grad in clip.grads if id(grad) in self.versions]
        if not own:
            return
        self.count_clip(own, clip.limit)
        total_norm = clip.exact_total_norm()
        self.exact &= self.params.layout.is_direct and total_norm is not None
        self.exact &= all(grad.dtype in EXACT_TYPES for grad in own)
        if self.exact and total_norm is not None:
            slots = [self._slots[id(grad)] for grad in own if id(grad) in self._slots]
            scaling = Scaling(slots, clip.limit, self.params.backend.fetch(total_norm))
            self.data.scalings.append(scaling)

    def count_clip(self, grads: Sequence[Tensor], limit: float) -> None:
        """Note that clipping raises the version of each of these gradients by one."""
        for grad in grads:
            counter = _version_counter(grad)
            self._clips[counter] = self._clips.get(counter, 0) + 1
        self.clipped = True
        self.has_real_limit |= limit < MEASURING_ONLY

    def is_stale(self) -> bool:
        """Say whether the script has assigned or copied in other gradients since the last clip."""
        if self.assigned_grad is None:
            return False
        grad = self.assigned_grad()
        return grad is None or not (grad.is_inference() or self._was_only_clipped(grad))

    def finish(self, loss_scale: Number, edits: EditProbe | None = None) -> bool:
        """Read the gradients again, unless their versions show the factors and nothing else.

        Return False if the script has thrown them away, or assigned others.
        """
        layout = self.params.layout
        if self.assigned_grad and id(self.assigned_grad()) not in layout.grad_versions():
            return False
        if not self.clipped:
            return True
        grads = [grad for grad in layout.whole_grads() if grad is not None]
        is_explained = (
            self.exact
            and len(grads) == len(self.versions)
            and all(not grad.is_inference() and self._was_only_clipped(grad) for grad in grads)
        )
        is_checked = edits is not None and (edits.thorough or edits.hidden)
        if self.data.norms is not None and (is_checked or not is_explained):
            by_factors = GradData(norms=self.data.norms, scalings=self.data.scalings)
            read_clipped(self.data, self.params, loss_scale)
            if edits is not None and self.exact and grads:
                edits.compare_clipped(self.data, by_factors, versions_changed=not is_explained)
        return bool(grads)

    def _was_only_clipped(self, grad: Tensor) -> bool:
        clips = self._clips.get(_version_counter(grad), 0)
        return version(grad) - clips == self.versions.get(id(grad))


def read_clipped(data: GradData, params: ParamSet, loss_scale: Number) -> None:
    """Read the norms after clipping into `data`."""
    data.forget_clipping()
    grads = params.layout.grads().by_slot
    data.reread = BySlot(list(grads), params.backend.norms(list(grads.values()), loss_scale))


def _version_counter(grad: Tensor) -> int:
    """Return a key that is the same for views of one tensor, since they share a version."""
    whole = base(grad)
    return id(grad) if whole is None else whole.data_ptr()
