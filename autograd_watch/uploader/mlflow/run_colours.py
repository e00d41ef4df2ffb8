"""Chooses the colour of the dot beside a run's name in MLflow's list, and of its lines in charts.

A healthy run is given a colour too, because MLflow's own choice can be red.
"""

import zlib
from itertools import chain

from autograd_watch.core import errors
from autograd_watch.schema import findings
from autograd_watch.uploader.mlflow.remote import RemoteRun

TAG = "mlflow.runColor"
SHADES = {  # By the run's health.
    findings.ERROR: "#c8202f #7d0f1a #f0626e #b3125f #e03c1c".split(),
    findings.WARNING: "#e08a00 #9a5b00 #f2c14a #c2a000".split(),
    "unknown": ["#9aa0a6"],
    "ok": "#0b62b8 #00795f #6a4fc2 #2aa1b3 #5b9c3a #27408b #7aa6e0 #5a6676".split(),
}
_NEIGHBOURS = 8  # The latest runs of the experiment, whose shades are avoided.


def is_replaceable(colour: str | None) -> bool:
    """Say whether a run has no colour yet or one of ours, and so not one that the user chose."""
    return colour is None or colour in chain.from_iterable(SHADES.values())


def choose(run: RemoteRun, health: str) -> str:
    """Return the shade for that health that the experiment's latest runs have used least."""
    taken: list[str | None] = []

    def ask_the_store() -> None:
        experiments = [run.as_found.info.experiment_id]
        latest = run.client.search_runs(experiments, max_results=_NEIGHBOURS)
        taken.extend(each.data.tags.get(TAG) for each in latest if each.info.run_id != run.id)

    errors.attempt(ask_the_store)  # Any shade is better than a late verdict.
    shades = SHADES[health]
    # Runs that begin at the same moment cannot see each other's shades, so each starts elsewhere.
    first = zlib.crc32(run.id.encode()) % len(shades)
    return min(shades[first:] + shades[:first], key=taken.count)
