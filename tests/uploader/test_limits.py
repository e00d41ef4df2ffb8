"""Stores with limits. A gateway enforces each service's documented rule before a real server."""

import json
import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest
import torch

import autograd_watch
from autograd_watch.cli import main
from autograd_watch.core import errors
from autograd_watch.journal import format
from autograd_watch.journal.reader import find
from autograd_watch.journal.upload_state import UploadState
from autograd_watch.report import page
from autograd_watch.store import links
from autograd_watch.uploader import sync as sync_module
from autograd_watch.uploader.sync import sync
from tests.report.runs import told
from tests.support.gateway import Reply, refused
from tests.support.processes import eventually
from tests.support.servers import Store


class Job:
    """A model of 24 tensors, and its run behind the gateway."""

    def __init__(self, watch, gateway, server, name):
        watch.options(experiment=name)
        self.watch, self.gateway, self.store, self.name = watch, gateway, Store(server), name
        self.model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(12)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        gateway.up()

    def train(self, steps, value=1.0):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.randn(4, 8) * value).square().mean().backward()
            self.optimizer.step()

    def sync(self, finish=True):
        autograd_watch.finish() if finish else autograd_watch.load(self.watch.root)
        return sync([self.watch.root], self.gateway.url)

    @property
    def run(self):
        return self.store.only_run(self.name)

    @property
    def journal(self):
        return find(self.watch.root)[0]

    def files(self, folder="autograd_watch"):
        found = self.store.client.list_artifacts(self.run.info.run_id, folder)
        return sorted(Path(each.path).name for each in found)

    def text_of(self, name):
        path = self.store.client.download_artifacts(self.run.info.run_id, name, ".")
        return Path(path).read_text()

    def check(self, steps, health="ok", notices=()):
        run = self.run
        status = "FAILED" if health == "error" else "FINISHED"  # Its last step is NaN.
        assert (run.info.status, run.data.tags["watch.end"]) == (status, "finished")
        assert run.data.tags["watch.health"] == health
        stored, local = self.store.load(run), autograd_watch.load(self.watch.root)
        assert (len(stored.steps()), stored.status) == (steps, "FINISHED")
        assert list(stored.notices) == list(notices)
        assert stored.tensors().equals(local.tensors())
        finite = local.steps().dropna(subset="loss")
        last = [math.nan] if health == "error" else []
        assert self.store.values(run, "watch/loss") == finite.loss.tolist() + last


@pytest.fixture
def job(watch, gateway, server, request):
    return Job(watch, gateway, server, request.node.name)


def at_most(limit, kind):
    known = set()

    def rule(request):
        keys = {each["key"] for each in request.batch(kind)}
        if len(known | keys) > limit:
            return refused(f"a run has at most {limit} {kind}")
        known.update(keys)
        return None

    return rule


def test_fifty_metric_names_go_to_totals_first_and_some_are_left_for_later(job, capsys):
    job.gateway.rule = at_most(50, "metrics")
    job.train(5)
    assert job.sync(finish=False)
    for _ in range(5):  # Clipping brings a new total.
        job.optimizer.zero_grad()
        job.model(torch.randn(4, 8)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.01)
        job.optimizer.step()
    assert job.sync()
    job.check(10, notices=["store-refused"])
    assert job.store.steps(job.run, "watch/grad_norm_clipped") == list(range(5, 10))
    assert job.store.steps(job.run, "watch/layer_grad_norm/0.bias") == list(range(10))
    assert len(job.run.data.metrics) <= 45
    assert capsys.readouterr().err.count("[store-refused]") == 1
    job.gateway.rule = lambda request: None
    assert job.sync()
    assert job.store.steps(job.run, "watch/layer_zero_fraction/9.weight") == list(range(10))


@pytest.mark.slow
def test_few_rows_a_batch_few_params_and_refused_keys_cost_only_those(job):
    few_params = at_most(10, "params")

    def rule(request):
        rows = Counter(each["key"] for each in request.batch("metrics"))
        if max(rows.values(), default=0) > 25:
            return refused("too many rows of one metric")
        keys = [*rows, *(each["key"] for each in request.batch("tags"))]
        if any(key.endswith(("/lr", "/1.bias", "watch.findings")) for key in keys):
            return refused("no")
        return few_params(request)

    job.gateway.rule = rule
    job.train(60)
    assert job.sync()
    job.check(60)
    data = job.run.data
    assert (len(data.params), data.params["watch/optimizer"]) == (10, "SGD")
    assert len([key for key in data.metrics if "/layer_" in key]) == 46
    assert "watch/lr" not in data.metrics


@pytest.mark.slow
def test_a_proxys_limit_on_size_gives_a_thinner_report_and_the_journal_in_pieces(job):
    job.watch.options(every=1, experiment=job.name)
    limit = 200_000
    job.gateway.rule = lambda request: Reply(413) if len(request.body) > limit else None
    job.train(10)
    assert job.sync(finish=False)
    job.train(110)
    job.train(1, float("nan"))
    assert job.sync()
    assert len(autograd_watch.load(job.watch.root).html()) > limit
    assert format.segments(job.journal)[0].stat().st_size > 2 * limit
    job.check(121, "error")
    assert "store-refused" not in errors.printed_warnings
    reports = [r for r in job.gateway.requests if r.path.endswith("report.html") and r.body]
    assert job.text_of("autograd_watch/report.html").encode() == reports[-1].body
    by_hand = job.store.client.download_artifacts(job.run.info.run_id, "autograd_watch/journal")
    assert len(autograd_watch.load(by_hand).steps()) == 121


def write_once():
    written = set()

    def rule(request):
        if request.method == "PUT" and request.path in written:
            return Reply(409, "UserError: Resource Conflict")
        written.add(request.path) if request.method == "PUT" else None
        return None

    return rule


def test_a_store_that_replaces_no_file_ends_with_the_final_report_and_the_whole_journal(
    job, capsys
):
    job.gateway.rule = write_once()
    for steps in (10, 40):
        job.train(steps)
        assert job.sync(finish=False)
    assert job.files() == ["early_reports", "journal"]
    assert "early_reports/step-49.html" in job.run.data.tags["mlflow.note.content"]
    job.train(1, float("nan"))
    assert job.sync()
    job.check(51, "error")
    final = job.text_of("autograd_watch/report.html")
    info = job.run.info
    in_ui = links.report_page(info.experiment_id, info.run_id)
    whole = replace(told(job.watch.root), run_id=info.run_id, report_page=in_ui)
    assert final == page.render(whole)
    assert json.loads(job.text_of("autograd_watch/findings.json"))[0]["step"] == 50
    (job.journal / "delivery.json").unlink()
    assert job.sync()
    job.check(51, "error")
    assert "report-2.html" in job.run.data.tags["mlflow.note.content"]
    assert main(["ui", job.run.info.run_id, "--tracking-uri", job.gateway.url]) == 0
    assert "/report-2.html?" in capsys.readouterr().out


@pytest.mark.parametrize("failing", ["agw", "report.html", "metrics", "params"])
def test_a_kind_that_keeps_failing_holds_up_no_other(job, failing, monkeypatch):
    monkeypatch.setattr(sync_module, "_RETRY_SECONDS", 0)

    def rule(request):
        hit = request.batch(failing) or (request.method == "PUT" and request.path.endswith(failing))
        return Reply(500) if hit else None

    job.gateway.rule = rule
    job.train(5)
    assert not job.sync()
    run = job.run
    arrived = {
        "agw": bool(job.files("autograd_watch/journal")),
        "report.html": "report.html" in job.files(),
        "metrics": bool(run.data.metrics),
        "params": bool(run.data.params),
    }
    assert [kind for kind, there in arrived.items() if not there] == [failing]
    assert (run.info.status, run.data.tags["watch.health"]) == ("FINISHED", "ok")
    assert not UploadState.read(job.journal).covers(job.journal)
    job.gateway.rule = lambda request: None
    assert job.sync()
    job.check(5)
    assert UploadState.read(job.journal).covers(job.journal)


def test_a_stored_journal_that_lacks_its_end_says_so(job):
    job.train(5)
    assert job.sync(finish=False)
    job.gateway.rule = lambda request: Reply(400) if ".agw" in request.path else None
    job.train(5)
    assert job.sync()
    job.gateway.rule = lambda request: None
    stored = job.store.load(job.run)
    assert (len(stored.steps()), stored.status) == (5, "FINISHED")
    assert [finding.code for finding in stored.findings] == ["record-incomplete"]
    assert not UploadState.read(job.journal).covers(job.journal)


def test_a_proxy_that_refuses_everything_for_a_while_loses_nothing(job, monkeypatch):
    monkeypatch.setattr(sync_module, "_RETRY_SECONDS", 0)
    job.train(5)

    def rule(request):
        return Reply(400) if any(r.batch("metrics") for r in job.gateway.requests) else None

    job.gateway.rule = rule
    assert not job.sync()
    assert "store-refused" not in errors.printed_warnings
    job.gateway.rule = lambda request: None
    assert job.sync()
    job.check(5)


def busy_once(gateway, seconds):
    """Gives how long each request came after the one that was told to wait."""
    told = []

    def rule(request):
        if not told and request.batch("metrics"):
            told.append(request.time)
            return Reply(429, headers=[("Retry-After", str(seconds))])
        return None

    gateway.rule = rule
    return lambda: [r.time - told[0] for r in gateway.requests if r.time > told[0]]


def test_sync_waits_as_long_as_it_is_told_to(job):
    delays = busy_once(job.gateway, 3)
    job.train(5)
    assert job.sync()
    assert min(delays()) >= 3
    job.check(5)


def test_the_users_own_retries_hold(job, monkeypatch):
    monkeypatch.setattr(sync_module, "_RETRY_SECONDS", 0)
    os.environ |= {
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "4",
        "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    }
    os.environ["MLFLOW_HTTP_REQUEST_BACKOFF_JITTER"] = "0"
    job.gateway.rule = lambda request: Reply(502) if len(job.gateway.requests) <= 4 else None
    job.train(2)
    assert job.sync()


@pytest.mark.slow
def test_exit_waits_for_a_server_that_is_busy_at_the_end(job):
    delays = busy_once(job.gateway, 15)
    job.watch.options(offline=False, tracking_uri=job.gateway.url, experiment=job.name)
    job.train(5)
    autograd_watch.finish()
    assert min(delays()) >= 15
    job.check(5)


@pytest.mark.skipif(not hasattr(mlflow, "set_workspace"), reason="this MLflow has no workspaces")
def test_each_run_has_the_login_and_workspace_of_its_start_and_a_mended_login_is_tried(job):
    def rule(request):
        if request.path.endswith("server-info"):
            return Reply(200, {"workspaces_enabled": True})
        return Reply(401) if request.headers["Authorization"] == "Bearer expired" else None

    job.gateway.rule = rule
    job.watch.options(offline=False, tracking_uri=job.gateway.url, experiment=job.name)
    for token, workspace in (("expired", "team-a"), ("mended", "team-a"), ("other", "team-b")):
        os.environ |= {"MLFLOW_TRACKING_TOKEN": token, "MLFLOW_WORKSPACE": workspace}
        job.model = torch.nn.Linear(8, 1)
        job.optimizer = torch.optim.SGD(job.model.parameters(), 0.01)
        job.train(2)
        eventually(lambda: "delivery" in errors.printed_warnings)
    autograd_watch.finish()
    del os.environ["MLFLOW_WORKSPACE"]
    assert [run.info.status for run in job.store.runs(job.name)] == ["FINISHED"] * 3
    assert autograd_watch.status().url.endswith("&workspace=team-b")

    def logins():
        posts = [r.headers for r in job.gateway.requests if r.path.endswith("/log-batch")]
        return {(each["Authorization"], each["X-MLFLOW-WORKSPACE"]) for each in posts}

    assert logins() == {("Bearer mended", "team-a"), ("Bearer other", "team-b")}
    job.gateway.requests.clear()
    assert sync([job.journal], None)
    assert logins() == {("Bearer other", "team-a")}


def test_a_store_that_appends_gets_no_point_twice(watch):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    watch.options(tracking_uri="file:./runs here")
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    home = Path.cwd()
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(2)).square().backward()
        optimizer.step()
    autograd_watch.finish()
    for _ in range(2):
        assert sync([watch.root], None)
        next(watch.root.glob("*/delivery.json")).unlink()
    store = Store((home / "runs here").as_uri())
    assert store.steps(store.only_run(), "watch/loss") == [0, 1, 2, 3]
    assert os.listdir() == []
