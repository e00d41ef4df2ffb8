"""The loss has jumped by twice as much as it had fallen so far, which is a note. For example, it
had fallen from 3 to 2, and has jumped above 4. It is a warning if it has jumped by 30 times as
much, or is still up 50 steps later. Look at the batch that it names.

```diff
 def after_epoch(epoch):
     if epoch == 2:  # More data comes in, and is not scaled as the rest was.
-        images[:3] = torch.tensor(digits.data[3:6]) * 255
+        images[:3] = torch.tensor(digits.data[:3]) / 16
```
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autograd_watch.checks import (
    BLOCK,
    INFO,
    WARNING,
    WINDOW,
    EvidenceCheck,
    LossFormula,
    Outcome,
    Problem,
    Recovered,
    Revised,
    Step,
    Withdrawn,
    listed,
    spike_threshold,
)
from autograd_watch.checks.builtin._consequences import DAMAGE
from autograd_watch.checks.builtin.curves import _advice

# A rise is measured against the loss's *size*: how far it has fallen since the first step. If that
# fall is lost in the noise, twice the loss's level stands in for it.
_RISE_TO_FOLLOW = 0.5
_RISE_TO_NOTE = 2
_RISE_TO_WARN = 30
_RISE_TO_RECOVER = _RISE_TO_FOLLOW / 4  # Lower, so that a finding does not come and go.
# A reinforcement learner's loss jumps widely in sound runs. It may also begin at zero, and then
# only its first gradient norm gives it a size.
_RISE_OF_A_POLICY = 900

_FALL_OVER_NOISE = 3
_STEPS_TO_COME_DOWN = 50
_STEPS_TO_SETTLE = 30  # After the number of accumulated passes has grown.


@dataclass
class _Spike:
    """A spike that is being followed, to see whether the loss comes down again."""

    problem: Problem
    level: float  # The loss before it.
    size: float
    updates: int  # The stream's count when it came.
    is_expected: bool
    is_reported: bool = False


class LossSpike(EvidenceCheck[LossFormula]):
    """Reports a jump in the loss, and follows it for a while."""

    code = "loss-spike"
    steps_needed = 21
    explains = ("gradient-spike", "loss-relapse", *DAMAGE)
    counts_repeats = True
    is_sudden = True
    names_batch = True
    concerns_whole_model = True

    def __init__(self) -> None:
        self._threshold = math.inf
        self._level = math.nan
        self._size = math.nan
        self._spike: _Spike | None = None
        self._recovers_below: float | None = None  # Set while the loss has stayed up.
        self._last_spike_at = -WINDOW  # These two are counts of updates.
        self._passes_grew_at = -WINDOW
        self._peak_rates = deque([0.0], maxlen=4)  # The peak so far, as of each recent block.

    def judge_step(self, step: Step) -> Problem | None:
        history = self.history
        # A step with more backward passes than ever may sum their losses, which looks like a jump.
        if history.passes_growth > 1:
            self._threshold = math.inf
            self._passes_grew_at = history.updates
        if step.loss is None or not self._threshold < step.loss < math.inf:
            return None
        rise = step.loss - self._level
        size_of_a_policy = max(self._size, history.first_grad_norm)
        if history.is_policy and rise < _RISE_OF_A_POLICY * size_of_a_policy:
            return None
        since_last = history.updates - self._last_spike_at
        self._last_spike_at = history.updates
        is_separate = since_last > BLOCK
        if not is_separate and self._spike is None:
            return None
        problem = self._problem(step, step.loss)
        is_vast = rise > _RISE_TO_WARN * self._size
        if self._spike is None:
            # In Q-learning, the loss jumps whenever the target network is replaced.
            is_routine = since_last < WINDOW and not is_vast
            is_expected = is_routine or self._has_an_excuse()
            self._spike = _Spike(problem, self._level, self._size, history.updates, is_expected)
        if rise > _RISE_TO_NOTE * self._size and (is_separate or not self._spike.is_reported):
            self._spike.is_reported = True
            is_serious = is_vast and not self._spike.is_expected
            return replace(problem, severity=WARNING if is_serious else INFO)
        return None

    def judge(self, evidence: LossFormula) -> Withdrawn | None:
        """A loss that rises as one of its terms is given more weight has not spiked."""
        if not self.history.is_reweighting:
            return None
        if self._spike is not None:
            self._spike.is_expected = True
        if self._recovers_below is None:
            return None
        self._recovers_below = None
        return Withdrawn()

    def judge_block(self, steps: list[Step]) -> Iterator[Outcome]:
        history = self.history
        self._peak_rates.append(history.peak_lr)
        spike = self._spike
        if spike is not None and history.updates - spike.updates >= _STEPS_TO_COME_DOWN:
            self._spike = None
            loss = history.recent_loss(3)
            if loss > spike.level + _RISE_TO_FOLLOW * spike.size and not spike.is_expected:
                yield from self._stayed_up(spike, loss, steps[-1].step)
        if self._recovers_below is not None and history.recent_loss(3) < self._recovers_below:
            self._recovers_below = None
            yield Recovered("It had come down again")
        if self._spike is None and history.updates - self._passes_grew_at >= _STEPS_TO_SETTLE:
            self._update_threshold()

    def _update_threshold(self) -> None:
        history = self.history
        spikes = spike_threshold([(block.loss, block.highest_loss) for block in history.blocks])
        if spikes is None:
            return
        self._level = spikes.level
        fall = history.first_loss - spikes.level
        is_clear = fall > _FALL_OVER_NOISE * spikes.noise
        self._size = fall if is_clear else max(2 * abs(spikes.level), fall)
        if history.cross_entropy is not None:
            # A cross-entropy has a scale of its own, however low it was when this run began.
            least = math.log(max(2, history.cross_entropy.classes or 2)) / 10
            if history.first_loss < least:
                self._size = max(self._size, least)
        worth_following = spikes.level + _RISE_TO_FOLLOW * self._size
        self._threshold = max(spikes.value, worth_following) if self._size > 0 else math.inf

    def _problem(self, step: Step, loss: float) -> Problem:
        where = self.history.first_to_grow(step.step)
        message = f"the loss jumped from {self._level:.3g} to {loss:.3g}."
        if where:
            message += f" The gradient of {listed(where)} grew most."
        advice = "Look at that step's batch, and at the learning rate."
        return Problem(
            INFO,
            message,
            advice + _advice.about_clipping(self.history),
            step=step.step,
            where=where,
            numbers={"loss_before": self._level, "loss": loss},
        )

    def _stayed_up(self, spike: _Spike, loss: float, now: int) -> Iterator[Outcome]:
        earlier = self.finding
        count = (earlier.count if earlier else 0) + (0 if spike.is_reported else 1)
        if earlier and earlier.severity == WARNING and earlier.step != spike.problem.step:
            yield Revised(count=count, last_step=spike.problem.step)
            return
        self._recovers_below = spike.level + _RISE_TO_RECOVER * spike.size
        message = f"{spike.problem.message} It was still at {loss:.3g} by step {now:,}."
        yield Withdrawn()  # The warning takes the place of any note.
        yield replace(spike.problem, severity=WARNING, message=message, count=count)

    def _has_an_excuse(self) -> bool:
        history = self.history
        steps = list(history.steps)[-2 * BLOCK :]
        lowest_rate = min(step.lr or 0 for step in steps)
        # The learning rate has more than doubled, and is no higher than its earlier peak.
        schedule_restarted = 2 * lowest_rate < (steps[-1].lr or 0) <= self._peak_rates[0]
        return (
            schedule_restarted
            or steps[-1].tensors_with_gradient > steps[0].tensors_with_gradient  # Unfrozen layers.
            or history.has_new_formula
            or history.is_adversarial
            or history.is_finding_rate
            or history.is_reweighting
            or history.has_moving_targets
            or self._may_be_ramped()
        )

    def _may_be_ramped(self) -> bool:
        """Where the graph is hidden, a term whose weight is growing shows as a slow rise."""
        *_, earlier, now = (step.loss or 0.0 for step in self.history.steps)
        is_slow = earlier - self._level > (now - self._level) / 2
        return is_slow and self.history.latest(LossFormula) is None
