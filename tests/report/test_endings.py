"""A page is never silent about a restart or a dead job, and a comparison shares its axes."""

import argparse
import signal

import pytest
from playwright.sync_api import expect

import autograd_watch
from autograd_watch.journal.reader import find
from autograd_watch.report.live import JournalFollower
from tests.long_jobs.test_restarts import ALL, job
from tests.report import runs
from tests.support.models import loss_of
from tests.support.processes import TRAINING, python, script


def test_the_last_journal_of_a_resumed_run_says_that_it_is_a_part(show, tmp_path):
    job(12, save_at=10, dies=True)
    job(20, load=ALL)
    page = show(autograd_watch.load(find(tmp_path / ".autograd_watch")[-1]).html())
    expect(page.locator("#verdict")).to_contain_text("could not see the steps before its restart")
    expect(page.locator("#notices")).to_contain_text("only the part of the run since a restart")


def test_the_live_view_of_a_dead_job_says_that_it_was_killed(tmp_path):
    path = script(TRAINING, "train(3); import os; os.kill(os.getpid(), 9)")
    python(path, code=-signal.SIGKILL, AUTOGRAD_WATCH=1, AUTOGRAD_WATCH_OFFLINE=1)
    follower = JournalFollower(*find(tmp_path / ".autograd_watch"))
    data = follower()
    assert (data.digest.status, [each.code for each in data.findings]) == ("KILLED", ["killed"])
    assert follower() is None


def test_both_runs_histograms_have_one_axis(show):
    for folder, factor in (("a", 1), ("b", 1000)):
        runs.plain(
            folder,
            settings={"lr": 0.1 / factor},
            loss=lambda model, step, factor=factor: factor * loss_of(model, step),
        )
    page = show(autograd_watch.compare("a", "b").html())
    page.set_viewport_size({"width": 1366, "height": 657})
    page.locator("#findings button").first.click()
    for histograms in page.locator(".panel.grad canvas").all():
        expect(histograms).to_be_in_viewport(ratio=0.99)
    heights = page.locator(".panel.grad canvas").evaluate_all(
        """canvases => canvases.map(canvas => {
            const x = Math.round(canvas.width / 2);
            const { data } = canvas.getContext("2d").getImageData(x, 0, 1, canvas.height * 0.75);
            const isColoured = row => Math.abs(data[4 * row] - data[4 * row + 2]) > 40;
            return [...Array(data.length / 4).keys()].find(isColoured) / canvas.height;
        })"""
    )
    top_of_a, top_of_b = heights
    assert top_of_a - top_of_b > 0.25


@pytest.mark.slow
def test_a_comparison_lists_what_both_runs_have_found_and_shows_no_digest(show):
    def training(args):
        runs.plain(args.output_dir, loss=runs.spoiling("fc2.bias", 5))

    for folder in "ab":
        training(argparse.Namespace(output_dir=f"runs/{folder}"))
    page = show(autograd_watch.compare("runs/a", "runs/b").html())
    expect(page.locator("#findings b")).to_have_text(["Both: nonfinite-backward"])
    expect(page.locator("#changes")).to_have_text(
        "Set-up: args.output_dir differs, and its text is not on record"
    )
