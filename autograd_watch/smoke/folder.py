"""The temporary folder through which a smoke test's processes report to whoever judges them."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SmokeFolder:
    """Holds the journals, the steps that each check needs, and whether training was stopped."""

    path: Path

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator["SmokeFolder"]:
        """Yield a new folder that only its owner can read, and remove it afterwards."""
        prefix = "autograd-watch-check-"
        with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as path:
            yield cls(Path(path).absolute())

    @property
    def journals(self) -> Path:
        return self.path / "journals"

    def mark_stopped(self) -> None:
        """Note that we have stopped the training, and that its journal is complete."""
        with contextlib.suppress(FileNotFoundError):  # The folder has been judged and removed.
            (self.path / "stopped").touch()

    def is_stopped(self) -> bool:
        """Return whether we have stopped the training, or the whole smoke test is over."""
        return (self.path / "stopped").exists() or not self.path.exists()

    def add_steps_needed(self, by_code: Mapping[str, int]) -> None:
        """Store the steps that checks need. Only the training process knows the user's checks."""
        unfinished = self.path / f"{os.getpid()}.unfinished"
        with contextlib.suppress(FileNotFoundError):  # A late worker: the verdict has been given.
            unfinished.write_text(json.dumps(self.steps_needed() | dict(by_code)), encoding="ascii")
            unfinished.replace(unfinished.with_suffix(".json"))

    def steps_needed(self) -> dict[str, int]:
        """Return what every process has given to `add_steps_needed`."""
        by_code: dict[str, int] = {}
        for file in self.path.glob("*.json"):
            by_code |= json.loads(file.read_text(encoding="ascii"))
        return by_code
