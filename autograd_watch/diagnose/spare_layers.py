"""Layers that a healthy model carries without using them, told by structure and not by name."""

import re
from collections import defaultdict
from collections.abc import Sequence

from autograd_watch.diagnose.history import History
from autograd_watch.records import Clue, Snapshot

_NUMBER = re.compile(r"\d+")
# The only evidence where the graph was not seen, as in a journal of the first release.
_USUAL_NAMES = re.compile(
    r"expert|head|task|adapter|branch|tower|aux|pooler|cross|coder_layer\.|lora_a", re.I
)


def without_numbers(name: str) -> str:
    return _NUMBER.sub("", name)


class SpareLayers:
    """One stream's idle alternatives, such as experts and heads, and its copied templates."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._depths: dict[str, int] = {}
        self._initial: dict[int, tuple[float, float]] = {}  # Each weight's first norm and mean.

    def clue(self, clue: Clue) -> None:
        if clue.kind == "depths":
            self._depths = dict(zip(clue.names, clue.facts["depths"], strict=False))

    def snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.kind == "weight" and not self._initial:
            figures = zip(snapshot.columns["norm"], snapshot.columns["mean"], strict=True)
            self._initial = dict(zip(snapshot.tensors.tolist(), figures, strict=True))

    def among(self, silent: Sequence[int], live: Sequence[int]) -> set[int]:
        """Both are positions: of the matrices with no gradient, and of the tensors with one."""
        name = self._history.name
        if not self._depths:
            return {at for at in silent if _USUAL_NAMES.search(name(at))}
        siblings: dict[str, list[int]] = defaultdict(list)
        for at in live:
            for pattern in _patterns(name(at)) if name(at) in self._depths else ():
                siblings[pattern].append(self._depths[name(at)])
        spare = self._templates(silent, live)
        for at in silent:
            families = [siblings[pattern] for pattern in _patterns(name(at)) if siblings[pattern]]
            if families and _are_alternatives(families, first=at < live[0]):
                spare.add(at)
        return spare

    def _templates(self, silent: Sequence[int], live: Sequence[int]) -> set[int]:
        """A module is one if a live module elsewhere has its matrices: several, or their values."""
        about = self._history.description
        found: set[int] = set()
        modules: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)
        for at in filter(self._history.is_matrix, range(len(about.names))):
            parts = about.names[at].split(".")
            for cut in range(1, len(parts)):
                modules[".".join(parts[:cut])][".".join(parts[cut:]), str(about.shapes[at])] = at
        idle = {name: own for name, own in modules.items() if set(own.values()) <= set(silent)}
        alive = set(live)
        for name, own in idle.items():
            for other, theirs in modules.items():
                alike = theirs.keys() == own.keys() and alive.issuperset(theirs.values())
                if alike and without_numbers(other) != without_numbers(name):
                    values = [
                        (self._initial.get(own[k]), self._initial.get(theirs[k])) for k in own
                    ]
                    if len(own) > 2 or all(a is not None and a == b for a, b in values):
                        found.update(own.values())
        return found


def _patterns(name: str) -> list[str]:
    """The name with each of its numbers in turn left open."""
    return [f"{name[: at.start()]}*{name[at.end() :]}" for at in _NUMBER.finditer(name)]


def _are_alternatives(families: Sequence[Sequence[int]], *, first: bool) -> bool:
    """From the depths of a layer's live siblings. With only one sibling, its place decides."""
    if any(len(depths) > 1 for depths in families):
        return any(len(depths) > len(set(depths)) for depths in families)
    return not first
