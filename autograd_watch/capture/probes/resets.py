"""Notices that a model has been put back to its start, as between folds or trials.

We keep a few values of some of its matrices. The model was reset if each is as it was at first, or
is unrelated both to that and to its latest values. So going back to a checkpoint is no reset, and
neither is a new head or pruning.

Test-time adaptation goes back to the start for every batch, so a reset after very few steps does
not count. A reset through `.data` is seen only if the optimizer is built anew too. That of a
sharded model is not seen.
"""

import torch
from torch import Tensor

from autograd_watch.capture.core.tensor_ref import WeakTensors
from autograd_watch.capture.params.layouts import Layout
from autograd_watch.capture.params.readable import has_values, readable
from autograd_watch.measure.updates import WeightSample

_WATCHED = 8  # How many tensors are sampled.
_SAMPLED = 256  # How many values of each are.
_FEWEST = 16  # With fewer values, a correlation can be chance.
_RELATED = 0.6  # Samples that correlate more than this come from the same training.
_MOST_GROWTH = 3  # A norm within this factor of its first value is at its first scale.
_KEEP_EVERY = 8  # Snapshots, which come eight to a doubling of the steps.
_MOST_KEPT = 24


class ResetProbe:
    """Keeps a few of a stream's weights as they were at first, at times since, and last.

    Weights were reset if each is as it was at first, or unrelated to all of those. An earlier
    checkpoint is related to them, and so is a backbone that goes on under a new head.
    """

    def __init__(self, layout: Layout) -> None:
        weights = [] if layout.is_sharded else layout.tensors.alive()
        weights = [w for w in weights if w.requires_grad and readable(w) and not w.is_complex()]
        weights = [weight for weight in weights if weight.dim() > 1] or weights
        self.weights = WeakTensors(weights[:: len(weights) // _WATCHED + 1])
        self.first = [WeightSample(weight, _SAMPLED) for weight in self.weights.alive()]
        self.latest: list[Tensor | None] = []
        self._earlier: list[list[Tensor | None]] = []
        self._updates = 0

    def after_update(self) -> None:
        """Sample the weights. This is called after the update of each snapshot step."""
        self.latest = self._now()
        self._updates += 1
        if self._updates % _KEEP_EVERY == 0 and len(self._earlier) < _MOST_KEPT:
            self._earlier.append(self.latest)

    def was_reset(self) -> bool | None:
        """Return whether the weights were reset, or None if they cannot show it.

        This waits for their device.
        """
        votes = []
        for at, (now, latest) in enumerate(zip(self._now(), self.latest, strict=False)):
            if now is not None and latest is not None:
                earlier = [kept for samples in self._earlier if (kept := samples[at]) is not None]
                votes.append(_was_reset(now, self.first[at].before, latest, *earlier))
        decided = [vote for vote in votes if vote is not None]
        return all(decided) if decided else None

    def is_at_its_first_scale(self) -> bool:
        """Return whether no weight has grown much since the start.

        Weights that have diverged are unrelated to the earlier ones too, but far larger.
        """
        norms = [
            (first.before.float().norm(), now.float().norm())
            for first, now in zip(self.first, self._now(), strict=True)
            if now is not None
        ]
        return all(now <= _MOST_GROWTH * first for first, now in norms if first)

    def is_unchanged(self) -> bool:
        """Return whether the sampled weights are exactly as they were at first."""
        pairs = zip(self.first, self._now(), strict=True)
        unchanged = (now is not None and torch.equal(first.before, now) for first, now in pairs)
        return bool(self.first) and all(unchanged)

    def is_copy_of(self, other: "ResetProbe") -> bool:
        """Return whether these weights began near the other's latest, as from its checkpoint."""
        if not other.latest or len(other.latest) != len(self.first):
            return False
        for own, latest, first in zip(self.first, other.latest, other.first, strict=True):
            if latest is None or latest.shape != own.before.shape:
                return False
            if not _distance(own.before, latest) < _distance(first.before, latest) / 2:
                return False
        return True

    def _now(self) -> list[Tensor | None]:
        """Return the present values of each sample, or None where its weight is gone."""
        return [
            None if weight is None or not has_values(weight) else sample.after(weight)
            for sample, weight in zip(self.first, self.weights.get(), strict=True)
        ]


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first.cpu().double() - second.cpu().double()).norm())


def _was_reset(*samples: Tensor) -> bool | None:
    """Judge one weight from its samples: the present one, the first, the latest, and any others."""
    now, first, latest, *earlier = (sample.cpu().double() for sample in samples)
    if torch.equal(now, first):
        return None if torch.equal(latest, first) else True
    if not now.isfinite().all():
        return False
    rows = torch.stack([now, first, latest, *earlier])[:, now != 0]  # The rest may be pruned.
    if rows.shape[1] < _FEWEST:
        return None
    correlations = torch.corrcoef(rows)[0, 1:]
    return not (correlations > _RELATED).any()
