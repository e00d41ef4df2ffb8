"""Links into the report, the live view, and what the page keeps while the reader moves about."""

import contextlib
import math
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect

import autograd_watch
from autograd_watch.cli import main
from autograd_watch.report import places
from autograd_watch.report.page import render
from autograd_watch.report.report_data import replay
from autograd_watch.schema import records
from autograd_watch.schema.findings import Finding
from tests.report import runs
from tests.report.reading import place
from tests.support.models import Net, loss_of, sgd, train
from tests.support.processes import environment


def two_streams():
    found = [runs.start()]
    for name, layers in (("Generator", ["a.w", runs.AWKWARD]), ("Critic", ["b.w", "a.w"])):
        found.append(records.Stream(name, name, "SGD", {}, layers, [[4]] * 2, ["float32"] * 2))
        steps = (runs.step(at, 1.0, 2.0, loss=1.0) for at in range(200))
        found += (records.Step(**vars(step) | {"stream": name}) for step in steps)
    return render(replay(found))


def where(page):
    chosen = (page.locator(each).text_content() for each in ("#layer-name", "#cursor"))
    return page.locator("#stream").input_value(), *chosen, page.evaluate("view.range")


def test_the_address_follows_the_reader_and_survives_a_reload(show):
    page = show(two_streams())
    assert "#" not in page.url
    page.locator("#cells").click(position=place(page, runs.AWKWARD, 57))
    page.keyboard.press("+")
    before = where(page)
    assert before == ("Generator", runs.AWKWARD, "step 57", [7, 107])
    page.wait_for_url(lambda url: "from=7" in url)
    assert places.in_link(page.url)["layer"] == runs.AWKWARD
    page.reload()
    expect(page.locator("#cursor")).to_have_text("step 57")
    assert where(page) == before
    page.click("#show-link")
    assert places.in_link(page.locator("#link").input_value()) == places.in_link(page.url)


def test_a_findings_link_opens_its_stream_module_and_step(show):
    page = show(two_streams())
    finding = Finding("dead-units", "error", 31, ["b"], "", "", stream="Critic")
    page.goto(f"{page.url}#{places.encoded(places.of_finding(finding, with_stream=True))}")
    expect(page.locator("#cursor")).to_have_text("step 31")
    assert where(page)[:2] == ("Critic", "b.w")


def test_a_link_that_does_not_fit_the_run_says_so(show):
    page = show(two_streams())
    page.goto(f"{page.url}#layer=<b>gone&step=1,000,000&from=x")
    expect(page.locator("#lost")).to_have_text(
        "This report has no layer <b>gone and no step 1,000,000."
    )
    assert where(page) == ("Generator", "a.w", "step 199", [0, 199])


def test_switching_streams_keeps_the_zoom_step_and_layer(show):
    page = show(two_streams())
    page.locator("#cells").click(position=place(page, "a.w", 120))
    page.keyboard.press("+")
    before = where(page)
    page.select_option("#stream", "Critic")
    assert where(page) == ("Critic", *before[1:])


def test_the_theme_is_remembered(show):
    page = show(two_streams())
    page.click("#theme")
    page.reload()
    expect(page.locator("html")).to_have_class("dark")
    page.evaluate("localStorage.clear()")


def test_a_frame_with_no_address_offers_a_command(show):
    runs.plain(".autograd_watch", 5)
    page = show(
        f'<p id="verdict">Notebook</p>{autograd_watch.load(".autograd_watch")._repr_html_()}'
    )
    frame = page.frame_locator("iframe")
    frame.locator("#show-link").click()
    (journal,) = Path(".autograd_watch").glob("2*")
    command = f'autograd-watch ui {journal.name} --at "layer=fc1.weight&step=4"'
    expect(frame.locator("#link")).to_have_value(command)


def test_a_running_runs_page_says_how_old_it_is_and_how_to_get_a_newer_one(show):
    step = records.Step(**vars(runs.step(0, 1.0)) | {"time": 1e9})
    page = show(render(replay([runs.start(), runs.stream("w"), step])))
    expect(page.locator("#age")).to_contain_text("Sept 2001")
    expect(page.locator("#age")).to_contain_text("hours ago")
    expect(page.locator("#age")).to_contain_text("autograd-watch ui one --live")


@contextlib.contextmanager
def live(*arguments):
    command = [sys.executable, "-m", "autograd_watch", "ui", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment({})) as ui:
        try:
            yield ui.stdout.readline().strip()
        finally:
            ui.terminate()
    assert ui.returncode == 0


def test_the_live_view_keeps_up_and_keeps_the_readers_place(watch, show):
    model = Net()
    train(model, optimizer := sgd(model), 20)
    autograd_watch.load(watch.root)  # It writes what is waiting.
    page = show(two_streams()).context.browser.new_page()
    with live("--port", "0", "--at", "'layer=fc2.bias&step=7'") as link:
        page.goto(link)
        expect(page.locator("#age")).to_contain_text("Live")
        page.select_option("#measure", "Zero share")
        train(model, optimizer, 10, loss_of=lambda m, n: loss_of(m, n) * math.nan)
        autograd_watch.finish()
        expect(page.locator("#about")).to_contain_text("finished", timeout=90_000)
        expect(page.locator("#verdict")).to_have_text("1 error")
        expect(page.locator("#about")).to_contain_text("30 steps")
        assert where(page) == ("Net", "fc2.bias", "step 7", [0, 29])
        assert page.locator("#measure").input_value() == "Zero share"
        watch.options(run_name="the next")
        train(model := Net(), sgd(model), 3)
        expect(page.locator("#title")).to_have_text("the next", timeout=90_000)
        request = urllib.request.Request(link, headers={"Host": "elsewhere.example"})
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(request)
    expect(page.locator("#age")).to_contain_text("No longer live", timeout=90_000)
    page.close()


@pytest.mark.slow
def test_the_live_view_waits_for_a_folders_first_run(show):
    command = [sys.executable, "-m", "autograd_watch", "ui", "--live", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment({}), **pipes) as ui:
        try:
            assert "Waiting for one" in ui.stderr.readline()
            runs.plain(".autograd_watch", run_name="the first")
            page = show(two_streams()).context.browser.new_page()
            page.goto(ui.stdout.readline().strip())
            expect(page.locator("#title")).to_have_text("the first", timeout=90_000)
            page.close()
        finally:
            ui.terminate()
    assert ui.returncode == 0


def test_a_place_that_is_none_is_refused(capsys):
    assert main(["ui", "--at", "fc1"]) == 2
    assert "layer=fc1&step=40" in capsys.readouterr().err
