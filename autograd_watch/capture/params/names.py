"""Parameter names, found without being handed a model."""

import gc
import weakref
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import DataParallel, Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from autograd_watch.capture.params import flat_param, heap
from autograd_watch.torch_compat import CHILDREN, FLAT_PARAM, OWN_PARAMETERS, WRAPPED_MODULES

_WRAPPED = WRAPPED_MODULES | {"_forward_module", "_original_module"}  # Those two are Fabric's.

Path = tuple[tuple[str, Module], ...]
"""From a model down to one of its modules, as (attribute, module). Wrappers are left out."""


@dataclass(frozen=True)
class Naming:
    """What some tensors are called, and the models that they were found in."""

    names: dict[int, str]  # By tensor id, in the model's order. A bare tensor has none.
    model: str = ""
    part: str = ""  # What to call the smallest module that holds all of the tensors.
    family: frozenset[int] = frozenset()  # The ids of all parameters of the same models.
    owners: list[Module] = field(default_factory=list)  # The modules that hold the tensors.
    roots: list[tuple[str, Module]] = field(default_factory=list)  # Each with its names' prefix.


def name(tensors: Sequence[Tensor], hint: Module | None = None) -> Naming:
    """Name `tensors` after the models that hold them. A `hint` can save the search."""
    wanted = {id(tensor) for tensor in tensors if isinstance(tensor, Parameter)}
    models = _cover(wanted, [] if hint is None else [hint])
    if _missing(wanted, models):
        modules = heap.instances(Module)
        models = _cover(wanted, modules)
        if _missing(wanted, models) and gc.get_freeze_count():
            models = _cover(wanted, modules + heap.on_stack(Module))
    if not models:
        return Naming({})
    position = {id(tensor): at for at, tensor in enumerate(tensors)}
    models.sort(key=lambda model: min(position[key] for key in wanted & model.keys()))
    classes = [type(next(iter(model.values()))[1][0][1]).__name__ for model in models]
    chosen = [{key: at for key, at in model.items() if key in wanted} for model in models]
    uses = Counter(text for model in chosen for text, _ in model.values())
    names: dict[int, str] = {}
    prefixes: set[str] = set()
    roots = []
    for model, label in zip(chosen, classes, strict=True):
        label = unused(label, prefixes)
        prefixes.add(label)
        prefix = "" if len(uses) == uses.total() else f"{label}."
        roots.append((prefix, next(iter(model.values()))[1][0][1]))
        for key, (text, _) in model.items():
            names.setdefault(key, prefix + text)
    part = _part([path for _, path in chosen[0].values()]) if len(models) == 1 else classes[0]
    owners = [path[-1][1] for model in chosen for _, path in model.values()]
    return Naming(names, " + ".join(classes), part, frozenset().union(*models), owners, roots)


def of_modules(naming: Naming) -> dict[int, tuple[weakref.ref[Module], str]]:
    """By id, as `named_modules` gives them. A model itself goes by its class."""
    found: dict[int, tuple[weakref.ref[Module], str]] = {}
    taken: set[str] = set()
    for prefix, root in naming.roots:
        for path in _walk((("", root),), set()):
            text = prefix + ".".join(step for step, _ in path[1:])
            label = unused(text.rstrip(".") or type(root).__name__, taken)
            taken.add(label)
            found.setdefault(id(path[-1][1]), (weakref.ref(path[-1][1]), label))
    return found


def in_a_model(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(tensor, Parameter) for tensor in tensors)


def unused(wish: str, taken: Container[str]) -> str:
    """`wish`, or the first of `wish_2`, `wish_3`... that is free."""
    text, number = wish, 1
    while text in taken:
        number += 1
        text = f"{wish}_{number}"
    return text


_Model = dict[int, tuple[str, Path]]


def _missing(wanted: set[int], models: list[_Model]) -> set[int]:
    return wanted.difference(*models)


def _cover(wanted: set[int], modules: list[Module]) -> list[_Model]:
    """The fewest outermost modules that hold the wanted tensors."""
    inner = {id(child) for module in modules for _, child in _children(module)}
    candidates = [_parameters(module) for module in modules if id(module) not in inner]
    models: list[_Model] = []
    while left := _missing(wanted, models):
        candidates = [model for model in candidates if not left.isdisjoint(model)]
        if not candidates:
            break
        # Of two that hold as many, the whole model beats a slice of it, and a holder of it.
        models.append(
            max(
                candidates,
                key=lambda m: (len(left & m.keys()), len(m), -sum(len(t) for t, _ in m.values())),
            )
        )
    return models


def _children(module: Module) -> list[tuple[str, Module]]:
    # The heap also holds half-built modules, and ones that override `children`.
    children = vars(module).get(CHILDREN)
    return [] if children is None else [item for item in children.items() if item[1] is not None]


def _parameters(root: Module) -> _Model:
    """As `named_parameters` gives them: in order, and a tied one under its first name."""
    found: _Model = {}
    for path in _walk((("", root),), set()):
        own = vars(path[-1][1]).get(OWN_PARAMETERS)
        for attribute, tensor in () if own is None else own.items():
            for key, label in _labels(attribute, tensor):
                found.setdefault(key, (".".join([*(step for step, _ in path[1:]), label]), path))
    return found


def _labels(attribute: str, tensor: Tensor | None) -> Iterator[tuple[int, str]]:
    if tensor is not None and attribute == FLAT_PARAM:
        for each in flat_param.slices(tensor):
            yield id(each), ".".join(s for s in each.label.split(".") if s not in _WRAPPED)
    elif tensor is not None:
        yield id(tensor), attribute


def _walk(path: Path, seen: set[int]) -> Iterator[Path]:
    attribute, module = path[-1]
    if id(module) in seen:
        return
    seen.add(id(module))
    yield path
    parallel = issubclass(type(module), (DataParallel, DistributedDataParallel))
    for step, child in _children(module):
        if step in _WRAPPED or (parallel and step == "module"):
            yield from _walk((*path[:-1], (attribute, child)), seen)
        else:
            yield from _walk((*path, (step, child)), seen)


def _part(paths: list[Path]) -> str:
    shared: list[tuple[str, Module]] = [
        steps[0] for steps in zip(*paths, strict=False) if len({id(m) for _, m in steps}) == 1
    ]
    for attribute, module in reversed(shared):
        if not type(module).__module__.startswith("torch."):
            return type(module).__name__
        if attribute.isidentifier():  # "generator" says more than "Sequential".
            return attribute
    return type(paths[0][0][1]).__name__
