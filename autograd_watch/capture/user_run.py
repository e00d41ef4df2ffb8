"""The user's own MLflow run and settings, read without importing MLflow."""

import os
import sys
from typing import Any, NamedTuple


class UserRun(NamedTuple):
    run_id: str
    tracking_uri: str | None = None  # None: wherever runs go by default.


of_parent: UserRun | None = None
"""The run that was active where this process was spawned. Only the ranks of one job take it."""


def _fluent() -> Any:
    # The last name that the module defines tells us that another thread is not still importing it.
    module = sys.modules.get("mlflow.tracking.fluent")
    return module if hasattr(module, "_get_experiment_id") else None


def current() -> UserRun | None:
    """The active run, or the one that `MLFLOW_RUN_ID` names."""
    if (fluent := _fluent()) is not None:
        # MLflow keeps active runs by thread, and training may run in a worker thread.
        run = fluent.active_run() or getattr(fluent, "_get_latest_active_run", lambda: None)()
        if run is not None:
            return UserRun(run.info.run_id)
    run_id = _named()
    return UserRun(run_id) if run_id else None


def _named() -> str:
    """A miss in `os.environ` raises twice inside, which is a twentieth of our cost of a step."""
    held = getattr(os.environ, "_data", None)
    if held is not None and os.environ.encodekey("MLFLOW_RUN_ID") not in held:
        return ""
    return os.environ.get("MLFLOW_RUN_ID", "").strip()


def located(run: UserRun) -> UserRun:
    """An active run is in the store that MLflow is using, whatever our own options say."""
    if run.tracking_uri is None and run.run_id != _named():
        return run._replace(tracking_uri=sys.modules["mlflow"].get_tracking_uri())
    return run


def chosen_experiment() -> str | None:
    """The id of the experiment that `mlflow.set_experiment` chose."""
    return getattr(_fluent(), "_active_experiment_id", None)
