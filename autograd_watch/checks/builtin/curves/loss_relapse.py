"""The loss had fallen clearly, and for 40 steps it has given back a good part of that gain. It is a
warning if the learning rate was still climbing and the updates were large, or if activations or
attention logits have grown several times over. Otherwise it is a note, since a curriculum does the
same. Lower the peak of the learning rate.

```diff
 optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
-rate = lambda step: 0.003 if step < 150 else 0.003 + (step - 150) / 1000
+rate = lambda step: 0.003
 schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
 optimizer.register_step_post_hook(lambda *_: schedule.step())
```
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from autograd_watch.checks import (
    BLOCK,
    INFO,
    WARNING,
    Block,
    EvidenceCheck,
    Magnitudes,
    Outcome,
    Problem,
    Recovered,
    Severity,
    Snapshot,
    Step,
    Withdrawn,
)
from autograd_watch.checks.builtin._consequences import DAMAGE

_CLEAR_GAIN = 0.15  # Of the first loss.
_GIVEN_BACK = 0.12  # Of the gain.
# A rise must be so many standard deviations of a block. That is estimated from the steps, which is
# precise, and from the blocks, which also shows slow swings such as those of unshuffled data.
_DEVIATIONS_BY_STEPS = 4.5
_DEVIATIONS_BY_BLOCKS = 3
_HIGH_BLOCKS = 4
_BLOCKS_IN_A_LEVEL = 3
_RATE_CLIMBED = 1.05
_LARGE_UPDATE = 0.005  # As a share of a matrix's size. A usual one is a fifth of that.
_GROWN = 4


@dataclass(frozen=True)
class _Best:
    """The lowest level that the loss has had, and how things stood then."""

    loss: float
    lr: float
    peak_lr: float
    magnitudes: Magnitudes | None


class LossRelapse(EvidenceCheck[Magnitudes]):
    """Compares the loss with its own best."""

    code = "loss-relapse"
    steps_needed = 70
    explains = DAMAGE
    concerns_whole_model = True
    points_at = "optimizer"

    def __init__(self) -> None:
        self._start = math.nan
        self._best: _Best | None = None
        self._high: list[Block] = []  # The blocks in a row that have been too high.
        self._began: Block | None = None  # The first block of the relapse that was reported.
        self._relapsed_above = math.nan
        self._update_ratio = 0.0  # Of the median matrix, at the latest snapshot.
        self._blocks = 0  # Since the loss last changed its meaning.

    def judge(self, magnitudes: Magnitudes) -> Iterator[Outcome]:
        """Inspections are sparse, so the growth may show only after the finding was made."""
        finding = self.open_finding
        is_unexplained = finding is not None and "growth" not in finding.numbers
        if is_unexplained and self._high and self._growth():
            yield Withdrawn()
            yield self._problem()

    def judge_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.kind == "weight":
            pairs = snapshot.by_position("update_ratio").items()
            ratios = [ratio for at, ratio in pairs if self.history.is_matrix(at) and ratio > 0]
            self._update_ratio = statistics.median(ratios or [0.0])

    def judge_block(self, steps: list[Step]) -> Iterator[Outcome]:
        history = self.history
        block = history.blocks[-1]
        if math.isnan(block.loss) or self._is_not_comparable(steps):
            self._best = None
            self._blocks = 0
            self._high = []
            if history.is_reweighting or history.has_moving_targets:
                yield Withdrawn()
            return
        self._blocks += 1
        if self._blocks == 1:
            self._start = statistics.median(step.loss or 0.0 for step in steps[:3])
        if self._blocks < _BLOCKS_IN_A_LEVEL:
            return
        level = history.recent_loss(_BLOCKS_IN_A_LEVEL)
        if self._best is None or level < self._best.loss:
            magnitudes = history.latest(Magnitudes)
            self._best = _Best(level, block.lr, history.peak_lr, magnitudes)
        best = self._best.loss
        gain = self._start - best
        if gain < _CLEAR_GAIN * abs(self._start):
            return
        is_high = block.loss > best + _GIVEN_BACK * gain / 2
        self._high = [*self._high[1 - _HIGH_BLOCKS :], block] if is_high else []
        if self.open_finding is not None:
            if level < (best + self._relapsed_above) / 2:
                yield Recovered("It had come down again")
        elif len(self._high) == _HIGH_BLOCKS:
            yield from self._judge_rise(best, gain)

    def _judge_rise(self, best: float, gain: float) -> Iterator[Outcome]:
        rises = [block.loss - best for block in self._high]
        if statistics.fmean(rises) < _GIVEN_BACK * gain:
            return
        by_chance = self._rise_by_chance()
        allowed = max(_GIVEN_BACK * gain, by_chance)
        if gain > by_chance and statistics.fmean(rises) > allowed and min(rises) > allowed / 2:
            self._relapsed_above = best + allowed
            self._began = self._high[0]
            yield Withdrawn()  # It may have recovered from an earlier relapse.
            yield self._problem()

    def _is_not_comparable(self, steps: list[Step]) -> bool:
        """Say whether this block's loss cannot be compared with earlier ones."""
        history = self.history
        earlier = history.steps[-len(steps) - 1] if len(history.steps) > len(steps) else steps[0]
        rate = steps[-1].lr or 0.0
        has_restarted = 2 * min(s.lr or 0.0 for s in (earlier, *steps)) < rate <= self._peak_lr()
        return (
            history.is_policy
            or history.is_adversarial
            or history.is_reweighting
            or history.is_finding_rate
            or history.has_moving_targets
            or history.has_new_formula
            or has_restarted
            or any((step.passes or 0) > (earlier.passes or 0) for step in steps)
            or steps[-1].tensors_with_gradient > earlier.tensors_with_gradient
        )

    def _peak_lr(self) -> float:
        return 0.0 if self._best is None else self._best.peak_lr

    def _rise_by_chance(self) -> float:
        blocks = [block.loss for block in self.history.blocks][-self._blocks :]
        steps = [step.loss for step in self.history.steps if step.loss is not None]
        of_a_median = 1.2 * _noise(steps[-BLOCK * self._blocks :]) / math.sqrt(BLOCK)
        return max(_DEVIATIONS_BY_STEPS * of_a_median, _DEVIATIONS_BY_BLOCKS * _noise(blocks))

    def _growth(self) -> list[str]:
        """Describe what has grown several times over since the loss was at its best."""
        then = None if self._best is None else self._best.magnitudes
        now = self.history.latest(Magnitudes)
        if then is None or now is None:
            return []
        pairs = {
            "attention logits": (then.attention_logit, now.attention_logit),
            "activations": (then.activation, now.activation),
        }
        grown = {name: pair for name, pair in pairs.items() if pair[1] > _GROWN * pair[0] > 0}
        return [f"{name} from {a:,.3g} to {b:,.3g}" for name, (a, b) in grown.items()]

    def _problem(self) -> Problem:
        best = self._best
        assert best is not None
        assert self._began is not None
        loss = self.history.recent_loss(_BLOCKS_IN_A_LEVEL)
        message = f"the loss rose from {best.loss:.3g} to {loss:.3g} and stayed high."
        numbers: dict[str, object] = {"loss_before": best.loss, "loss": loss}
        advice = "If the task has not become harder, lower the learning rate."
        has_rate_climbed = self._began.lr > _RATE_CLIMBED * best.peak_lr
        if has_rate_climbed:
            message += f" The learning rate had risen, from {best.lr:.3g} at the best loss."
            advice = f"Lower the learning rate's peak to {best.lr:.2g} or less."
        if growth := self._growth():
            message += f" Meanwhile these grew: {', and '.join(growth)}."
            numbers["growth"] = True
        is_the_rates_doing = has_rate_climbed and self._update_ratio > _LARGE_UPDATE
        severity: Severity = WARNING if is_the_rates_doing or growth else INFO
        return Problem(severity, message, advice, step=self._began.step, numbers=numbers)


def _noise(values: list[float]) -> float:
    """Estimate a standard deviation from second differences, which ignore a trend."""
    changes = [after - before for before, after in pairwise(values)]
    return statistics.median(abs(after - before) for before, after in pairwise(changes)) / 1.65
