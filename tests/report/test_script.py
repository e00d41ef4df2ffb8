"""What the report shows of the script: its terms, its numbers and its settings."""

import argparse
import math

import pytest
from playwright.sync_api import expect

import autograd_watch
from autograd_watch.report.page import render
from autograd_watch.report.report_data import replay
from autograd_watch.schema import records
from tests.report import runs
from tests.support.marks import needs_saved_tensors
from tests.support.models import Net, loss_of, sgd


def training(args):
    model = Net()
    optimizer = sgd(model)
    for step in range(6):
        optimizer.zero_grad()
        task, size = loss_of(model, step), model.fc1.weight.square().sum()
        if step == 5:
            task = (task - math.inf).sqrt()
        (task + args.decay * size).backward()
        optimizer.step()
        autograd_watch.log({"val_loss": 7 - step, runs.AWKWARD: step})


@needs_saved_tensors
def test_terms_metrics_and_settings(show, tmp_path):
    with runs.recorded(tmp_path / "run", record_text=True):
        training(argparse.Namespace(decay=0.25, note=runs.AWKWARD))
    page = show(runs.html(tmp_path / "run"))
    titles = page.locator("#charts b").all_inner_texts()
    assert titles[3:] == ["val_loss", "Term: task", "Term: size"]
    expect(page.locator('[data-key="term size"]')).to_contain_text("weight in the loss is 0.25.")
    expect(page.locator('[data-key="metric val_loss"] .value')).to_have_text("2")
    page.locator("#further summary").click()
    assert page.locator("#further b").first.text_content() == runs.AWKWARD
    page.locator("#settings summary").click()
    names, values = (page.locator(f"#settings {tag}").all_text_contents() for tag in ("dt", "dd"))
    settings = dict(zip(names, values, strict=True))
    assert (settings["args.decay"], settings["args.note"]) == ("0.25", runs.AWKWARD)


@pytest.mark.slow
def test_after_its_last_sample_a_curve_gives_that_sample(show):
    run = [runs.start(), runs.stream("w")]
    for at in range(10):
        run.append(runs.step(at, 1.0, loss=1.0))
        if at in (2, 6):
            values = [at / 8, 0.5 if at == 2 else math.nan]
            run.append(records.LossTerms("Net", at, 0.0, ["task", "size"], [1.0, 1.0], values))
    page = show(render(replay(run)))
    expect(page.locator("#charts .value")).to_have_text(["1", "0.75 at 6", "NaN or Inf at 6"])
    page.goto(f"{page.url}#step=5")
    expect(page.locator("#charts .value")).to_have_text(["1", "0.25 at 2", "0.5 at 2"])
    page.locator("#charts canvas").first.press("Home")
    expect(page.locator("#charts .value")).to_have_text(["1", "n/a", "n/a"])


def test_a_comparison_opens_with_the_settings_that_differ(show, tmp_path):
    for decay in (1, 2):
        with runs.recorded(tmp_path / str(decay)):
            training(argparse.Namespace(decay=decay))
    page = show(autograd_watch.compare(tmp_path / "1", tmp_path / "2").html())
    expect(page.locator("#changes")).to_have_text("Set-up: args.decay is 1 in A and 2 in B")
