"""Appends records to a journal."""

import os
from pathlib import Path

from autograd_watch.descriptors import Descriptor
from autograd_watch.journal import format
from autograd_watch.records import Record

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


def make_folder(root: Path, name: str) -> Path:
    """A new journal's folder, which git ignores."""
    new_root = not root.exists()
    journal = root / name
    journal.mkdir(parents=True)
    # A folder that was there already may be the user's own project.
    ((root if new_root else journal) / ".gitignore").write_text("*\n")
    return journal


class Writer:
    """Each record is handed to the operating system at once, so a killed job loses none.

    A writer always begins a new segment, and so never appends to a torn one.
    """

    def __init__(self, journal: Path) -> None:
        self.journal = journal
        self._file: Descriptor | None = None
        self._size = 0
        self.number = -1  # Of the latest segment.

    @property
    def between_segments(self) -> bool:
        return self._file is None or self._size >= format.SEGMENT_BYTES

    def write(self, *records: Record) -> None:
        self.append(b"".join(map(format.encode, records)))

    def append(self, data: bytes) -> None:
        """Whole frames."""
        if self._size >= format.SEGMENT_BYTES or not (self._file and self._file.is_ours()):
            self.close()
        if self._file is None:
            existing = format.segments(self.journal)
            self.number = max(self.number, int(existing[-1].stem) if existing else -1) + 1
            path = format.segment_path(self.journal, self.number)
            self._file = Descriptor(os.open(path, _CREATE, 0o666))
            data = format.HEADER.pack(format.MAGIC, format.VERSION) + data
        self._size += len(data)
        try:
            while data:
                data = data[os.write(self._file.number, data) :]
        finally:
            if data:  # A full disk or Ctrl-C may have left half a frame.
                self.close()

    def close(self) -> None:
        file, self._file, self._size = self._file, None, 0
        if file is not None:
            file.close()
