"""`autograd-watch ui`. tests/test_example.py looks at the UI itself."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from playwright.sync_api import expect

from autograd_watch.cli import main
from autograd_watch.store import links
from autograd_watch.uploader.mlflow import description
from autograd_watch.uploader.mlflow.remote import RemoteRun
from tests.report import runs
from tests.support.processes import eventually
from tests.support.servers import Store, free_port


@contextlib.contextmanager
def ui():
    port = free_port()
    command = [sys.executable, "-m", "autograd_watch", "ui", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
    assert process.returncode == 0

    def closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port))

    eventually(closed)


@pytest.mark.slow
def test_it_serves_the_store_that_the_run_went_to_until_it_is_stopped(capsys, tmp_path):
    uri = f"sqlite:///{tmp_path}/elsewhere/store.db"
    runs.awkward(".autograd_watch", tracking_uri=uri)
    assert main(["ui"]) == 2
    assert "autograd-watch sync" in capsys.readouterr().err
    assert not Path("elsewhere").exists()
    assert main(["sync"]) == 0
    store = Store(uri)
    run_id = store.only_run().info.run_id

    with ui() as link:
        assert link.startswith("http://127.0.0.1:")
        place = f"runs/{run_id}/artifacts/autograd_watch/report.html"
        assert link.endswith(f"{place}?workflowType=machine_learning")
        server = link.partition("/#")[0]
        assert main(["ui", run_id, "--tracking-uri", server]) == 0
        assert capsys.readouterr().out == f"{link}\n"
        assert main(["doctor", "--tracking-uri", server]) == 0
        assert f"{server} can be reached" in capsys.readouterr().out
        assert main(["ui", "--port", server.rpartition(":")[2]]) == 2
        assert "is in use" in capsys.readouterr().err

    assert main(["report", run_id, "--tracking-uri", uri, "-o", "-", "--table", "findings"]) == 0
    assert "nonfinite-backward" in capsys.readouterr().out

    marks = store.only_run().data.tags["watch.description"]

    def after_an_update(edited, marks=marks):
        store.client.set_tag(run_id, "mlflow.note.content", edited)
        store.client.set_tag(run_id, "watch.description", marks or "")
        if marks is None:
            store.client.delete_tag(run_id, "watch.description")
        link = links.report_page(store.only_run().info.experiment_id, run_id)
        remote = RemoteRun(uri, store.only_run(), mock.Mock())
        description.update(remote, description.text("50 checks passed", [], link))
        return store.only_run().data.tags["mlflow.note.content"]

    ours = store.only_run().data.tags["mlflow.note.content"]
    assert ours.startswith("**1 error.** [Open the report](#/")
    opening = ours.splitlines()[0].replace("1 error", "50 checks passed")
    assert after_an_update(f"{ours}\n\n- my note") == f"{opening}\n\n- my note"
    assert after_an_update(f"{ours}\n\n- my note", marks=None) == f"{opening}\n\n- my note"
    assert after_an_update(f"above\n{ours} beside") == f"above\n\n{opening}\n\nbeside"
    assert after_an_update(ours.replace(")\n", ") beside\n", 1)) == f"{opening}\n\nbeside"
    inside = ours.splitlines()[-1].replace(" at ", " (my doing) at ", 1)
    assert after_an_update(ours.replace(ours.splitlines()[-1], inside)) == f"{opening}\n\n{inside}"
    assert after_an_update("all mine") == "all mine"


@pytest.mark.slow
def test_it_shows_the_report_after_the_project_is_renamed(tmp_path, page):
    Path("old").mkdir()
    os.chdir("old")
    runs.plain(".autograd_watch", loss=runs.spoiling("fc2.bias", 5))
    assert main(["sync"]) == 0
    os.chdir(tmp_path)
    os.chdir(Path("old").rename("new"))
    with ui() as link:
        page.goto(link)
        report = page.frame_locator("iframe[src^='blob:']")
        expect(report.locator("#verdict")).to_have_text("1 error", timeout=90_000)
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [("", "no MLflow store at"), ("nonsense", "neither a journal's path nor")],
)
def test_with_nothing_to_show_it_starts_and_makes_nothing(words, cause, capsys, tmp_path):
    assert main(["ui", *words.split()]) == 2
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
