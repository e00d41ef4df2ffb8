"""Loads the checks that the `checks` option names. Only the training process does this.

A file is run once, at the first backward pass. Its folder is not added to Python's path. With
several ranks, every rank observes, and the leading rank's evidence is judged.
"""

import importlib
import os
import re
import sys
import traceback
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from types import ModuleType

from autograd_watch.checks.check import Check, EvidenceCheck, JobCheck, SeriesCheck
from autograd_watch.checks.engine.catalog import checks_in, declared_evidence, overrides
from autograd_watch.core import errors
from autograd_watch.core.codes import CODES, SEVERITIES, normalized
from autograd_watch.core.config import CheckReference, Config, check_name
from autograd_watch.core.errors import UserError
from autograd_watch.core.signals import from_signal_handler

_VALID_CODE = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,59}")

Source = Path | type | CheckReference


def load(options: Config, folder: str) -> list[type[Check]]:
    """Return the user's checks. Each that cannot be used gives a warning, and is left out."""
    sources = [_located(each, folder) if isinstance(each, str) else each for each in options.checks]
    loader = _Loader()
    for source in dict.fromkeys(sources):
        loader.add(source)
    _warn_of_unknown_codes(options, loader.checks)
    return loader.checks


class _Loader:
    """Collects the checks of several files and classes, each of which can fail by itself."""

    def __init__(self) -> None:
        self.checks: list[type[Check]] = []
        self._failures: Counter[str] = Counter()  # By the name of each file or class.

    def add(self, source: Source) -> None:
        if isinstance(source, type):
            self._attempt(source.__name__, partial(self._add_class, source))
        elif isinstance(source, CheckReference):
            self._attempt(check_name(source), partial(self._add_reference, source))
        else:
            self._attempt(source.stem, partial(self._add_file, source))

    def _add_class(self, check: type) -> None:
        _validate(check, self.checks)
        self.checks.append(check)

    def _add_reference(self, reference: CheckReference) -> None:
        module = importlib.import_module(reference.module)
        check = reduce(getattr, reference.qualname.split("."), module)
        self._add_class(check)  # type: ignore[arg-type]

    def _add_file(self, path: Path) -> None:
        checks = checks_in(_run_file(path))
        if not checks:
            raise UserError(
                f"{path} defines no subclass of SeriesCheck or ModelCheck. "
                "One that it only imports does not count."
            )
        for check in checks:
            self.add(check)

    def _attempt(self, name: str, work: Callable[[], None]) -> None:
        """Do the work, and give a warning if it raises."""
        # A warning is given only once for each name, and two folders can each have a checks.py.
        earlier = self._failures[name]
        part = f"check-loading-{name}-{earlier + 1}" if earlier else f"check-loading-{name}"
        # It may have failed under earlier options, and have been corrected since.
        errors.process.withdraw(f"{part}-failed")
        errors.process.failed.pop(part, None)
        error = errors.attempt(work)
        if error is None:
            return
        self._failures[name] += 1
        errors.process.warn(f"{part}-failed", f"{errors.describe(error)} Training goes on.")
        raised = error.__cause__ if isinstance(error, UserError) else error
        if isinstance(raised, Exception):
            # The guard keeps the traceback, and keeps the exception's message out of the journal.
            errors.process.handle(part, raised)


def _located(path: str, folder: str) -> Path:
    return Path(os.path.abspath(Path(folder, os.path.expanduser(path))))


def _run_file(path: Path) -> ModuleType:
    """Run a file as a module whose name no import of the user's, and no other file, could have."""
    cannot = f"The checks in {path} cannot be loaded"
    if path.is_dir():
        raise UserError(f"{cannot}: it is a folder. Name each .py file, with commas between them.")
    if path.suffix.lower() != ".py":
        raise UserError(
            f"{cannot}: give the path of a .py file, and not a module's or class's name."
        )
    if not path.is_file():
        raise UserError(f"{cannot}: there is no such file.")
    module = ModuleType(f"autograd_watch_checks_{zlib.crc32(os.fsencode(path)):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.

    def run() -> None:
        # Importing it would cache its bytecode, which misses an edit made within the same second.
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
        try:
            exec(code, vars(module))
        except SystemExit as exit_request:  # The file's own exit must not end the training.
            if from_signal_handler(exit_request):
                raise
            error = RuntimeError("it raised SystemExit")
            raise error.with_traceback(exit_request.__traceback__) from None

    error = errors.attempt(run)
    if error is None:
        return module
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == str(path)]
    place = f", at line {own[-1].lineno}" if own else ""
    raise UserError(f"{cannot}{place}: {errors.describe(error).rstrip('.')}.") from error


def _validate(check: type, loaded: list[type[Check]]) -> None:
    """Raise UserError unless the class can be used beside those that are loaded already."""
    name = check.__name__
    if not issubclass(check, Check) or issubclass(check, JobCheck):
        raise UserError(f"{name} has to be a subclass of SeriesCheck or ModelCheck.")
    code = getattr(check, "code", None)
    if not isinstance(code, str) or not _VALID_CODE.fullmatch(code):
        raise UserError(f'{name} needs a code of letters, digits and dashes: code = "my-check".')
    taken = {*CODES, *SEVERITIES, *(normalized(each.code) for each in loaded)}
    if normalized(code) in taken:
        raise UserError(f"{name} needs another code: {code!r} is already in use.")
    if isinstance(check.explains, str):
        raise UserError(f'{name}.explains has to be a tuple: explains = ("{check.explains}",).')
    if type(check.steps_needed) is not int:
        raise UserError(f"{name}.steps_needed has to be a whole number: steps_needed = 50.")
    # These two would never be called, and their silence would pass for a healthy run.
    if hasattr(check, "judge") and not issubclass(check, (SeriesCheck, EvidenceCheck)):
        raise UserError(f"{name}.judge is called only in a subclass of SeriesCheck or ModelCheck.")
    if issubclass(check, EvidenceCheck) and not _can_get_evidence(check):
        raise UserError(f"{name} needs a method observe or observe_step.")


def _can_get_evidence(check: type) -> bool:
    """Say whether the check takes evidence itself, or names some that is taken for it."""
    observes = any(overrides(check, name, EvidenceCheck) for name in ("observe", "observe_step"))
    return observes or any(hasattr(each, "journal_name") for each in declared_evidence(check))


def _warn_of_unknown_codes(options: Config, loaded: list[type[Check]]) -> None:
    """Options are read before the user's codes are known, so they are checked only now."""
    known = {*CODES, *SEVERITIES, *(normalized(check.code) for check in loaded)}
    for option in ("ignore", "stop_on", "alert_on"):
        unknown = [code for code in getattr(options, option) if code not in known]
        if unknown:
            message = f"{option} names {', '.join(unknown)}, which is the code of no check."
            errors.process.warn(f"unknown-code-in-{option}", message)
