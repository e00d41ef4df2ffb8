"""Defines the keys and paths that autograd_watch uses in MLflow, and makes any name a valid key.

One bad key makes MLflow refuse a whole batch.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

PREFIX = "watch"  # Of the key of each metric and parameter.
JOURNAL_TAG = "watch.journal"
UNTIL_NAN = "_until_nan"  # It ends the key of the copy of a curve whose last value is NaN.
LAST_LOSS_TAG = "watch.last_loss"
BEST_VALIDATION_TAG = "watch.best_validation"
VIEW = "autograd_watch"  # The id of the saved view that an experiment is given.

ARTIFACTS = "autograd_watch"  # The folder of a run's artifacts that holds ours.
# These three are names inside that folder.
REPORT = "report.html"
EARLY_REPORTS = "early_reports"  # Those that are made while the run is still training.
FINDINGS = "findings.json"
# These are whole paths.
INCIDENTS = f"{ARTIFACTS}/incidents"
PLOTS = f"{ARTIFACTS}/plots"
JOURNALS = f"{ARTIFACTS}/journal"

# MLflow also allows "/" and ":". A slash would start a new section in the UI, and a colon is
# refused on Windows.
_REFUSED = re.compile(r"[^\w.\- ]")
_DIGEST_LENGTH = 8


def numbered_copy(path: str, number: int) -> str:
    """Return the path of a file's nth copy, such as "report-2.html".

    Copies are made where a store lets no file be replaced.
    """
    own = PurePosixPath(path)
    return path if number == 1 else str(own.with_stem(f"{own.stem}-{number}"))


def latest_copy(path: str, stored: Iterable[str]) -> str | None:
    """Return the last numbered copy of `path` among the `stored` paths, or None if it has none."""
    paths = set(stored)
    number = 0
    while numbered_copy(path, number + 1) in paths:
        number += 1
    return numbered_copy(path, number) if number else None


class Names:
    """Turns any text into one part of a key, a different one for each text.

    Some databases ignore case, so parts never differ by case alone.
    """

    def __init__(self, longest: int, reserved: tuple[str, ...] = (), *, nested: bool = False):
        """With `nested`, a text such as "val/loss" keeps its slashes."""
        self._nested = nested
        self._longest = longest
        self._given: dict[str, str] = {}
        self._taken = {part.casefold() for part in reserved}

    def __getitem__(self, text: str) -> str:
        if text not in self._given:
            part = next(
                each for each in self._candidates(text) if each.casefold() not in self._taken
            )
            self._taken.add(part.casefold())
            self._given[text] = part
        return self._given[text]

    def _candidates(self, text: str) -> Iterator[str]:
        """Yield the text itself if it is valid, and then cleaned forms with a hash, without end."""
        clean = _REFUSED.sub("_", text).strip(" ")
        parts = text.split("/") if self._nested else [text]
        if all(map(_is_valid, parts)) and len(text) <= self._longest:
            yield text
        room = self._longest - _DIGEST_LENGTH - 1
        for tries in itertools.count():
            seed = f"{text}{tries or ''}".encode(errors="surrogatepass")
            digest = hashlib.sha256(seed).hexdigest()[:_DIGEST_LENGTH]
            yield f"{clean[-room:]}-{digest}"  # The end of a long name tells most about it.


def _is_valid(part: str) -> bool:
    return not _REFUSED.search(part) and part == part.strip(" ") and bool(part.strip("."))
