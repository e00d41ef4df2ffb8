"""Whatever updates parameters, and the state of its gradients between two updates."""

import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from autograd_watch.capture import graph, shards
from autograd_watch.capture.clues.finder import Finder
from autograd_watch.capture.clues.formula import Formula
from autograd_watch.capture.clues.leftovers import Leftovers, Marks
from autograd_watch.capture.group import several_ranks
from autograd_watch.capture.losses import Loss, Window
from autograd_watch.capture.origins.tracer import Tracer
from autograd_watch.capture.readable import flattened, readable, sharded
from autograd_watch.capture.reading import Number, Reading
from autograd_watch.capture.references import TensorRef
from autograd_watch.measure import values
from autograd_watch.measure.transit import unsynced

if TYPE_CHECKING:
    from autograd_watch.capture.streams import Stream

tick = itertools.count(1).__next__
"""Orders events: whether an optimizer was built before or after another one's last step."""

Owned = Callable[[], Collection[int]]
"""Gives the ids of the parameters of every live optimizer."""


class Updater:
    """Holds its parameters weakly, so that a finished model is freed."""

    kind = ""

    def __init__(self, born: int, owned: Owned) -> None:
        self.born = born
        self.thread: threading.Thread | None = None  # The one that is training these parameters.
        self.stream: Stream | None = None
        self.window = Window()
        self.unscaled = False
        self.compiled = False  # Its step, clipping or unscaling has been inside a compiled graph.
        self.clipping: str | None = None  # As in `records.Step`.
        self.tracer, self.finder = Tracer(), Finder(owned)
        self.formula, self._leftovers = Formula(), Leftovers()
        self._usual_passes = 1
        self._marks: Marks = []
        self._look = False
        self._unclipped: tuple[Reading, TensorRef] | None = None

    def parameters(self) -> list[Tensor]:
        raise NotImplementedError

    def tensors(self) -> list[Tensor]:
        """The parameters as the model has them, which FSDP1's flat ones are not."""
        parameters = self.parameters()
        flat = parameters and flattened(parameters[0])
        return shards.unflattened(parameters) if flat else parameters

    def sharded(self) -> bool:
        return several_ranks() and any(map(sharded, self.parameters()))

    def lr(self) -> Number | None:
        return None

    def settings(self) -> dict[str, str]:
        return {}

    def marks(self) -> Marks:
        """Changes whenever a gradient is replaced or added to. It reads no values."""
        parameters = self.parameters()
        try:
            return [None if (g := p.grad) is None else (id(g), g._version) for p in parameters]
        except RuntimeError:  # An inference tensor has no version.
            return [None if (g := p.grad) is None else (id(g), _version(g)) for p in parameters]

    def versions(self) -> list[int]:
        """Changes when the weights do, unless by a fused kernel or through `.data`."""
        return list(map(_version, self.parameters()))

    def before_backward(self) -> Marks:
        """Forget losses whose gradients have been thrown away since."""
        marks = self.marks()
        if self.window.passes and (self._look or marks != self._marks) and self._all_zero():
            self.reset()
        self.window.tops = []
        if not self.window.passes:
            self.window.leftovers = self._leftovers.before_backward(self.parameters, marks)
        return marks

    def reached(self, loss: Loss, marks: Marks, tops: list[graph.Node], *, shared: bool) -> None:
        self.window.add(loss)
        # A spent graph can still hold memory, so it is not kept over the next forward pass.
        if self.window.passes >= self._usual_passes:
            self.window.tops = tops
        # `grad.data.zero_()` leaves no mark, so we look at the values too. On an accelerator
        # that is a sync, and is only done where another optimizer's loss may have got in.
        parameters = self.parameters()
        if parameters and (not parameters[0].is_cpu or unsynced(parameters[0])):
            self._look = shared
        else:  # Gradients that are zero to begin with matter only if another pass is coming.
            last = self.stream is not None and self.window.passes == self._usual_passes
            self._look = (last and not shared) or not self._all_zero()
        self._marks = marks
        self._unclipped, self.unscaled = None, False

    def stepped(self) -> None:
        self._usual_passes, self.clipping = self.window.passes, None
        if self._leftovers.wanted:
            self._leftovers.after_step(self.marks())
        self.reset()

    def reset(self) -> None:
        self.window = Window()
        self._unclipped, self.unscaled = None, False

    def divisor(self) -> Number:
        """What the gradients, as they are now, must be divided by."""
        return 1.0 if self.unscaled or self.window.scale is None else self.window.scale

    def keep_unclipped(self, reading: Reading, gradient: Tensor) -> None:
        self._unclipped = reading, TensorRef(gradient)

    def unclipped(self) -> Reading | None:
        """What was read before clipping, if these are still the same gradients."""
        if self._unclipped is None:
            return None
        reading, gradient = self._unclipped[0], self._unclipped[1]()
        same = gradient is not None and any(p.grad is gradient for p in self.parameters())
        return reading if same else None

    def _all_zero(self) -> bool:
        gradients = [g for p in self.parameters() if (g := p.grad) is not None]
        gradients.sort(key=Tensor.numel)
        pieces = map(shards.local, gradients)
        return all(g is not None and not values.stored(g).any() for g in pieces)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class OptimizerUpdater(Updater):
    """Anything with `param_groups`: a torch optimizer, or fastai's."""

    def __init__(self, optimizer: Any, born: int, owned: Owned) -> None:
        super().__init__(born, owned)
        # The graph of a last backward pass with no step would keep the model alive.
        self.optimizer = weakref.ref(optimizer, lambda _: setattr(self.window, "tops", []))
        self.kind = type(optimizer).__name__
        self._distinct = 0
        self.lr_group = 0  # The parameter group whose rate is recorded.

    def parameters(self) -> list[Tensor]:
        listed: list[Tensor] = []
        for group in getattr(self.optimizer(), "param_groups", ()):
            listed.extend(group["params"])
        if len(listed) != self._distinct:  # Torch only warns about one that is listed twice.
            listed = parameters_of(self.optimizer())
            self._distinct = len(listed)
        return listed

    def lr(self) -> Number | None:
        lr = self._group().get("lr")
        if isinstance(lr, Tensor):
            return lr.reshape(()).clone() if lr.numel() == 1 and readable(lr) else None
        return float(lr) if hasattr(lr, "__float__") else None

    def settings(self) -> dict[str, str]:
        plain = (bool, int, float, str, tuple)
        return {str(k): str(v) for k, v in self._group().items() if isinstance(v, plain)}

    def _group(self) -> Any:
        groups = getattr(self.optimizer(), "param_groups", None)
        return groups[self.lr_group] if groups else {}


def parameters_of(optimizer: Any) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return list({id(p): p for group in groups for p in group["params"]}.values())


class LooseUpdater(Updater):
    """Tensors with no one optimizer: updated by hand, or each by its own during backward."""

    def __init__(self, kind: str, born: int, owned: Owned) -> None:
        super().__init__(born, owned)
        self.kind = kind
        self._tensors: dict[int, TensorRef] = {}

    def parameters(self) -> list[Tensor]:
        return [t for ref in self._tensors.values() if (t := ref()) is not None]

    def holds_any(self, tensors: Iterable[Tensor]) -> bool:
        return not set(map(id, self.parameters())).isdisjoint(map(id, tensors))

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = {id(t): TensorRef(t) for t in [*self.parameters(), *tensors]}


class Updaters:
    """Every live updater in the process."""

    def __init__(self) -> None:
        self._optimizers: dict[int, OptimizerUpdater] = {}
        self._loose: list[LooseUpdater] = []
        self._threads: set[threading.Thread] = set()
        self.newest = 0  # When an optimizer was last built.

    def of(self, optimizer: Any, *, born: int | None = None) -> OptimizerUpdater:
        updater = self._optimizers.get(id(optimizer))
        if updater is None or updater.optimizer() is not optimizer:
            updater = OptimizerUpdater(optimizer, tick() if born is None else born, self._owned)
            self._optimizers[id(optimizer)] = updater
            self.newest = max(self.newest, updater.born)
            # An optimizer may be built between a backward pass and its step.
            if (loose := self._holding(updater.parameters())) and loose.stream is None:
                updater.window = loose.window
        return updater

    def optimizers(self) -> list[OptimizerUpdater]:
        live = [u for u in self._optimizers.values() if u.optimizer() is not None]
        if len(live) < len(self._optimizers):
            kept = set(live)
            self._optimizers = {k: u for k, u in self._optimizers.items() if u in kept}
        return live

    def _owned(self) -> set[int]:
        return {id(p) for updater in self.optimizers() for p in updater.parameters()}

    def holding(self, tensors: Sequence[Tensor]) -> list[Updater]:
        wanted = set(map(id, tensors))
        everyone = [*self.optimizers(), *self._loose]
        return [u for u in everyone if not wanted.isdisjoint(map(id, u.parameters()))]

    def in_this_thread(self, roots: Sequence[Tensor] = ()) -> list[OptimizerUpdater]:
        """Those whose gradients we may look at, taking in any that `roots` depend on.

        Merely reading `.grad` while another thread writes it crashes the process.
        """
        thread = threading.current_thread()
        if len(self._threads) != 1 or thread not in self._threads:
            self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}
        everyone = self.optimizers()
        if len(self._threads) == 1:
            return everyone
        if reached := set(map(id, graph.leaves(graph.tops(roots)))):
            for updater in everyone:
                if not reached.isdisjoint(map(id, updater.parameters())):
                    updater.thread = thread
        return [updater for updater in everyone if updater.thread is thread]

    def within(self, optimizer: Any) -> list[OptimizerUpdater]:
        """The updaters behind something that stands in for an optimizer, the newest first."""
        own = {id(p) for p in parameters_of(optimizer)}
        found = [u for u in self.optimizers() if own.issuperset(map(id, u.parameters()))]
        return sorted(found, key=lambda u: (u.optimizer() is not optimizer, -u.born))

    def loose(self, tensors: Sequence[Tensor], kind: str, born: int) -> LooseUpdater:
        """The loose updater of these tensors, which takes in those that are new to it."""
        updater = self._holding(tensors)
        if updater is None:
            self._loose = [other for other in self._loose if other.parameters()]
            self._loose.append(updater := LooseUpdater(kind, born, self._owned))
        updater.add(tensors)
        return updater

    def _holding(self, tensors: Sequence[Tensor]) -> LooseUpdater | None:
        return next((updater for updater in self._loose if updater.holds_any(tensors)), None)

    def yet_to_step(self, born: int) -> list[list[Tensor]]:
        """The parameters of each such optimizer, as seen from an updater that was `born` then.

        To one that was built after we switched on, those from before are leftovers.
        """
        waiting = [u for u in self.optimizers() if u.stream is None and (u.born or not born)]
        return [parameters for u in waiting if (parameters := u.parameters())]

    def forget_streams(self) -> None:
        self._loose.clear()
        for updater in self.optimizers():
            updater.stream, updater.compiled = None, False
