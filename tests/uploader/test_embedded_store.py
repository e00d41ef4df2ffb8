"""The store that we make in a project's folder, and what the terminal says of it."""

import os
import subprocess
from pathlib import Path

import mlflow

import autograd_watch
from autograd_watch.store import connection, saved_view
from autograd_watch.uploader.sync import sync
from tests.report import runs
from tests.support.delivering import deliver
from tests.support.models import Net, sgd, train
from tests.support.processes import our_lines
from tests.support.servers import Store


def test_it_stays_out_of_git_and_keeps_its_reports_when_the_project_is_renamed(tmp_path):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("old [1]").mkdir()
    os.chdir("old [1]")
    runs.plain(".autograd_watch")
    assert sync([Path(".autograd_watch")], None)
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""
    os.chdir(tmp_path)
    Path("old [1]").rename("new")
    uri = f"sqlite:///{tmp_path}/new/mlflow.db"
    connection.client(uri)
    store = Store(uri)
    # By its URI, since older MLflow remembers a run's folder for as long as this process lasts.
    files = mlflow.artifacts.list_artifacts(f"{store.only_run().info.artifact_uri}/autograd_watch")
    assert "report.html" in [Path(each.path).name for each in files]


def test_a_healthy_run_prints_two_lines_and_no_dead_link(capsys):
    autograd_watch.init()
    train(model := Net(), sgd(model), 5)
    autograd_watch.finish()
    opening, closing = our_lines(capsys.readouterr().err)
    assert "mlflow.db" in opening
    assert closing.endswith("To see it, run: autograd-watch ui")
    assert "http" not in opening + closing


def test_a_run_that_dies_of_nan_is_not_green_and_its_finding_is_printed_once(watch, capsys):
    train(model := Net(), sgd(model), 9, loss_of=runs.spoiling("fc2.bias", 5))
    run = deliver(watch).only_run()
    assert (run.info.status, run.data.tags["watch.end"]) == ("FAILED", "finished")
    printed = capsys.readouterr().err
    assert printed.count("[nonfinite-backward]") == 1
    assert "1 finding (nonfinite-backward)" in printed


def test_the_saved_view_fits_a_tag_of_the_oldest_mlflow():
    assert max(map(len, saved_view.tags().values())) <= 5000
