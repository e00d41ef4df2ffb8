"""What `capture` asks of a device."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from autograd_watch.measure.pending import Later
from autograd_watch.measure.stats import TensorStats
from autograd_watch.measure.tensors import Number
from autograd_watch.measure.updates import Update, WeightSample


class Backend(Protocol):
    """Measures tensors. Each takes any readable tensor, and is quick for those of its device."""

    is_async: bool  # Whether its figures can be `Pending`.

    def norms(self, some: Sequence[Tensor], loss_scale: Number) -> Later[list[float]]:
        """Each one's L2 norm over `loss_scale`, in one read. NaN if it holds a NaN or an Inf."""

    def describe(self, some: Sequence[Tensor], loss_scale: Number) -> Later[list[TensorStats]]:
        """The statistics of each one over `loss_scale`."""

    def updates(self, pairs: Sequence[tuple[WeightSample, Tensor]]) -> Later[list[Update]]:
        """How each weight has moved since its sample was taken."""

    def fetch(self, small: Tensor, /) -> Later[Any]:
        """Its values of this moment, as `tolist` gives them."""
