"""Switches watching on and off for this process, and handles fork, spawn and exit.

A session connects the adapters (which patch libraries), the watcher (which measures steps) and the
sinks (which record them). Until torch is imported, the only third-party package that this module
loads is wrapt.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from autograd_watch.adapters import ADAPTERS, SCRIPT_ADAPTERS, Adapter
from autograd_watch.core import config, errors
from autograd_watch.process import exits, forking, replacements, source_lines, worker_pools
from autograd_watch.replay import startup as replay_startup
from autograd_watch.schema.records import UNKNOWN, Exit
from autograd_watch.schema.replay import ReplayRequest

if TYPE_CHECKING:
    from autograd_watch.capture.core.patches import Patches
    from autograd_watch.capture.core.user_run import UserRun
    from autograd_watch.capture.run.sink import Sink
    from autograd_watch.capture.watcher import Watcher
    from autograd_watch.checks.engine.catalog import Catalog
    from autograd_watch.recorder.journal_sink import JournalSink
    from autograd_watch.recorder.sinks import Sinks


@dataclass(frozen=True)
class Status:
    """What `status()` returns: the state of this process and of its latest run."""

    active: bool = False  # Whether we are watching.
    attached: tuple[str, ...] = ()  # The libraries that are patched.
    not_attached: dict[str, str] = field(default_factory=dict)  # Each with the reason.
    run_id: str | None = None  # None until the uploader has made the run.
    url: str | None = None
    journal: str | None = None  # Its path.
    warnings: dict[str, str] = field(default_factory=dict)  # By name.
    errors: dict[str, str] = field(default_factory=dict)  # Parts that are off, with tracebacks.
    patches: tuple[str, ...] = ()  # Each change that is in place in other people's code.


class SmokeTest(Protocol):
    """What a session asks and tells a smoke test, for as long as one is set."""

    def options(self, keywords: Mapping[str, object], *, warn: bool) -> config.Config:
        """Return the options to use in place of those that `init()`'s keywords ask for."""

    def run_began(self, options: config.Config, catalog: Catalog) -> None:
        """Note that a run has begun, with these checks."""

    def progressed(self, steps_in_all: int, steps_of_stream: int) -> None:
        """Note that a backward pass or a step is over. This may stop the training."""


class _Watching(NamedTuple):
    """The objects that a session creates when its first adapter is attached."""

    watcher: Watcher
    patches: Patches


class _Session:
    """The state of watching, from switching on until `finish()` or exit.

    It implements `exits.Training`, which describes the four members that follow `__init__`.
    """

    def __init__(self, options: config.Config, folder: str) -> None:
        self.options = options
        self.folder = folder
        self.attached: list[str] = []
        self._watching: _Watching | None = None
        self._modules: dict[Adapter, ModuleType] = {}  # Kept for attaching again.
        self._sinks: Sinks | None = None
        self._last_runs: list[Sink] = []  # The runs that were training when watching stopped.
        self.replacements = replacements.Replacements()
        self._pool_replacements = replacements.Replacements()
        self.exits = exits.ExitWatch(self)
        source_lines.begin(folder)
        errors.process.call("exit", self.exits.attach)

    @property
    def record_text(self) -> bool:
        return self.options.record_text

    def steps(self) -> int:
        return 0 if self._watching is None else self._watching.watcher.router.steps

    def interrupt(self, cause: Exit) -> None:
        if self._watching is not None:
            self._watching.watcher.router.interrupt(cause)

    def thread_failed(self, cause: Exit) -> None:
        if self._watching is not None:
            watcher, patches = self._watching
            patches.observe("steps", watcher.record_pending)
            patches.observe("ending", watcher.router.end_thread, cause)

    def attach(self, adapter: Adapter, module: ModuleType) -> None:
        """Have an adapter patch its library, whose `module` has been imported."""
        if self._watching is None:
            self._watching = self._create_watcher()
        self._modules[adapter] = module
        source = importlib.import_module(f"autograd_watch.adapters.{adapter.source}")
        source.attach(module, self._watching.watcher, self._watching.patches)
        self.attached.append(adapter.name)

    def _create_watcher(self) -> _Watching:
        from autograd_watch.capture.core.patches import Patches
        from autograd_watch.capture.watcher import Watcher
        from autograd_watch.checks.engine import catalog, user_checks

        # These are loaded now and not at the first step, because an import can swallow the
        # exception that a signal handler raises.
        importlib.import_module("autograd_watch.recorder.sinks")
        catalog.builtin_modules()
        # The user's files are run later, since they may import what is now being imported.
        checks = cache(lambda: catalog.Catalog(user_checks.load(self.options, self.folder)))
        patches = Patches()
        watcher = Watcher(
            self.options,
            patches,
            checks,
            partial(self._open_sink, checks),
            self._leave_group,
            self.exits.take_stop_request,
        )
        if _smoke_test is not None:
            watcher.on_progress = _smoke_test.progressed
        return _Watching(watcher, patches)

    def _open_sink(self, checks: Callable[[], Catalog], owner: UserRun | None) -> JournalSink:
        """Return the sink of a new run. `owner` is the MLflow run that the user has started."""
        errors.process.call("exit", partial(self.exits.run_began, is_first=self._sinks is None))
        if self._sinks is None:
            from autograd_watch.recorder.sinks import Sinks

            self._sinks = Sinks(self.folder, _stream_names)
            _finish_with_this_process()
            errors.process.call(
                "pools", worker_pools.at_the_end_of_tasks, self._task_ended, self._pool_replacements
            )
        if _smoke_test is not None:
            _smoke_test.run_began(self.options, checks())
        return self._sinks.open(self.options, checks(), owner)

    def _leave_group(self) -> None:
        """Close the exchange between ranks, because the process group is being destroyed.

        Any exception in flight is sent along, since this rank has no later chance to report it.
        """
        if self._sinks is not None:
            self._sinks.leave_group(self.exits.of_exception(sys.exc_info()[1]))

    def _task_ended(self, error: BaseException | None) -> None:
        """End the runs of a pool worker's task, since the worker may be killed from now on."""
        if self._watching is not None:
            watcher, patches = self._watching
            patches.observe("steps", watcher.record_pending)
            patches.observe(
                "ending", lambda: watcher.router.end_task(self.exits.of_exception(error))
            )

    def log(self, values: object, more: Mapping[str, object]) -> None:
        if self._watching is not None:
            self._watching.watcher.log_from_script(values, more)

    def write_all(self) -> None:
        if self._watching is not None:
            watcher, patches = self._watching
            patches.observe("ending", watcher.write_all)

    def reconfigure(self, options: config.Config) -> None:
        """Apply new options. That ends the runs and patches afresh, as options select patches."""
        if options != self.options:
            self.begin_again(options, None)

    def begin_again(self, options: config.Config, cause: Exit | None) -> None:
        """End the runs with `cause`, and patch afresh for these options."""
        self._detach(cause)
        self.options = options
        self.attached = []
        self._watching = None
        for adapter, module in list(self._modules.items()):
            errors.process.call(adapter.name, self.attach, adapter, module)

    def pause(self) -> None:
        """Stop observing, and leave the runs open."""
        if self._watching is not None:
            watcher, patches = self._watching
            patches.observe("steps", watcher.record_pending)
            self.write_all()
            patches.set_paused(True)

    def resume(self) -> None:
        """Observe again, and attach to the libraries that were imported during the pause."""
        if self._watching is not None:
            self._watching.patches.set_paused(False)
        self.exits.listen_to_signals()
        _hook_imports()

    def stop(self, cause: Exit | None, at_exit: bool) -> None:
        """End the runs, remove every patch, and wait for delivery."""
        cause = self.exits.with_signal(cause)
        self.exits.detach()
        self.replacements.undo()
        self._detach(cause)
        # A run can begin even in there, if its one step was made by hand, and it adds patches.
        self.exits.detach()
        self._pool_replacements.undo()
        if self._sinks is not None:
            self._sinks.close(cause, self._last_runs if at_exit else ())

    def exit_after_finish(self, cause: Exit | None) -> None:
        """Correct the status of the runs that `finish()` ended, if their process then fails."""
        if self._sinks is not None and cause is not None:
            self._sinks.amend(cause, self._last_runs)

    def _detach(self, cause: Exit | None) -> None:
        if self._watching is not None:
            watcher, patches = self._watching
            patches.undo(lambda: self._end_runs(watcher, patches, cause))

    def _end_runs(self, watcher: Watcher, patches: Patches, cause: Exit | None) -> None:
        if cause is not None and cause.status != UNKNOWN:
            watcher.script.evaluations.interrupt()
        patches.observe("steps", watcher.record_pending)
        self._last_runs = patches.observe("ending", watcher.end, cause) or []

    def after_fork(self) -> None:
        """In a forked child, forget the parent's runs. The child begins its own if it trains."""
        if self._watching is not None:
            self._watching.patches.after_fork()
            self._watching.watcher.start_afresh()
        self.exits.after_fork()
        self._pool_replacements.undo()
        sinks = self._sinks
        self._sinks = None
        if sinks is not None:
            sinks.abandon()

    def status(self) -> Status:
        waiting = {a.name: "not imported" for a in ADAPTERS if a.name not in self.attached}
        sink = None if self._sinks is None else self._sinks.latest
        guards = [errors.process]
        if sink is not None:
            guards.append(sink.error_guard)
        if self._watching is not None:
            guards.append(self._watching.patches.error_guard)
        notices: dict[str, str] = {}
        failed: dict[str, str] = {}
        for guard in guards:
            notices |= guard.notices
            failed |= guard.failed
        broken = {part: notices.get(f"{part}-failed", "") for part in failed}
        if "kernels-unavailable" in notices:
            broken["fused-kernel"] = notices["kernels-unavailable"]
        return Status(
            active=self is _session,
            attached=tuple(self.attached),
            not_attached=waiting | broken,
            run_id=sink.run_id if sink else None,
            url=sink.url if sink else None,
            journal=str(sink.journal) if sink and sink.journal else None,
            warnings=notices,
            errors=failed,
        )


_session: _Session | None = None
_finished: _Session | None = None  # The latest session that `finish()` has ended.
_last_status = Status()  # The status of the latest session, as it ended.
_hooked: set[Adapter] = set()  # The adapters whose import hook has yet to fire.
_has_process_hooks = False  # Whether the exit and fork handlers are registered.
_stream_names: dict[str, set[str]] = {}  # By the user's run, which can outlast a session.
_smoke_test: SmokeTest | None = None
_paused: list[_Session] = []  # The sessions that `set_aside` has paused.


def start(keywords: Mapping[str, object], *, warn: bool = True, folder: str | None = None) -> None:
    """Begin a session with `init()`'s keywords, or apply them to the session that is running.

    `warn` is whether bad environment variables get a warning. `folder` stands in for the current
    directory, if watching was switched on earlier or by a parent process.
    """
    request = ReplayRequest.of_this_process()
    if request is not None:  # A replay makes no run.
        replay_startup.begin(request)
        return
    if _session is None and _last_status.attached:
        errors.reset()
    is_switched_off = _smoke_test is None and config.switch() is False
    if is_switched_off or (_session is not None and not keywords):
        return
    read_options = config.read if _smoke_test is None else _smoke_test.options
    options = read_options(keywords, warn=warn)
    if _session is not None:
        errors.process.call("start-up", _session.reconfigure, options)
    else:
        errors.process.call("start-up", _begin, options, folder)


def _begin(options: config.Config, folder: str | None) -> None:
    global _session, _finished, _has_process_hooks
    _session = _Session(options, folder or os.getcwd())
    _finished = None
    if not _has_process_hooks:
        _has_process_hooks = True
        atexit.register(_at_exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    _register(_session)


def _register(session: _Session) -> None:
    """Have spawned children start watching, and each adapter attach once its library is loaded."""
    from autograd_watch.process import inheritance

    inheritance.run_in_spawned_children(_inherit, _arguments_for_child, session.replacements)
    _hook_imports()


def _hook_imports(adapters: Sequence[Adapter] = ADAPTERS) -> None:
    import wrapt

    # wrapt cannot take a hook back, so one that has not fired yet serves the next session too.
    for adapter in adapters:
        if adapter not in _hooked:
            _hooked.add(adapter)
            wrapt.register_post_import_hook(partial(_imported, adapter), adapter.trigger)


def _arguments_for_child() -> tuple[Any, ...]:
    """Return a spawned child's arguments for `_inherit`, or none if there is no session."""
    from autograd_watch.capture.core import user_run

    def current_run() -> UserRun | None:
        run = user_run.current()
        return None if run is None else user_run.with_tracking_uri(run)

    if _session is None:
        return ()
    run = errors.process.call("spawning", current_run)
    return _session.options.for_child(), _session.folder, run


def _inherit(options: dict[str, Any], folder: str, run: UserRun | None) -> None:
    """Start watching in a spawned child, unless its own start-up has switched that on or off."""
    from autograd_watch.capture.core import user_run

    user_run.parent_run = run
    if _session is None and not _last_status.attached:
        start(options, warn=False, folder=folder)


def _imported(adapter: Adapter, module: ModuleType) -> None:
    """Attach an adapter whose library has just been imported, or wait until torch is too."""
    if "torch" not in sys.modules:  # Optuna and Keras can run without torch, so do not load it.
        import wrapt

        wrapt.register_post_import_hook(lambda _: _imported(adapter, module), "torch")
        return
    _hooked.discard(adapter)
    if _session is not None and adapter.name not in _session.attached:
        errors.process.call(adapter.name, _session.attach, adapter, module)
    if _session is not None and adapter.name == "torch":
        _hook_imports(SCRIPT_ADAPTERS)


def finish() -> None:
    global _finished
    if _session is None:
        return
    cause = errors.process.call("exit", _session.exits.at_finish)
    if _smoke_test is not None:  # It has to see, and to stop, whatever is trained next.
        errors.process.call("finish", _session.begin_again, _session.options, cause)
        return
    _finished = _session
    _stop(_session, cause, at_exit=False)


def keywords() -> dict[str, Any]:
    """Return the options of the session that is on as `init()`'s keywords, or none."""
    return {} if _session is None else dict(vars(_session.options))


def set_smoke_test(smoke_test: SmokeTest) -> None:
    """Put the sessions that start from now on under a smoke test."""
    global _smoke_test
    _smoke_test = smoke_test


def end_smoke_test(cause: Exit | None) -> None:
    """Stop a smoke test's session, which `finish()` leaves on."""
    if _session is not None:
        _stop(_session, cause, at_exit=False)


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Run a block as if watching had never been on, and then put everything back as it was.

    The block has to stop any session that it starts.
    """
    global _session, _finished, _last_status, _stream_names, _smoke_test
    saved = _session, _finished, _last_status, _stream_names, _smoke_test
    if _session is not None:
        errors.process.call("pausing", _session.pause)
        _paused.append(_session)
    _session = None
    _stream_names = {}
    try:
        with errors.set_aside():
            yield
    finally:
        _session, _finished, _last_status, _stream_names, _smoke_test = saved
        if _session is not None:
            _paused.remove(_session)
            errors.process.call("resuming", _session.resume)


def _stop(session: _Session, cause: Exit | None, *, at_exit: bool) -> None:
    global _session, _last_status
    _session = None
    try:
        errors.process.call("finish", session.stop, cause, at_exit)
    finally:
        _last_status = session.status()


def log(values: object, more: Mapping[str, object]) -> None:
    if _session is not None:
        _session.log(values, more)


def write_all() -> None:
    """Write every queued step, so that this process finds them all in its own journal."""
    if _session is not None:
        _session.write_all()


def status() -> Status:
    now = _last_status if _session is None else _session.status()
    if _session is None and config.switch() is False:
        now = replace(now, not_attached={a.name: f"{config.SWITCH}=0" for a in ADAPTERS})
    warnings = now.warnings | errors.process.notices
    failed = now.errors | errors.process.failed
    return replace(now, warnings=warnings, errors=failed, patches=replacements.names())


def _at_exit() -> None:
    """Stop the session, or tell one that `finish()` has stopped how the process is ending."""
    global _finished
    session = _session or _finished
    _finished = None
    if session is None:
        return
    cause = errors.process.call("exit", session.exits.at_exit)
    with contextlib.suppress(KeyboardInterrupt):  # The user would rather not wait for delivery.
        if session is _session:
            _stop(session, cause, at_exit=True)
        else:
            errors.process.call("finish", session.exit_after_finish, cause)


def _finish_with_this_process() -> None:
    """Have `_at_exit` called in a `multiprocessing` child, which skips atexit if it was forked."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, exitpriority=0)


def _before_fork() -> None:
    errors.process.call("fork", forking.before_fork)


def _after_fork() -> None:
    global _last_status, _finished
    _last_status = Status()
    _finished = None
    for session in (*_paused, _session):
        if session is not None:
            errors.process.call("fork", session.after_fork)
