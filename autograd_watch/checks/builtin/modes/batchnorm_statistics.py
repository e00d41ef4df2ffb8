"""BatchNorm's running statistics are unfit for evaluation. It is a warning if they hold NaN, if
the momentum is 0.9 or more, if a channel has at most 4 values in a batch, or if over half of the
initial statistics are left at the end. It is a note if they change in a frozen layer or during
evaluation, or if `eps` is 0.1 or more.

```diff
-model.insert(1, nn.BatchNorm1d(48, affine=False, momentum=0.99))  # As Keras would mean it.
+model.insert(1, nn.BatchNorm1d(48, affine=False, momentum=0.01))
```
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from autograd_watch.checks import INFO, WARNING, End, EvidenceCheck, Inspection, Problem, listed
from autograd_watch.checks.builtin.modes import _layers

_HIGH_MOMENTUM = 0.9
_LARGE_EPS = 0.1
_FEW_VALUES = 4  # For each channel of a batch.
_INSPECTIONS = 3
_FEWEST_UPDATES = 200  # A trial run is too short for the statistics to have settled.
_STILL_INITIAL = 0.5


@dataclass(frozen=True)
class RunningStatistics:
    """The layers that are trained and update their statistics. The settings are the first's."""

    journal_name: ClassVar[str] = "statistics"
    momentum: float | None
    eps: float | None
    batches: int  # How many the first layer has seen.
    passes: int  # How many backward passes the process has made.
    finite: bool
    names: Sequence[str] = ()


@dataclass(frozen=True)
class FrozenLayers:
    """These layers' weights are frozen, but they still update their statistics."""

    journal_name: ClassVar[str] = "frozen-statistics"
    names: Sequence[str] = ()


@dataclass(frozen=True)
class ValuesPerChannel:
    """The most values of one channel that any batch normalisation is given."""

    journal_name: ClassVar[str] = "values-per-channel"
    most_per_channel: int | None = None


class BatchNormStatistics(EvidenceCheck[RunningStatistics | FrozenLayers | ValuesPerChannel]):
    """Each way in which the statistics can go wrong is a finding of its own."""

    code = "batchnorm-statistics"
    needs_values = True
    walks_whole_graph = True
    points_at = "layer"

    def __init__(self) -> None:
        self._first: RunningStatistics | None = None
        self._first_step = 0
        self._latest: RunningStatistics | None = None
        self._batches_per_pass = math.inf  # The fewest that have come with each backward pass.
        self._tiny_batches_in_a_row = 0
        self._times_with_extra_batches = 0

    def observe(self, inspection: Inspection) -> ValuesPerChannel:
        shapes = [op.operand_shape() for op in inspection.ops() if "batch_norm" in op.name]
        sizes = [math.prod(shape) // shape[1] for shape in shapes if len(shape) > 1 and shape[1]]
        return ValuesPerChannel(max(sizes, default=None))

    def observe_step(self, inspection: Inspection) -> Iterator[RunningStatistics | FrozenLayers]:
        trained = inspection.cached(_layers.trained_layers)
        updating = {
            name: module
            for name, module in inspection.modules().items()
            if module.training and _layers.keeps_statistics(module, inspection)
        }
        frozen = [n for n, module in updating.items() if n not in trained and _is_frozen(module)]
        if frozen:
            yield FrozenLayers(frozen[: _layers.MOST_NAMED])
        names = [name for name in updating if name in trained]
        if names:
            first = updating[names[0]]
            variances = [updating[name].running_var for name in names]
            on_one_device = [each for each in variances if each.device == variances[0].device]
            yield RunningStatistics(
                momentum=vars(first).get("momentum"),
                eps=vars(first).get("eps"),
                batches=first.num_batches_tracked,
                passes=inspection.passes,
                finite=inspection.all_finite(on_one_device),
                names=names[: _layers.MOST_NAMED],
            )

    def judge(
        self, found: RunningStatistics | FrozenLayers | ValuesPerChannel
    ) -> Iterator[Problem]:
        if isinstance(found, FrozenLayers):
            yield Problem(
                INFO,
                f"the weights of {listed(found.names)} are frozen, but their running statistics "
                "still change, since they are in training mode.",
                "To freeze those too, call eval() on them.",
                where=found.names,
                key="frozen",
            )
        elif isinstance(found, ValuesPerChannel):
            yield from self._judge_batch_size(found.most_per_channel)
        else:
            if self._first is None:
                self._first = found
                self._first_step = self.history.evidence_step
            yield from self._judge_values(found)
            yield from _judge_settings(found)
            yield from self._judge_extra_batches(found)
            self._latest = found

    def judge_end(self, end: End) -> Problem | None:
        """Work out how much of the initial statistics a low momentum has left."""
        history = self.history
        if self._first is None or self._latest is None or self._batches_per_pass == math.inf:
            return None
        if history.updates < _FEWEST_UPDATES or end.status != "FINISHED":
            return None
        momentum = self._latest.momentum
        batches_per_step = self._batches_per_pass * (history.most_passes or 1)
        is_from_scratch = self._first.batches <= 2 * batches_per_step
        if momentum is None or not (is_from_scratch and 0 <= momentum < 1):
            return None
        left = (1 - momentum) ** (history.updates * batches_per_step)
        if left <= _STILL_INITIAL:
            return None
        return Problem(
            WARNING,
            f"BatchNorm's momentum is {momentum:g}, so {left:.0%} of its running statistics are "
            "still their initial values, and evaluation will be wrong.",
            "Use a momentum near 0.1.",
            step=self._first_step,
            where=self._first.names,
            key="slow",
        )

    def _judge_batch_size(self, values: int | None) -> Iterator[Problem]:
        if self._first is None:
            return
        is_tiny = values is not None and 0 < values <= _FEW_VALUES
        self._tiny_batches_in_a_row = self._tiny_batches_in_a_row + 1 if is_tiny else 0
        if self._tiny_batches_in_a_row == _INSPECTIONS:
            yield Problem(
                WARNING,
                f"BatchNorm has only {values} values for each channel of a batch, so its "
                "statistics are mostly noise.",
                "Use larger batches, GroupNorm or LayerNorm. Accumulation does not help.",
                step=self._first_step,
                where=self._first.names,
                key="tiny",
            )

    def _judge_values(self, statistics: RunningStatistics) -> Iterator[Problem]:
        steps = self.history.steps
        weights_hold_nan = bool(steps) and not (steps[-1].finite or steps[-1].skipped)
        if not statistics.finite and not weights_hold_nan:  # Another finding says that.
            yield Problem(
                WARNING,
                "BatchNorm's running statistics hold NaN or Inf, so evaluation will too.",
                "A skipped update does not undo them. Keep such a batch out, or reset them.",
                where=statistics.names,
                key="nonfinite",
            )

    def _judge_extra_batches(self, statistics: RunningStatistics) -> Iterator[Problem]:
        if self._latest is None:
            return
        batches = statistics.batches - self._latest.batches
        passes = statistics.passes - self._latest.passes
        if passes <= 0 or batches <= 0:
            return
        self._batches_per_pass = min(self._batches_per_pass, batches / passes)
        # Otherwise the number of forward passes for each backward pass can vary.
        is_plain_loop = not self.history.other_streams and self.history.most_passes <= 1
        has_extra = batches > self._batches_per_pass * passes + 0.5
        if is_plain_loop and passes > _INSPECTIONS and has_extra:
            self._times_with_extra_batches += 1
        if self._times_with_extra_batches == _INSPECTIONS:
            yield Problem(
                INFO,
                "BatchNorm's running statistics are also updated by batches that are not trained "
                "on, as when a model is evaluated in training mode.",
                "Call model.eval() before evaluating.",
                where=statistics.names,
                key="evaluation",
            )


def _judge_settings(statistics: RunningStatistics) -> Iterator[Problem]:
    momentum = statistics.momentum or 0
    if momentum >= _HIGH_MOMENTUM:
        yield Problem(
            WARNING if momentum < 1 else INFO,  # Exactly 1 is more likely to be meant.
            f"BatchNorm's momentum is {momentum:g}, so its running statistics are little more "
            "than the last batch's.",
            f"Torch's momentum is one minus TensorFlow's. Use {1 - momentum or 0.1:.2g}.",
            where=statistics.names,
            key="momentum",
        )
    if (statistics.eps or 0) >= _LARGE_EPS:
        yield Problem(
            INFO,
            f"BatchNorm's eps is {statistics.eps:g}, which swamps a small variance.",
            "Its second argument is eps, and not momentum.",
            where=statistics.names,
            key="eps",
        )


def _is_frozen(module: Any) -> bool:
    """Ask for its parameters, since reading `weight` could run a parametrisation's code."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trainable) and not any(trainable)
