"""The types of record that the training process writes to a journal, and everything else reads.

A stream is the series of steps that update one model's parameters. A record refers to a tensor by
its position in the stream's `names`. The fields' names are part of the journal's format, and
`journal/validation.py` reads their annotations as text.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from autograd_watch.schema.source import SourceLine

if TYPE_CHECKING:  # This module is loaded before the script has imported numpy.
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.floating[Any]]
    Ints = NDArray[np.integer[Any]]
else:
    Floats = Ints = Any

Setting = bool | int | float | str

TEXT_DIGEST = "text#"
"""Begins a `Setting` that is stored as a digest, since its text might be a secret."""

UNKNOWN = "UNKNOWN"
"""The status of a run that has ended, if we cannot tell whether it ended well."""

NO_GRADIENT = -1.0
"""In `Step.norms`: the tensor is trainable, and had no gradient."""

NOT_READ = -2.0
"""In `Step.norms`: the tensor is frozen or in another optimizer, or the step could not be read."""

MOST_STEPS_IN_A_BLOCK = 128
"""How many quick steps may be written and judged together."""

_MAIN_STREAM_RATIO = 10  # The main stream is at most this many times smaller than the largest.

UP_TO = "at or before"
"""As `Origin.relation`: some tensors were not read, so the origin may lie earlier."""

IGNORED_LABELS = "ignored labels"
"""As `Origin.tensor`: the loss is a mean over no labels."""


@dataclass(frozen=True)
class Destination:
    """Where a journal is to be delivered."""

    tracking_uri: str
    run_id: str | None = None  # The user's own MLflow run. Without one, a run is created.
    experiment: str | None = None
    experiment_id: str | None = None
    run_name: str | None = None
    workspace: str | None = None  # Only for a server that has several workspaces.

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Destination:
        """Return a stored destination, without any fields that a later release added."""
        known = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in stored.items() if name in known})


@dataclass(frozen=True)
class Start:
    """The first record of a journal."""

    journal: str
    time: float
    destination: dict[str, Any]
    options: dict[str, Any]
    source: str
    folder: str
    user: str
    host: str
    pid: int
    versions: dict[str, str]
    continues: str | None = None  # After a restart: the first journal of its run.
    started_from: str | None = None  # The journal of another run, whose checkpoint it began with.
    # Empty for a script's file. Otherwise a digest of which notebook or command it is, if known.
    program: str | None = None
    boot_id: str | None = None  # With `pid_namespace`, it says where `pid` is valid.
    pid_namespace: int | None = None
    system_metrics: bool = False  # Whether the script has MLflow log system metrics.
    # Whether the run follows a series of short trials, and so has fewer snapshots and no card.
    brief: bool = False
    stores_findings: bool = False  # Whether `Findings` records follow. Older journals have none.
    name: str | None = None  # The run's name, if the framework was given one.
    # The checks of its training. By code: how many steps each needs, and what else it needs.
    checks: dict[str, Any] = field(default_factory=dict)
    # Never stored. `Reader` sets it to the first destination, if the run has moved since.
    moved_from: dict[str, Any] | None = None

    @property
    def target(self) -> Destination:
        return Destination.of(self.destination)


@dataclass(frozen=True)
class Stream:
    """The description of a stream, written again when it changes. Names keep their positions."""

    stream: str
    model: str
    optimizer: str
    settings: dict[str, str]
    names: list[str]
    shapes: list[list[int]]
    dtypes: list[str]
    peers: int = 1  # How many streams the run is expected to have.
    first: bool = True  # Whether it is the first stream of its MLflow run, over all journals.
    activations: list[str] = field(default_factory=list)  # Names of modules' outputs.
    # If any tensor is split over ranks, for each: which piece this rank holds, and of how many.
    pieces: list[list[int]] = field(default_factory=list)
    label: str = ""  # A fuller name to show, if any. Metric keys always use `stream`.
    separator: str = "."  # Between the parts of a name. Keras has "/".
    # If other ranks hold other parts of the model, as in a pipeline: which this is, of how many.
    stage: list[int] = field(default_factory=list)

    @property
    def shown_as(self) -> str:
        return self.label or self.stream

    @property
    def size(self) -> int:
        """The number of elements in all of the stream's tensors."""
        return sum(map(math.prod, self.shapes))


def main_stream(streams: Sequence[Stream]) -> int:
    """Return the index of the first stream that is not tiny, as a learned temperature's is."""
    largest = max((stream.size for stream in streams), default=0)
    for at, stream in enumerate(streams):
        if _MAIN_STREAM_RATIO * stream.size >= largest:
            return at
    return 0


@dataclass(frozen=True, eq=False)
class Step:
    """The loss, learning rate and gradient norms of one optimizer step."""

    stream: str
    step: int
    time: float
    # One for each of the stream's tensors: its gradient's norm, NaN if it holds a NaN or an Inf.
    norms: Floats
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    grad_norm_clipped: float | None = None
    loss_scale: float | None = None
    finite: bool = True
    skipped: bool = False
    stopped: bool = False  # It was skipped because `stop_on` ended the training here.
    caveat: str | None = None  # The name of the notice that says why a figure is absent or partial.
    leftovers: int = 0  # How many tensors began the step with the previous step's gradient.
    first_leftover: int = 0  # The position of one of them.
    # Misplaced clipping: "scaled" came before unscaling, and "idle" clipped no gradient in use.
    clipping: str | None = None
    new_formula: bool = False  # Whether other operations than before have computed the loss.
    # Like `norms`, after clipping. Only ranks with sharded tensors have them, for merging.
    clipped_norms: Floats | None = None
    passes: int | None = None  # How many backward passes the loss covers.
    group_lrs: Floats | None = None  # Each parameter group's rate, if there are several.
    last_loss: float | None = None  # The last loss of a closure that was called several times.
    data_wait: float | None = None  # Seconds spent waiting for a DataLoader since the last step.
    samples: int | None = None  # In the step's batches, over all ranks.

    @property
    def tensors_with_gradient(self) -> int:
        return int((~(self.norms < 0)).sum())

    @property
    def highest_lr(self) -> float | None:
        """The highest learning rate of any parameter group."""
        return self.lr if self.group_lrs is None else float(self.group_lrs.max())


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Statistics and histograms of one kind of tensor at one step. A row is a tensor."""

    stream: str
    step: int
    time: float
    kind: str
    tensors: Ints  # Each row's position in `columns.row_names`.
    offsets: Ints  # Row i owns `bins` and `counts` from offsets[i] to offsets[i + 1].
    bins: Ints
    counts: Ints
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)

    def by_position(self, column: str) -> dict[int, Any]:
        """Return one statistic of each tensor, by its position in `columns.row_names`."""
        return dict(zip(self.tensors.tolist(), self.columns[column].tolist(), strict=True))

    def histogram(self, row: int) -> tuple[Ints, Ints]:
        """Return one row's occupied bins, and the count in each."""
        span = slice(self.offsets[row], self.offsets[row + 1])
        return self.bins[span], self.counts[span]


@dataclass(frozen=True)
class Origin:
    """Where a NaN or Inf began. It comes just before the `Step` that showed it."""

    stream: str
    step: int
    phase: str  # input, weights, forward, backward or update
    value: str = "NaN or Inf"
    observed: bool = False  # Otherwise it is inferred.
    operation: str | None = None
    where: list[str] = field(default_factory=list)
    relation: str = "in"  # The operation is "in", "after", "before" or `UP_TO` those layers.
    tensor: str | None = None  # The tensor that `shape`, `count` and `indices` describe.
    shape: list[int] = field(default_factory=list)
    count: int = 0
    indices: list[list[int]] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)  # Where it began, if not on all of them.
    source: SourceLine | None = None  # Of the operation, where that is sure.
    dtype: str | None = None  # Of the result, for an operation of the forward pass.


@dataclass(frozen=True)
class Clue:
    """Evidence for the checks. `kind` names its dataclass, and `facts` holds the fields."""

    stream: str
    step: int  # The first step at which it was seen.
    kind: str
    names: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    source: SourceLine | None = None  # The line that it points to.


@dataclass(frozen=True)
class Findings:
    """All that the checks have found about the training so far. It replaces earlier ones."""

    findings: list[dict[str, Any]]  # The fields of each `Finding`.
    # Each sudden fault, even one that is another's consequence, with the step it was `found_at`.
    sudden: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Repeats:
    """New counts for those of the latest `Findings` that have happened again by this step."""

    step: int
    counts: list[list[Any]]  # A finding's stream, code and step, then its count and last step.


@dataclass(frozen=True)
class Batch:
    """Identifies the training data of a step that stood out. It follows that `Step`."""

    stream: str
    step: int
    epoch: int
    position: int  # In the epoch, from 0.
    micro_batch: int | None = None  # The one to blame, if the step had several.
    batches: int = 1  # How many batches are under suspicion, from `position` on.
    indices: list[int] | None = None  # In the loader's dataset.
    sample: int | None = None  # The sample to blame, if one stands out.
    in_order: bool = True  # If False, a collate function may have reordered the samples.
    rank: int | None = None


@dataclass(frozen=True)
class KeptStep:
    """Says how to replay a run's first bad step, or why it was not kept. It follows that `Step`."""

    stream: str
    step: int
    command: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Epoch:
    """A framework's own metrics, at the step that they follow."""

    stream: str
    step: int
    time: float
    epoch: float
    metrics: dict[str, float]
    source: str = "framework"


@dataclass(frozen=True)
class Logged:
    """Numbers that the script or its framework has computed, such as a validation loss."""

    stream: str
    step: int
    time: float
    metrics: dict[str, float]
    source: str = "framework"  # Or log, variable, tensorboard, wandb or mlflow.


@dataclass(frozen=True)
class LossTerms:
    """The terms of a step's loss, whose weights times their values add up to it."""

    stream: str
    step: int
    time: float
    names: list[str]
    weights: list[float]
    values: list[float]
    rounding: float = 0.0  # The share of the terms' size by which their sum may be off.


@dataclass(frozen=True)
class Settings:
    """The script's arguments and configuration, and the version of its code."""

    values: dict[str, Setting]


@dataclass(frozen=True)
class Trial:
    """The trial of a sweep that this run is. It is written again when the trial ends."""

    study: str
    number: int
    params: dict[str, str]
    state: str = "running"  # Or complete, pruned or failed.


@dataclass(frozen=True)
class Notice:
    """A warning that was given on stderr."""

    name: str
    message: str


@dataclass(frozen=True)
class Memory:
    """The memory that the training process uses, in bytes. It is written from time to time."""

    step: int
    host: int  # Resident memory.
    device: int | None = None  # The accelerator's memory that tensors occupy.


@dataclass(frozen=True)
class Stall:
    """A report that no step has been made for too long. The next `Step` ends the stall."""

    time: float
    seconds: float
    frames: list[str]  # The training thread's stack, the outermost frame first.
    inside: str = ""  # The library's function in which that thread is.
    # Ranks that have begun fewer collectives than the others, and where the first of them is.
    behind: list[int] = field(default_factory=list)
    behind_at: str = ""
    silent: list[int] = field(default_factory=list)  # Ranks that did not answer.
    source: SourceLine | None = None  # The innermost of `frames`.


@dataclass(frozen=True)
class Gap:
    """Steps that could not be written, and what the training process found in spite of that."""

    steps: int
    last_step: int
    findings: list[dict[str, Any]]
    is_over: bool = False  # Whether the journal could be written again after them.


@dataclass(frozen=True)
class Exit:
    """Why a process stopped training, if it did not simply finish. Each rank can have one."""

    time: float
    status: str  # FAILED, KILLED or UNKNOWN
    exception: str | None = None  # The name of its class.
    message: str = ""
    frames: list[str] = field(default_factory=list)  # The script's frames, the outermost first.
    signal: str | None = None
    code: int | None = None  # The exit status.
    rank: int | None = None
    source: SourceLine | None = None  # The innermost of `frames`.


@dataclass(frozen=True)
class End:
    """The last record of a journal, unless training comes back to it."""

    time: float
    status: str  # FINISHED, FAILED, KILLED or UNKNOWN
    lost_steps: int = 0  # A lower bound on the steps that were made and not recorded.


@dataclass(frozen=True)
class Resume:
    """Cancels the `End` before it, because training came back or the ending is being corrected."""

    time: float


@dataclass(frozen=True)
class Segment:
    """Opens each of a journal's files but the first, to reveal a truncation of the one before."""

    previous_bytes: int


@dataclass(frozen=True)
class Share:
    """Opens one rank's records of one step, before they are merged with the other ranks'."""

    rank: int
    ranks: int
    model: str  # A digest of the stream's tensors.
    clock: int  # How many collectives the job had begun, which all its ranks agree on.
    index: int  # How many steps of that model this process had made at that count.


Record = (
    Start
    | Stream
    | Step
    | Snapshot
    | Origin
    | Clue
    | Findings
    | Repeats
    | Batch
    | KeptStep
    | Epoch
    | Logged
    | LossTerms
    | Settings
    | Trial
    | Notice
    | Memory
    | Stall
    | Gap
    | Exit
    | End
    | Resume
    | Segment
    | Share
)

RECORD_TYPES: dict[str, type[Record]] = {
    "Start": Start,
    "Stream": Stream,
    "Step": Step,
    "Snapshot": Snapshot,
    "Origin": Origin,
    "Clue": Clue,
    "Findings": Findings,
    "Repeats": Repeats,
    "Batch": Batch,
    "KeptStep": KeptStep,
    "Epoch": Epoch,
    "Logged": Logged,
    "LossTerms": LossTerms,
    "Settings": Settings,
    "Trial": Trial,
    "Notice": Notice,
    "Memory": Memory,
    "Stall": Stall,
    "Gap": Gap,
    "Exit": Exit,
    "End": End,
    "Resume": Resume,
    "Segment": Segment,
    "Share": Share,
}
"""Each record's class by its name in a journal, which must outlast any renaming of the class."""
