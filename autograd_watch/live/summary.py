"""The closing line about a run."""

from collections.abc import Iterable

from autograd_watch import records
from autograd_watch.console import count


class Summary:
    def __init__(self) -> None:
        self._steps = self._nonfinite = self._skipped = self._snapshots = 0
        self._tensors: dict[str, int] = {}
        self._first: records.Step | None = None  # These two are the first stream's updates.
        self._last: records.Step | None = None

    def add(self, found: Iterable[records.Record]) -> None:
        for record in found:
            self._add(record)

    def _add(self, record: records.Record) -> None:
        if isinstance(record, records.Step):
            self._steps += 1
            self._skipped += record.skipped
            self._nonfinite += not (record.finite or record.skipped)
            if not record.skipped and record.stream == next(iter(self._tensors), None):
                self._first, self._last = self._first or record, record
        elif isinstance(record, records.Snapshot):
            self._snapshots += record.kind == "grad"
        elif isinstance(record, records.Stream):
            self._tensors[record.stream] = len(record.names)

    def __str__(self) -> str:
        text = count(self._steps, "step")
        if len(self._tensors) > 1:
            text += f" in {len(self._tensors)} streams"
        if self._skipped:
            text += f", {self._skipped:,} skipped"
        if self._nonfinite:
            text += f", {self._nonfinite:,} with NaN or Inf"
        tensors = count(sum(self._tensors.values()), "tensor")
        parts = [text, f"{count(self._snapshots, 'snapshot')} of {tensors}"]
        for label, name in (("loss", "loss"), ("gradient norm", "grad_norm")):
            first, last = getattr(self._first, name, None), getattr(self._last, name, None)
            if first is not None and last is not None:
                parts.append(f"{label} {first:.4g} -> {last:.4g}")
        return "; ".join(parts) + "."
