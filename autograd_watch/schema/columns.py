"""The tables that define the kinds of snapshot, and the statistics (columns) of each.

A snapshot has a histogram and a row of statistics for each tensor of one kind, at one step.
Measuring, the journal, the merging of ranks, `Recording`, the CSV and the report all follow these
tables.

To add a statistic that follows from the histogram, add a `Column` with `derive`. Earlier journals
then get it too. One that needs a new sum has `merge`, and is NaN in earlier journals. That sum must
be computed in `torch_scan.py`, `cpu_numba.py`, `cpu_stats.py`, `cuda_blocks.py` and `describe.cu`,
all in `measure/backends`, and `stats.assemble` puts it into the row.

To add a kind of snapshot, add a `SnapshotKind`, and put the result of `measuring.describe` into
`StepData.snapshots`. `tests/journal/test_columns.py` adds one of each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autograd_watch.schema import bins
from autograd_watch.schema.records import Ints, Snapshot, Stream

Derivation = Callable[[Ints, Ints, Mapping[str, Any]], float]
"""Computes a statistic from a tensor's occupied bins, their counts, and its other statistics."""


@dataclass(frozen=True)
class Column:
    """One statistic that a snapshot holds for each tensor.

    A column with neither `merge` nor `derive` needs arithmetic of its own in `journal/pooling.py`.
    Until it has that, it is NaN for a tensor that is sharded over ranks.
    """

    name: str
    doc: str
    merge: np.ufunc | None = None  # Combines the shards' values into the whole tensor's.
    derive: Derivation | None = None  # Computes the value, if it follows from the histogram.
    essential: bool = False  # A snapshot without it is damaged, and not merely older.


@dataclass(frozen=True)
class SnapshotKind:
    """A kind of `records.Snapshot`, such as gradients or weights, with its statistics."""

    name: str
    title: str
    columns: tuple[Column, ...]
    # Whether its rows are the parameters, and so are sharded as those are. If not, they are the
    # outputs of modules.
    of_parameters: bool = True

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]


def _median(occupied: Ints, counts: Ints, row: Mapping[str, Any]) -> float:
    return bins.median(occupied, counts, row["min"], row["max"])


def _zeros(occupied: Ints, counts: Ints, row: Mapping[str, Any]) -> int:
    """Return the count in bin 0, which holds the exact zeros."""
    at = occupied.searchsorted(0)
    return int(counts[at]) if at < len(occupied) and occupied[at] == 0 else 0


COLUMNS = (
    Column("numel", "Elements, finite or not. A complex one counts twice.", np.add, essential=True),
    Column("norm", "L2 norm of the finite values; NaN if all are NaN or Inf."),
    Column("mean", "Mean of the finite values."),
    Column("std", "Population standard deviation of the finite values."),
    Column("min", "Smallest finite value.", np.fmin),
    Column("max", "Largest finite value.", np.fmax),
    Column("median", "Lower median of the finite values, to within a bin.", derive=_median),
    Column("zeros", "Elements that are exactly zero.", derive=_zeros),
    Column("nans", "Elements that are NaN.", np.add, essential=True),
    Column("infs", "Elements that are infinite.", np.add, essential=True),
)
UPDATE_COLUMNS = (
    Column("update_norm", "L2 norm of the step's change to the weights."),
    Column("update_ratio", "That change, relative to the weights' norm before it."),
    Column("unchanged", "Share of the weights that the step left exactly as they were."),
)
UNIT_COLUMNS = (
    Column("dead", "Share of the units that were zero for every sample. NaN for a single sample."),
    Column("saturated", "Share of a sigmoid's or tanh's outputs that lie in its flat ends."),
    Column("hidden", "1 if a module with parameters ran after this one, else 0."),
)

SNAPSHOT_KINDS = {
    kind.name: kind
    for kind in (
        SnapshotKind("grad", "Gradient", COLUMNS),
        SnapshotKind("weight", "Weight", COLUMNS + UPDATE_COLUMNS),
        SnapshotKind("activation", "Activation", COLUMNS + UNIT_COLUMNS, of_parameters=False),
    )
}
"""The kinds by name, in the order in which their snapshots follow a step in the journal."""


def row_names(stream: Stream, kind: str) -> list[str]:
    """Return the names that `Snapshot.tensors` indexes, in a snapshot of this kind."""
    of_outputs = kind in SNAPSHOT_KINDS and not SNAPSHOT_KINDS[kind].of_parameters
    return stream.activations if of_outputs else stream.names


def completed(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with every column of its kind.

    A snapshot lacks some if an earlier release wrote it, or if it was merged from shards. A
    missing column is derived from the histogram where possible, and is otherwise NaN.
    """
    kind = SNAPSHOT_KINDS.get(snapshot.kind)
    if kind is None:
        return snapshot
    missing = [column for column in kind.columns if column.name not in snapshot.columns]
    if not missing:
        return snapshot
    row_count = len(snapshot.tensors)
    columns = dict(snapshot.columns)
    for column in missing:
        columns[column.name] = np.full(row_count, np.nan)
    for column in missing:
        if column.derive is None:
            continue
        derived = []
        for row in range(row_count):
            statistics = {name: values[row] for name, values in columns.items()}
            derived.append(column.derive(*snapshot.histogram(row), statistics))
        columns[column.name] = np.array(derived)
    return replace(snapshot, columns=columns)
