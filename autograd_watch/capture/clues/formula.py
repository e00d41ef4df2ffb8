"""What the last operations before the loss say about it."""

from collections.abc import Iterator, Sequence

from autograd_watch.capture import graph

_NEAR_THE_LOSS = 24
_TELLING = 6  # Operations. Scaling and accumulation can take up the first two.
_SETTLED = 10  # Steps.
_CLASSIFYING = ("log_softmax", "nll_loss", "binary_cross_entropy")
_LAYERS = ("addmm", "mm", "convolution")


class Formula:
    def __init__(self) -> None:
        self._kinds: list[type] = []
        self._held = 0

    def changed(self, tops: Sequence[graph.Node]) -> bool:
        """Whether this loss is made otherwise than those of the last several steps."""
        if not tops:
            return False
        kinds = list(map(type, graph.nearest(tops, _TELLING)))
        held, self._held = self._held, self._held + 1 if kinds == self._kinds else 0
        self._kinds = kinds
        return not self._held and held >= _SETTLED


def clues(tops: Sequence[graph.Node]) -> Iterator[str]:
    """The kinds of `records.Clue` that apply."""
    for node in graph.nearest(tops, _NEAR_THE_LOSS):
        operation = graph.operation(node)
        if operation.startswith(_CLASSIFYING):
            yield "cross-entropy"
        if operation == "log_softmax" and _given(node) == "softmax":
            yield "softmax-twice"
        if operation.startswith("nll_loss") and _given(node) in _LAYERS:
            yield "no-logarithm"


def _given(node: graph.Node) -> str:
    above = graph.parents(node)[0]
    while graph.operation(above) in graph.RESHAPING:
        above = graph.parents(above)[0]
    return graph.operation(above)
