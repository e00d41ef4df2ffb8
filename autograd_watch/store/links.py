"""Builds the links and directions that lead to a run in MLflow's UI. It imports no MLflow."""

import os
from urllib.parse import quote, urlencode

from autograd_watch.core.redact import redact_uri
from autograd_watch.store import destination, uris
from autograd_watch.store.keys import ARTIFACTS, REPORT, VIEW

_LOCAL_UI = "http://127.0.0.1:5000"


def _query() -> str:
    # Without `workflowType`, a new browser opens MLflow's GenAI view, which hides the runs.
    fields = {"workflowType": "machine_learning"}
    if workspace := os.environ.get(destination.WORKSPACE, "").strip():
        fields["workspace"] = workspace
    return urlencode(fields)


def experiments_page() -> str:
    """Return the URL fragment of the list of experiments."""
    return f"#/experiments?{_query()}"


def runs_page(experiment_id: str) -> str:
    """Return the URL fragment of an experiment's runs in the saved view, which it must have."""
    return f"#/experiments/{quote(experiment_id)}/runs?{_query()}&viewStateShareKey={VIEW}"


def unhealthy_runs_page(experiment_id: str) -> str:
    """Return the URL fragment of an experiment's runs whose health is not "ok"."""
    wanted = quote("tags.`watch.health` != 'ok'")
    return f"#/experiments/{quote(experiment_id)}/runs?{_query()}&searchFilter={wanted}"


def page(experiment_id: str, run_id: str, tab: str) -> str:
    """Return the URL fragment of one tab of a run's page."""
    return f"#/experiments/{quote(experiment_id)}/runs/{quote(run_id)}/{tab}?{_query()}"


def report_page(experiment_id: str, run_id: str, report: str = REPORT) -> str:
    """Return the URL fragment that shows a run's report among its artifacts."""
    return page(experiment_id, run_id, f"artifacts/{ARTIFACTS}/{report}")


def address(uri: str) -> str:
    """Return the address of a server's UI, without credentials."""
    return redact_uri(uri).partition("?")[0].rstrip("/")


def directions(uri: str, experiment_id: str, run_id: str) -> tuple[str | None, str]:
    """Return the link to the run's report if it has one, and words that say where the run is.

    The link into a store that has no server works only while `autograd-watch ui` is running.
    """
    uri = redact_uri(uri)
    report = report_page(experiment_id, run_id)
    if uris.is_server(uri):
        url = f"{address(uri)}/{report}"
        return url, url
    if not uris.has_no_ui(uri):
        return None, f"run {run_id} of experiment {experiment_id} {_on_a_service(uri)}"
    return f"{_LOCAL_UI}/{report}", f"the MLflow store {uris.sqlite_path(uri) or uri}"


def beside(url: str | None, other_page: str) -> str | None:
    """Return the link to another page of the UI that `url` is in.

    A managed service has addresses of another form, so for it the result is None.
    """
    server, separator, _ = (url or "").partition("/#/")
    return f"{server}/{other_page}" if separator else None


def _on_a_service(uri: str) -> str:
    """Return words that say where a managed service shows its runs."""
    name = uri.partition("?")[0].rstrip("/").rpartition("/")[2]
    if uris.scheme(uri) == "azureml":
        return f"in Azure ML studio, under the Jobs of workspace {name}"
    if uris.scheme(uri) == "arn" and ":sagemaker:" in uri:
        return f"on SageMaker. In its Studio, open MLflow and then {name}"
    return f"on {uri}"
