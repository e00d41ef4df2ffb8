"""Some units have not fired for 50 steps: their rows of the gradient are zero, and so are their
columns in the next layer's. It is a note if half of a layer is dead, a warning if three quarters
are, and an error if all are. Lower the learning rate, check the biases, or use
LeakyReLU or GELU.

```diff
-nn.init.constant_(model[2].bias, -1.0)
+nn.init.zeros_(model[2].bias)
```
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from autograd_watch.checks import (
    ERROR,
    INFO,
    WARNING,
    EvidenceCheck,
    History,
    Inspection,
    Outcome,
    Problem,
    Recovered,
    Silence,
    Step,
    Withdrawn,
    evidence,
    listed,
    module_of,
    modules_of,
)
from autograd_watch.checks.builtin._consequences import NO_LEARNING

_SHARE_TO_WARN = 3 / 4  # Small ReLU networks that learn well can lose two thirds of a layer.


@dataclass(frozen=True)
class Activations:
    """Whether the model uses an activation that is zero over a range. The advice depends on it."""

    journal_name: ClassVar[str] = "has-relu"
    has_relu: bool


@dataclass(frozen=True)
class _Count:
    """How many of one layer's units were dead from a step on."""

    step: int
    rows: evidence.DeadRows

    @property
    def share(self) -> float:
        return self.rows.dead / self.rows.units


class DeadUnits(EvidenceCheck[evidence.DeadRows]):
    """Reports layers in which most units, but not all, are dead."""

    code = "dead-units"
    steps_needed = 50
    explains = NO_LEARNING
    needs_raw_gradients = True
    is_damage = True
    points_at = "layer"

    def __init__(self) -> None:
        self._first: dict[str, _Count] = {}  # These two are by layer.
        self._latest: dict[str, _Count] = {}

    def judge(self, rows: evidence.DeadRows) -> Iterator[Outcome]:
        if not rows.names or rows.names[0].endswith("_orig"):
            return  # Torch's pruning calls a masked weight `weight_orig`.
        layer = module_of(rows.names[0])
        self._latest[layer] = _Count(self.history.evidence_step, rows)
        self._first.setdefault(layer, self._latest[layer])
        where = sorted(self._latest, key=lambda name: -self._latest[name].share)
        first = self._first[where[0]]
        latest = self._latest[where[0]]
        message = (
            f"{first.rows.dead:,} of the {latest.rows.units:,} units of {listed(where[:1])} "
            f"did not fire in {latest.rows.steps} steps."
        )
        if latest.step != first.step:
            message += f" From step {latest.step:,}, it was {latest.rows.dead:,}."
        if len(where) > 1:
            message += f" Over half are dead in {listed(where[1:])} too."
        yield Withdrawn()  # The finding is to have the latest figures.
        yield Problem(
            WARNING if latest.share >= _SHARE_TO_WARN else INFO,
            message,
            _advice(self.history),
            step=first.step,
            where=where,
            numbers={"dead": latest.rows.dead, "units": latest.rows.units},
        )


class DeadLayer(EvidenceCheck[Activations]):
    """Reports a layer in which every unit is dead, so that it has no gradient at all."""

    code = "dead-units"
    steps_needed = 50
    explains = NO_LEARNING
    is_damage = True
    needs_values = True
    walks_whole_graph = True
    points_at = "layer"

    def observe(self, inspection: Inspection) -> Activations:
        return Activations(has_relu=bool(inspection.ops("relu", "hardtanh", "threshold")))

    def judge(self, activations: Activations) -> None:
        """`_advice` takes the latest from the history."""

    def judge_block(self, steps: list[Step]) -> Outcome | None:
        history = self.history
        silence = history.silence
        if silence is None or not is_dead_layer(silence, history):
            return (
                Recovered("They were back", steps[0].step) if history.all_have_gradients else None
            )
        layer, reader = (module_of(history.name(at)) for at in silence.matrices[-2:])
        message = f"no unit of {listed([layer])} has fired in {silence.steps} steps: "
        message += f"{listed([reader])} is given only zeros"
        if any(at < silence.matrices[-2] and history.is_matrix(at) for at in silence.live):
            message += ". Earlier layers still get a gradient by another path."
        else:
            message += ", and the layers before it get no gradient."
        return Problem(ERROR, message, _advice(history), step=silence.since, where=[layer])


def is_dead_layer(silence: Silence, history: History) -> bool:
    """A zero gradient for a weight, beside a live one for its bias, means an input of zeros."""
    if not silence.is_zero or len(silence.matrices) < 2:
        return False
    live_modules = modules_of([history.name(at) for at in silence.live])
    return module_of(history.name(silence.matrices[-1])) in live_modules


def _advice(history: History) -> str:
    activations = history.latest(Activations)
    if activations is None or activations.has_relu:
        return (
            "Lower the learning rate, check the biases and input scale, or use LeakyReLU or GELU."
        )
    return "Lower the learning rate, and check the biases and input scale."
