"""For 80 steps, weight decay has been about as large as the gradient. The weights are under 60% of
their first size, and the loss is still over 35% of its first value. Adam adds the decay to the
gradient, and AdamW does not.

```diff
-optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, weight_decay=0.1)
+optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
```
"""

import math

from autograd_watch.checks import WARNING, Problem
from autograd_watch.checks.builtin.optimizer._settings import LEARNT, SettingCheck, UpdateFigures

_SHRUNK = 0.6  # Of the weights' first norm.
_COLLAPSED = 0.2
_SHARE_OF_GRADIENT = 0.3  # Where decay merely regularises, it is a few percent.
_DECOUPLED_PER_STEP = 2e-3  # What a step takes off each weight.


class WeightDecayTooHigh(SettingCheck):
    """Compares the pull of weight decay with the gradient."""

    code = "weight-decay-too-high"
    steps_needed = 97
    points_at = "optimizer"

    def __init__(self) -> None:
        super().__init__()
        self._first_norm = 0.0

    def judge_update(self, update: UpdateFigures) -> Problem | None:
        self._first_norm = self._first_norm or update.weight_norm
        share = update.weight_norm / (self._first_norm or math.nan)
        decay = update.group.weight_decay
        is_decoupled = update.group.decoupled_weight_decay
        if is_decoupled is None:
            is_decoupled = "AdamW" in self.history.description.optimizer
        if is_decoupled:
            is_strong = decay * update.lr > _DECOUPLED_PER_STEP
        else:
            is_strong = decay * update.weight_norm > _SHARE_OF_GRADIENT * update.applied_norm
        # Once the weights are gone, so is the decay's pull on them.
        has_collapsed = self.showing_since is not None and share < _COLLAPSED
        if not ((is_strong or has_collapsed) and share < _SHRUNK and update.loss_share > LEARNT):
            return None
        return Problem(
            WARNING,
            f"a weight decay of {decay:g} overwhelms the gradient. It has shrunk the weights to "
            f"{share:.0%} of their first size, and the loss is {self.history.recent_loss(3):.3g}.",
            "Lower it." if is_decoupled else "Lower it, or use AdamW.",
        )
