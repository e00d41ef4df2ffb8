"""Builds the saved view that opens an experiment on its runs' health, in MLflow's own format."""

import base64
import json
import time
import zlib

from autograd_watch.store.keys import LAST_LOSS_TAG, PREFIX, VIEW

KEY = f"mlflow.sharedViewState.{VIEW}"

_TAGS = ("watch.health", "watch.findings", "watch.end", LAST_LOSS_TAG)
_FIRST_COLUMNS = ("1", "attributes.`Run Name`", "runDateAndNestInfo")  # "1" has the check boxes.
_LINEAR: dict[str, object] = {"scaleType": "linear"}
_LOG: dict[str, object] = {"scaleType": "log"}
# A run that diverges reaches 1e38, and flattens the others even on a log axis. So the loss has one
# chart with a fixed range, in powers of ten, and one for losses outside it. "Ignore outliers" is no
# cure: it drops 5% of each run's points at either end, and a divergence often lasts longer.
_CHARTS = (
    ("loss", _LOG | {"range": {"yMin": -3, "yMax": 3}}),
    ("loss", _LINEAR),
    ("grad_norm", _LOG),
    ("nonfinite_steps", _LINEAR),
    ("lr", _LOG),  # On a linear axis, a constant rate is drawn between -1 and 1, and looks like 0.
    ("weight/update_ratio", _LOG),
    ("grad/zero_fraction", _LINEAR),
    ("step_seconds", _LINEAR),
)
_SECTION = {"uuid": VIEW, "name": "At a glance", "display": True, "columns": 2}


def tags() -> dict[str, str]:
    """Return the experiment tags that hold the saved view."""
    charts = [
        {
            "uuid": f"{VIEW}-{at}",
            "type": "LINE",
            "metricKey": f"{PREFIX}/{name}",
            "metricSectionId": VIEW,
            "runsCountToCompare": 10,
            "isGenerated": False,
            "deleted": False,
            "xAxisKey": "step",
            "yAxisKey": "metric",
            "xAxisScaleType": "linear",
            "lineSmoothness": 0,
            **axis,
        }
        for at, (name, axis) in enumerate(_CHARTS)
    ]
    columns = [f"tags.`{tag}`" for tag in _TAGS]
    state = {
        "selectedColumns": columns,
        "columnOrder": [*_FIRST_COLUMNS, *columns],  # MLflow gives a width only to these.
        "columnWidths": {"tags.`watch.findings`": 180, "tags.`watch.end`": 160},
        "compareRunCharts": charts,
        "compareRunSections": [_SECTION | {"isReordered": True, "isGenerated": False}],
        "isAccordionReordered": True,
    }
    # Newer MLflow lists a view by the name around it, and older MLflow reads the state directly.
    # Older MLflow takes a tag of 5,000 characters at most, so the newer one's copy is compressed.
    packed = "deflate;" + base64.b64encode(zlib.compress(json.dumps(state).encode())).decode()
    named = {"name": "Health", "createdAt": int(time.time() * 1000), "state": packed}
    return {KEY: json.dumps(named | state), "mlflow.experimentKind": "custom_model_development"}
