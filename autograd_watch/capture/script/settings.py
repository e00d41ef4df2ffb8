"""Gathers a training's settings into one flat dict, with no text that could be a secret."""

import dataclasses
import enum
import hashlib
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from autograd_watch.capture.core.loop import TrainingLoop
from autograd_watch.core import redact
from autograd_watch.core.errors import ErrorGuard
from autograd_watch.process import variables
from autograd_watch.schema.records import TEXT_DIGEST, Setting

PART = "settings"

_MOST_SETTINGS = 500
_MOST_ITEMS = 32  # Of a list. A longer one holds data.
_DEEPEST = 6
_LONGEST_TEXT = 500
_DIGEST_LENGTH = 4  # Enough to tell two texts apart. One text in 65,536 has any given digest.
_HIDDEN = "hidden"
_PASSWORD = re.compile(r"(?i)passw|pwd|passphrase|passcode|(\b|_)(pass|pin)$")
_CREDENTIAL = re.compile(r"(?i)secret|credential|webhook|(token|keys?|token_id|key_id|auth)$")
_LARGEST_TOKEN = 2**21  # A number named like a token is one of a vocabulary's, unless it is larger.
_USUAL_VARIABLES = re.compile(r"(?i)args|cfg|conf|config|hparams|hyperparameters")

Reader = Callable[[Any], Mapping[str, object]]
"""Given an object of a library's, returns what it holds, such as `{"args": {"lr": 0.1}}`."""


class Choice(str):
    """A string that is one of a few that the program lists, and so is no secret."""


class Settings:
    """Looks for settings among the script's variables. Adapters say which objects hold some."""

    def __init__(self, record_text: bool) -> None:
        self.given: dict[str, Setting] = {}  # What adapters have seen go by.
        self._record_text = record_text
        self._readers: dict[type, Reader] = {}

    def add_reader(self, kind: type, reader: Reader) -> None:
        self._readers[kind] = reader

    def read(self, loop: TrainingLoop, guard: ErrorGuard) -> dict[str, Setting]:
        """Return the settings of the training that is making its first step."""
        found = dict(self.given)
        scopes = [variables.of(frame) for frame in variables.script_frames(sys._getframe())]
        held = [item for scope in reversed(scopes) for item in scope.items()]
        taken: dict[str, object] = {}
        for name, value in [*held, ("model", loop.model())]:
            found |= guard.call(PART, self._of_variable, name, value, taken) or {}
        found |= self.flattened(loop.settings())
        return dict(list(found.items())[:_MOST_SETTINGS])

    def flattened(self, values: Mapping[str, object]) -> dict[str, Setting]:
        found: dict[str, Setting] = {}
        for name, value in values.items():
            for key, setting in self._leaves(name, value, _DEEPEST):
                if len(found) >= _MOST_SETTINGS:
                    return found
                found[key] = setting
        return found

    def _of_variable(
        self, name: str, value: object, taken: dict[str, object]
    ) -> dict[str, Setting]:
        """Return the settings that a variable holds.

        `taken` has those of earlier variables by prefix, such as `args`. A second object of one
        kind, as from a checkpoint, is named after its variable.
        """
        for kind, reader in self._readers.items():
            if issubclass(type(value), kind):
                found: dict[str, Setting] = {}
                for prefix, values in reader(value).items():
                    own = self.flattened({prefix: values})
                    is_second = repr(taken.setdefault(prefix, own)) != repr(own)
                    found |= self.flattened({name: values}) if is_second else own
                return found
        if _USUAL_VARIABLES.fullmatch(str(name)) and _items(value) is not None:
            return self.flattened({name: value})
        return {}

    def _leaves(self, name: str, value: object, depth: int) -> Iterator[tuple[str, Setting]]:
        items = _items(value)
        if items is None:
            setting = self._as_setting(name, value, depth)
            if setting is not None:
                yield name, setting
        elif depth and len(items) <= _MOST_SETTINGS:
            for key, item in items:
                if _is_name(key):
                    yield from self._leaves(f"{name}.{key}", item, depth - 1)

    def _as_setting(self, name: str, value: Any, depth: int) -> Setting | None:
        """Return a value as it may be stored, or None if it is unset or is no setting."""
        kind = type(value)
        if issubclass(kind, enum.Enum):
            return str(value.name)
        if issubclass(kind, (np.number, np.bool_)):
            return self._as_setting(name, value.item(), depth)
        if kind in (Choice, torch.dtype, torch.device):
            return str(value)
        if _may_be_secret(name, value):
            return _HIDDEN
        if kind in (bool, int, float):
            number: Setting = value
            return number
        if kind is str or issubclass(kind, PurePath):
            return self._text(str(value))
        if kind in (list, tuple, set, frozenset) and depth and len(value) <= _MOST_ITEMS:
            return self._list(name, value, depth)
        return None

    def _text(self, text: str) -> str:
        without_credentials = redact.redact(text[:_LONGEST_TEXT])
        if self._record_text or not text:
            return redact.without_url_paths(without_credentials)
        return _digest(without_credentials + text[_LONGEST_TEXT:])

    def _list(self, name: str, values: Collection[object], depth: int) -> str:
        """Spell a list out, as in "[64, 32]". Of a dict in it, only the values are given."""
        items = [
            " ".join(str(setting) for _, setting in self._leaves(name, value, min(depth - 1, 1)))
            for value in values
        ]
        if type(values) in (set, frozenset):
            items.sort()
        text = f"[{', '.join(items)}]"
        return text if len(text) <= _LONGEST_TEXT else _digest(text)


def of_model(modules: Iterable[Module | None]) -> dict[str, Setting]:
    """Return the rates of dropout, which are set in the code more often than in arguments."""
    kinds = (torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.Dropout2d, torch.nn.Dropout3d)
    rates = sorted({float(module.p) for module in modules if isinstance(module, kinds)})
    if not rates:
        return {}
    return {"dropout": rates[0] if len(rates) == 1 else str(rates[:_MOST_ITEMS])}


def _items(value: Any) -> list[tuple[object, object]] | None:
    """Return the entries of a dict or the fields of a dataclass, without running its code."""
    if issubclass(type(value), dict):
        return list(dict.items(value))
    if dataclasses.is_dataclass(type(value)):
        stored = getattr(value, "__dict__", None)
        names = [field.name for field in dataclasses.fields(value)]
        return [(n, getattr(value, n, None) if stored is None else stored.get(n)) for n in names]
    return None


def _may_be_secret(name: str, value: Any) -> bool:
    if type(value) not in (str, int):
        return False
    is_long_enough = type(value) is str or value > _LARGEST_TOKEN
    return bool(_PASSWORD.search(name) or (is_long_enough and _CREDENTIAL.search(name)))


def _is_name(key: object) -> bool:
    """A key that is a path or a sentence belongs to data, and one with an underscore is private."""
    return type(key) is int or (type(key) is str and bool(re.fullmatch(r"[^\W_][\w.-]{0,79}", key)))


def _digest(text: str) -> str:
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{TEXT_DIGEST}{digest[:_DIGEST_LENGTH]}"
