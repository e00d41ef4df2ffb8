"""What is measured around one update."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from autograd_watch import errors
from autograd_watch.capture import shards
from autograd_watch.capture.origins.trace import Trace
from autograd_watch.measure import on_device
from autograd_watch.measure.norms import norms
from autograd_watch.measure.statistics import Statistics, statistics
from autograd_watch.measure.transit import Post, unsynced
from autograd_watch.measure.updates import Sample, sample_size
from autograd_watch.measure.values import DEVICE_BLOCK
from autograd_watch.moments import total_norm

CAVEATS = {
    "compiled-step": "an optimizer's step, or the clipping before it, is inside torch.compile. "
    "Gradients are read straight after backward instead. The norm after clipping is left out, "
    "and so is a learning rate that the script sets by hand.",
    "compiled-unread": "the first compiled step after uncompiled ones is recorded without its "
    "gradients.",
    "clipping-unseen": "if the script clips its gradients, they are now recorded after clipping.",
    "scale-unknown": "a scaled loss was followed by a step that bypassed the GradScaler, so we "
    "cannot tell whether the gradients were still scaled. They are left out.",
    "unreadable-gradients": "gradients that are partial sums over ranks, of a tensor subclass "
    "with its own dispatch, or on a lazy device are left out, and so is the total norm.",
    "no-loss": "a step has no loss on record, because its gradients did not all come from calls "
    "of backward on a single value.",
}


def trainable(parameters: Sequence[Tensor]) -> list[Tensor]:
    """A frozen parameter can keep a stale gradient, which would inflate the zero counts."""
    live = [p for p in parameters if p.requires_grad]
    return live or [p for p in parameters if p.grad is not None]


def _local(parameters: Sequence[Tensor]) -> dict[int, Tensor]:
    return {id(p): held for p in parameters if (held := shards.local(p)) is not None}


_AWAITED = Statistics({}, np.zeros(0, np.int16), np.zeros(0, np.int64))

Number = float | Tensor


@dataclass
class Reading:
    """Numbers only, by parameter id: a reading keeps no model alive.

    With a `post`, an accelerator's numbers are healthy-looking stand-ins until that is delivered.
    """

    post: Post | None = None
    norms: dict[int, float] = field(default_factory=dict)
    gradients: dict[int, Statistics] = field(default_factory=dict)
    weights: dict[int, Statistics] = field(default_factory=dict)
    samples: dict[int, Sample] = field(default_factory=dict)
    updates: dict[int, tuple[float, ...]] = field(default_factory=dict)
    loss: float | None = None
    lr: float | None = None
    loss_scale: float | None = None
    clipped: "Reading | None" = None  # Of the same gradients, after clipping.
    skipped: bool = False
    caveat: str | None = None
    absent: list[int] = field(default_factory=list)  # Trainable, with no gradient.
    outputs: list[tuple[weakref.ref[Module], str, Statistics]] = field(default_factory=list)
    faulty: bool = False  # Non-finite, and not merely by a loss scale that is too high.
    trace: Trace | None = None
    leftovers: list[int] = field(default_factory=list)
    clipping: str | None = None
    new_formula: bool = False

    def when(self, value: Number | None, receiver: Callable[[Any], object]) -> bool:
        """Give `receiver` the value as Python's numbers. False if that has to wait.

        A float64 tensor is not copied, so nothing may change it afterwards.
        """
        if not isinstance(value, Tensor):
            receiver(value)
        elif self.post is None or not unsynced(value):
            receiver(value.tolist())
        else:
            self.post.ask(value.double(), lambda a: receiver(a.tolist()))
            return False
        return True

    def put(self, name: str, value: Number | None, meanwhile: object = 1.0) -> None:
        if not isinstance(value, Tensor):
            setattr(self, name, value)
        elif not self.when(value.reshape(()), partial(setattr, self, name)):
            setattr(self, name, meanwhile)

    def adopt(self, earlier: "Reading") -> None:
        """Use gradients that were read before something changed them."""
        self.norms, self.gradients, self.caveat = earlier.norms, earlier.gradients, earlier.caveat
        self.absent, self.faulty, self.trace = earlier.absent, earlier.faulty, earlier.trace

        def take_numbers() -> None:
            self.loss, self.loss_scale = earlier.loss, earlier.loss_scale

        take_numbers()
        if self.post is not None and earlier.post:
            self.post.take_over(earlier.post, take_numbers)

    def read_gradients(
        self,
        parameters: Sequence[Tensor],
        divisor: Number,
        *,
        full: bool,
        full_if_bad: bool = False,
    ) -> None:
        grads = {}
        for parameter in trainable(parameters):
            if (gradient := parameter.grad) is None:
                self.absent.append(id(parameter))
            elif (held := shards.local_gradient(parameter, gradient)) is None:
                self.note("unreadable-gradients")
            else:
                grads[id(parameter)] = held
        late = self.post is not None and grads and all(map(on_device.suits, grads.values()))
        if not late:
            divisor = float(divisor) or math.nan  # The loss scale can collapse to zero.
        if full:
            errors.guarded("snapshot", self._describe, self.gradients, grads, divisor)
        if late:
            self._ask_for_norms(grads, divisor)
        elif full and self.gradients.keys() >= grads.keys():
            for key in grads:
                column = self.gradients[key].columns
                self.norms[key] = math.nan if column["nans"] or column["infs"] else column["norm"]
        else:
            found = norms(list(grads.values()))
            found = found if divisor == 1 else [norm / float(divisor) for norm in found]
            self.norms.update(zip(grads, found, strict=True))
        if full_if_bad and not (full or self.finite()):
            errors.guarded("snapshot", self._describe, self.gradients, grads, divisor)

    def _ask_for_norms(self, grads: dict[int, Tensor], divisor: Number) -> None:
        into, keys = self.norms, list(grads)
        into.update(dict.fromkeys(keys, 0.0))

        def receive(own: list[int], found: list[float]) -> None:
            into.update(zip(own, (n if n < math.inf else math.nan for n in found), strict=True))

        for positions, found in on_device.norms(list(grads.values())):
            own = [keys[at] for at in positions]
            into.update(dict.fromkeys(own, 1.0))
            by = divisor.to(found.device) if isinstance(divisor, Tensor) else divisor
            self.when(
                found if isinstance(by, float) and by == 1 else found / by, partial(receive, own)
            )

    def read_weights(self, parameters: Sequence[Tensor], among: int = 0) -> None:
        """Statistics, and the samples that `read_updates` compares with the updated weights."""
        weights = _local(trainable(parameters))
        errors.guarded("snapshot", self._describe, self.weights, weights, 1.0)
        if self.weights:
            errors.guarded("update-ratio", self._sample, weights, max(among, len(weights)))

    def _describe(
        self, into: dict[int, Statistics], tensors: dict[int, Tensor], divisor: Number
    ) -> None:
        if self.post is not None and tensors and all(map(on_device.suits, tensors.values())):
            on_device.statistics(tensors, divisor, self.post, into.__setitem__)
            into |= {key: _AWAITED for key in tensors if key not in into}
        else:
            into |= {key: statistics(tensor, float(divisor)) for key, tensor in tensors.items()}

    def _sample(self, weights: dict[int, Tensor], among: int) -> None:
        self.samples |= {key: Sample(w, sample_size(among)) for key, w in weights.items()}

    def read_updates(self, parameters: Sequence[Tensor]) -> None:
        """To be called after the update."""
        samples, self.samples = self.samples, {}
        late: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for key, weight in _local([p for p in parameters if id(p) in samples]).items():
            if self.post is not None and on_device.suits(weight):
                late[samples[key].before.device][key] = weight
            else:
                self.updates[key] = samples.pop(key).update(weight)
        for weights in late.values():
            self._ask_for_updates(samples, weights)

    def _ask_for_updates(self, samples: dict[int, Sample], weights: dict[int, Tensor]) -> None:
        into, keys = self.updates, list(weights)

        def receive(own: list[int], found: list[list[float]]) -> None:
            into.update((k, samples[k].figures(c)) for k, c in zip(own, found, strict=True))

        together = DEVICE_BLOCK // sample_size(len(samples))
        for at in range(0, len(keys), together):
            taken = {key: samples[key].after(weights[key]) for key in keys[at : at + together]}
            if after := {key: values for key, values in taken.items() if values is not None}:
                found = on_device.changes([samples[k].before for k in after], [*after.values()])
                self.when(found, partial(receive, list(after)))

    def note(self, caveat: str) -> None:
        self.caveat = self.caveat or caveat
        errors.warn(caveat, CAVEATS[caveat])

    def total(self) -> float | None:
        whole = self.norms and self.caveat != "unreadable-gradients"
        return total_norm(self.norms.values()) if whole else None

    def finite(self) -> bool:
        return math.isfinite(self.loss or 0.0) and not any(map(math.isnan, self.norms.values()))

    def may_overflow(self) -> bool:
        """Whether a non-finite gradient would be put down to the loss scale."""
        return (self.loss_scale or 0) > 1 and math.isfinite(self.loss or 0.0)
