"""Layers that a healthy model carries without using them, told by structure and not by name."""

import re
from collections import defaultdict
from collections.abc import Sequence

from autograd_watch.diagnose.history import History
from autograd_watch.records import Clue, Snapshot

_NUMBER = re.compile(r"\d+")
# The only evidence where the graph was not seen, as in a compiled model or an older journal.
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
        siblings: dict[str, list[str]] = defaultdict(list)
        for at in live:
            for pattern in _patterns(name(at)):
                siblings[pattern].append(name(at))
        spare = self._templates(set(silent), set(live))
        for at in silent:
            families = [siblings[pattern] for pattern in _patterns(name(at)) if siblings[pattern]]
            depths = [[self._depths[n] for n in family if n in self._depths] for family in families]
            if not self._depths or not all(depths):
                excused = bool(_USUAL_NAMES.search(name(at)))
            else:
                excused = bool(depths) and _are_alternatives(depths, first=at < live[0])
            if excused:
                spare.add(at)
        return spare

    def _templates(self, silent: set[int], live: set[int]) -> set[int]:
        """A module is one if a live module elsewhere has its matrices: several, or their values."""
        about = self._history.description
        modules: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)
        for at in filter(self._history.is_matrix, range(len(about.names))):
            parts = about.names[at].split(".")
            for cut in range(1, len(parts)):
                modules[".".join(parts[:cut])][".".join(parts[cut:]), str(about.shapes[at])] = at

        def likeness(own: dict[tuple[str, str], int]) -> tuple[object, ...]:
            values = [] if len(own) > 2 else [self._initial.get(at, at) for at in own.values()]
            return *own, *values

        copies: dict[tuple[object, ...], set[str]] = defaultdict(set)
        for name, own in modules.items():
            if live.issuperset(own.values()):
                copies[likeness(own)].add(without_numbers(name))
        return {
            at
            for name, own in modules.items()
            if silent.issuperset(own.values()) and copies[likeness(own)] - {without_numbers(name)}
            for at in own.values()
        }


def _patterns(name: str) -> list[str]:
    """The name with each of its numbers in turn left open."""
    return [f"{name[: at.start()]}*{name[at.end() :]}" for at in _NUMBER.finditer(name)]


def _are_alternatives(families: Sequence[Sequence[int]], *, first: bool) -> bool:
    """From the depths of a layer's live siblings. With only one sibling, its place decides."""
    if any(len(depths) > 1 for depths in families):
        return any(len(depths) > len(set(depths)) for depths in families)
    return not first
