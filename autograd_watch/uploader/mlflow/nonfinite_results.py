"""Makes NaN the latest value of a loss or a metric that was NaN or Inf when its run ended.

Otherwise MLflow would show the last finite value as the result, and rank the run by it. But a
run's page hides a chart whose latest value is NaN, so the finite points are copied to another key.
"""

import math

from autograd_watch.store.keys import UNTIL_NAN
from autograd_watch.uploader.mlflow.metrics import Metrics
from autograd_watch.uploader.mlflow.remote import RemoteRun
from autograd_watch.uploader.mlflow.series import Point


def send(run: RemoteRun, metrics: Metrics, nan: Point) -> None:
    """Send that last point of a key, and the copy of its curve, as far as the run lacks them."""
    if not metrics.has(nan.key):  # It was never finite, so there is nothing to mislead.
        return
    history = _history(run, nan.key)
    key_of_copy = nan.key + UNTIL_NAN
    copied = set(_history(run, key_of_copy)) if metrics.has(key_of_copy) else set()
    copy = [point._replace(key=key_of_copy) for point in history if math.isfinite(point.value)]
    metrics.send([point for point in copy if point not in copied])
    if not any(math.isnan(point.value) and point.step == nan.step for point in history):
        metrics.send_corrections([nan])


def _history(run: RemoteRun, key: str) -> list[Point]:
    stored = run.client.get_metric_history(run.id, key)
    return [Point(key, each.value, each.timestamp, each.step) for each in stored]
