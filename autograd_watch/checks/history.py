"""What the checks know of one stream's past. Its size does not grow with the run."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from autograd_watch.checks.context import (
    CrossEntropy,
    GraphSummary,
    LossFormula,
    ParameterGroup,
    ParameterGroups,
    TargetSize,
)
from autograd_watch.checks.excuses import Opponents, Targets, TermWeights
from autograd_watch.checks.growth import first_growth
from autograd_watch.checks.known_lines import KnownLines
from autograd_watch.checks.names import as_declared, module_of
from autograd_watch.checks.silent_tensors import SILENT_BLOCKS, Silence, SilentTensors
from autograd_watch.schema import records
from autograd_watch.schema.evidence import Called, LayersDeclared, TrainedElsewhere
from autograd_watch.schema.records import NOT_READ, Snapshot, Step
from autograd_watch.schema.spikes import BLOCK as BLOCK

E = TypeVar("E")

WINDOW = 200
"""How many of the latest steps are kept."""

_RATE_FINDER_STEPS = 15
_ZERO_BY_DESIGN = 1e-3  # A first loss that is this small beside its gradient is meant to be zero.
_HELD_STILL = 1e-3  # A group's learning rate, as a share of the highest group's.


@dataclass(frozen=True)
class Block:
    """Ten finite updates. The loss and the norm are medians, since one batch's say little."""

    step: int  # The first of them.
    loss: float
    highest_loss: float
    grad_norm: float
    highest_grad_norm: float
    lr: float  # The highest.


class History:
    """One stream's recent steps and latest evidence, and what follows from them.

    An *update* is a step that was finite and was not skipped. Checks only read this object.
    """

    def __init__(self, description: records.Stream) -> None:
        self.description = description
        self.steps: deque[Step] = deque(maxlen=WINDOW)
        self.blocks: deque[Block] = deque(maxlen=WINDOW // BLOCK)
        self.snapshots: dict[str, Snapshot] = {}  # The latest of each kind.
        self.step_count = 0
        self.updates = 0
        self.first: Step | None = None  # The first update, with a loss if any has had one.
        self.first_block: Block | None = None
        self.first_grad_norm = 0.0  # The first that is not zero, as a policy's can be.
        self.peak_lr = 0.0
        self.has_clipped = False
        self.gradients_edited = False  # Whether the latest step's were changed after backward.
        self.most_passes = 0  # The most backward passes that one step has accumulated.
        self.passes_growth = 1.0  # The factor by which the latest step has raised that.
        self.other_streams: set[str] = set()  # Those that step in between this one's steps.
        self.evidence_step = 0  # The step at which the latest evidence was first seen.
        self.cross_entropy: CrossEntropy | None = None  # The first that was seen.
        self.has_input_gradients = False  # Whether backward has reached an input, as in an attack.
        self.silence: Silence | None = None  # If the latest block has found silent tensors.
        self.lines = KnownLines()
        self._evidence: dict[type, Any] = {}
        self._open_block: list[Step] = []
        self._silent_tensors = SilentTensors()
        self._term_weights = TermWeights()
        self._targets = Targets()
        self._trained_elsewhere: set[str] = set()
        self._opponents = Opponents(WINDOW)
        self._formula_changed_at = -WINDOW  # As a count of updates.
        self._has_advantages = False
        self._has_been_negative = False
        self._has_been_positive = False

    # The engine calls these three.

    def add_step(self, step: Step) -> list[Step] | None:
        """Take in a step, and return the steps of the block that it completes, if it does."""
        self.steps.append(step)
        self.step_count += 1
        self.gradients_edited = step.caveat == "gradients-edited"
        self.passes_growth = 1.0
        if step.passes is not None and step.passes > self.most_passes:
            self.passes_growth = step.passes / (self.most_passes or step.passes)
            self.most_passes = step.passes
        if not step.finite or step.skipped:
            return None
        self._add_update(step)
        return self._close_block() if len(self._open_block) == BLOCK else None

    def add_evidence(self, evidence: object, step: int) -> None:
        self.evidence_step = step
        self._evidence[type(evidence)] = evidence
        if isinstance(evidence, (Called, LayersDeclared)):
            self.lines.add(evidence)
        elif isinstance(evidence, GraphSummary):
            self.has_input_gradients |= evidence.input_gradient
        elif isinstance(evidence, CrossEntropy):
            self.cross_entropy = self.cross_entropy or evidence
        elif isinstance(evidence, TargetSize):
            self._targets.add(evidence.size)
        elif isinstance(evidence, TrainedElsewhere):
            self._trained_elsewhere.update(evidence.parameters)
        elif isinstance(evidence, LossFormula):
            lowest, highest = evidence.advantages or (0, 0)
            self._has_advantages |= lowest < 0 < highest
            self._term_weights.add(evidence.weights, self.updates)

    def add_opponent_turn(self, opponent: "History") -> None:
        self._opponents.add_turn(opponent.description.stream, opponent.updates, self.updates)

    # The loss and the gradients.

    def latest(self, kind: type[E]) -> E | None:
        """Return the latest evidence of this type."""
        return self._evidence.get(kind)

    @property
    def first_loss(self) -> float:
        """The loss of the first update, or NaN."""
        return math.nan if self.first is None or self.first.loss is None else self.first.loss

    def recent_loss(self, blocks: int) -> float:
        """Return the mean loss of the last so many blocks."""
        return statistics.fmean(block.loss for block in list(self.blocks)[-blocks:])

    @property
    def loss_weight(self) -> float:
        """What the loss's first term is multiplied by, a loss scale aside. NaN if unknown."""
        formula = self.latest(LossFormula)
        if formula is None or not formula.weights:
            return math.nan
        scale = self.steps[-1].loss_scale if self.steps else None
        return abs(formula.weights[0]) / (scale or 1.0)

    @property
    def all_have_gradients(self) -> bool:
        """Whether the latest block has shown that no tensor is silent."""
        return self._silent_tensors.all_have_gradients

    def snapshots_of_one_step(self, latest: Snapshot) -> tuple[Snapshot, Snapshot] | None:
        """Return an update's statistics of gradients and of weights, if `latest` completes them."""
        gradients = self.snapshots.get("grad")
        if latest.kind != "weight" or gradients is None or gradients.step != latest.step:
            return None
        if not self.steps or self.steps[-1].skipped or not self.steps[-1].finite:
            return None
        return gradients, latest

    def first_to_grow(self, since: int) -> list[str]:
        """Name the tensor whose gradient first grew far beyond its size before that step."""
        growth = first_growth(self.steps, since, len(self.description.names))
        return [] if growth is None else [self.name(next(iter(growth.ratios)))]

    # The model and the optimizer. A tensor is given by its position in `description.names`.

    def name(self, position: int) -> str:
        return self.description.names[position]

    def is_matrix(self, position: int) -> bool:
        """Say whether it is a layer's weights, and not a bias, a gain or one learned token."""
        shape = self.description.shapes[position]
        is_weight = as_declared(self.name(position)).endswith("weight")
        return len(shape) > 1 and (is_weight or sum(size > 1 for size in shape) > 1)

    def output_layer(self) -> tuple[list[str], int]:
        """Return the output layer's name, if that can be told, and the number of classes or 0."""
        classes = self.cross_entropy.classes if self.cross_entropy else None
        positions = reversed(range(len(self.description.names)))
        last = next(filter(self.is_matrix, positions), None)
        if last is None:
            return [], classes or 0
        outputs = max(2, self.description.shapes[last][0])
        classes = classes or outputs
        # With tied weights, the output layer is listed as the embedding, and so is not last.
        is_output_layer = classes in (outputs, 2)
        return [module_of(self.name(last))] if is_output_layer else [], classes

    @property
    def groups(self) -> Sequence[ParameterGroup]:
        """The optimizer's parameter groups."""
        latest = self.latest(ParameterGroups)
        return () if latest is None else latest.groups

    # Sound practices that look like faults.

    def held_still(self, step: Step) -> set[int]:
        """Return the tensors of groups whose learning rate is next to nothing beside another's."""
        rates = [] if step.group_lrs is None else step.group_lrs.tolist()
        held: set[int] = set()
        for group, rate in zip(self.groups, rates, strict=False):
            if rate < _HELD_STILL * max(rates):
                held.update(group.tensors)
        return held

    @property
    def is_policy(self) -> bool:
        """Whether the loss is a surrogate, as in reinforcement learning. Its level says nothing."""
        if self._has_advantages:
            return True
        changes_sign = self._has_been_negative and self._has_been_positive
        if changes_sign and self.latest(LossFormula) is None:
            return True  # It may be one, and its graph is hidden from us.
        return abs(self.first_loss) < _ZERO_BY_DESIGN * min(1.0, self.first_grad_norm)

    @property
    def is_adversarial(self) -> bool:
        """Whether an optimizer with another loss steps often. Then this loss need not fall."""
        return self._opponents.are_active(self.updates)

    @property
    def is_reweighting(self) -> bool:
        """Whether the weights of the loss's terms are changing."""
        return self._term_weights.are_changing

    @property
    def has_moving_targets(self) -> bool:
        """Whether the targets have grown since the start. The loss may then grow with them."""
        return self._targets.have_grown

    @property
    def has_new_formula(self) -> bool:
        """Whether the loss has just gained a term, or become another task's."""
        return self.updates - self._formula_changed_at < BLOCK

    @property
    def is_warming_up(self) -> bool:
        """Whether the learning rate has just risen to a new peak."""
        return len(self.blocks) > 1 and self.blocks[-2].lr < self.blocks[-1].lr == self.peak_lr

    @property
    def is_finding_rate(self) -> bool:
        """Whether the learning rate is growing by a fixed factor, as in a hand-written finder."""
        rates = [step.lr or 0.0 for step in list(self.steps)[-_RATE_FINDER_STEPS:]]
        if len(rates) < _RATE_FINDER_STEPS or min(rates) <= 0:
            return False
        factors = [after / before for before, after in pairwise(rates)]
        return min(factors) > 1.001 and max(factors) - min(factors) < 1e-6

    def _add_update(self, step: Step) -> None:
        self.updates += 1
        self._open_block.append(step)
        if step.loss is not None:
            self._has_been_negative |= step.loss < 0
            self._has_been_positive |= step.loss > 0
        self.has_clipped |= step.grad_norm_clipped is not None
        self.first_grad_norm = self.first_grad_norm or step.grad_norm or 0.0
        if self.first is None or (self.first.loss is None and step.loss is not None):
            self.first = step
        if step.new_formula:
            self._formula_changed_at = self.updates

    def _close_block(self) -> list[Step]:
        steps = self._open_block
        self._open_block = []
        losses = [step.loss for step in steps if step.loss is not None] or [math.nan]
        norms = [step.grad_norm for step in steps if step.grad_norm is not None] or [math.nan]
        block = Block(
            step=steps[0].step,
            loss=statistics.median(losses),
            highest_loss=max(losses),
            grad_norm=statistics.median(norms),
            highest_grad_norm=max(norms),
            lr=max((step.lr for step in steps if step.lr is not None), default=math.nan),
        )
        self.blocks.append(block)
        self.first_block = self.first_block or block
        self.peak_lr = max(self.peak_lr, block.lr)
        self._silent_tensors.add_block(steps, is_usable=not self.gradients_edited)
        self.silence = self._describe_silence() if self._silent_tensors.silent else None
        return steps

    def _describe_silence(self) -> Silence | None:
        highest = self._silent_tensors.highest
        shapes = self.description.shapes
        silent = [at for at in self._silent_tensors.silent if 0 not in shapes[at]]
        silent = [at for at in silent if self.name(at) not in self._trained_elsewhere]
        if not silent:
            return None
        matrices = list(filter(self.is_matrix, silent))
        return Silence(
            steps=SILENT_BLOCKS * BLOCK,
            since=self._silent_since(matrices[-1] if matrices else silent[0]),
            silent=silent,
            matrices=matrices,
            live=[at for at, norm in enumerate(highest) if norm > 0],
            unread=[at for at, norm in enumerate(highest) if norm == NOT_READ],
            is_zero=all(highest[at] == 0 for at in matrices or silent),
        )

    def _silent_since(self, position: int) -> int:
        since = 0
        for step in reversed(self.steps):
            norm = step.norms[position] if position < len(step.norms) else NOT_READ
            if norm > 0 or norm == NOT_READ:
                break
            since = step.step
        return since
