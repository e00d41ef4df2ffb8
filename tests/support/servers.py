"""A real MLflow server on loopback, and reading stores back."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests.support.processes import environment, eventually


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def mlflow(*arguments, cwd, **variables):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", *arguments, "--workers", "1"]
    variables |= {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    log = Path(cwd, "server.log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=cwd,
            env=environment(variables),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def answers():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return True

    try:
        eventually(answers)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def embedded():
    return f"sqlite:///{Path.cwd()}/mlflow.db"


class Store:
    def __init__(self, uri=None):
        from mlflow import MlflowClient

        self.uri = uri or embedded()
        self.client = MlflowClient(self.uri)

    def runs(self, experiment=None):
        """Oldest first."""
        everything = self.client.search_experiments()
        ids = [each.experiment_id for each in everything if experiment in (None, each.name)]
        return self.client.search_runs(ids, order_by=["start_time ASC"]) if ids else []

    def only_run(self, experiment=None):
        (run,) = self.runs(experiment)
        return run

    def own_keys(self, run):
        """Ours. A run that lasts ten seconds gets system metrics too."""
        return {key for key in run.data.metrics if not key.startswith("system/")}

    def points(self, run, key):
        """In order. Each NaN is `math.nan` itself, so that two lists of points can be equal."""
        history = self.client.get_metric_history(run.info.run_id, key)
        ordered = sorted((each.step, math.isnan(each.value), each.value) for each in history)
        return [(step, math.nan if is_nan else value) for step, is_nan, value in ordered]

    def values(self, run, key):
        return [value for _, value in self.points(run, key)]

    def steps(self, run, key):
        return [step for step, _ in self.points(run, key)]

    def load(self, run):
        import autograd_watch

        return autograd_watch.load(run.info.run_id, self.uri)
