"""A report makes sense to someone who has only the file, and a link shows what it names."""

from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from autograd_watch import __version__
from tests.report import runs
from tests.support.models import Net, loss_of, sgd, train


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    runs.plain(folder := tmp_path_factory.mktemp("faulty"), loss=runs.spoiling("fc2.bias", 5))
    return runs.html(folder)


@pytest.fixture(scope="module")
def two_streams(tmp_path_factory):
    with runs.recorded(folder := tmp_path_factory.mktemp("two")):
        critic, actor = Net(), nn.ModuleDict({"policy": Net()})
        optimizers = {critic: sgd(critic), actor.policy: sgd(actor)}
        for _ in range(12):
            for model, optimizer in optimizers.items():
                train(model, optimizer, 1)
    return runs.html(folder)


def follow(page, place):
    page.goto(f"{page.url.partition('#')[0]}#{place}")


def test_it_says_what_made_it_and_explains_each_finding(show, faulty):
    page = show(faulty)
    expect(page.locator("footer")).to_contain_text(f"autograd_watch {__version__}")
    page.locator("#findings summary").click()
    expect(page.locator("#findings details p").first).to_contain_text("The loss was finite")
    expect(page.locator("#findings pre .removed").first).to_be_visible()


def test_the_verdict_and_the_findings_show_with_scripts_off(tab):
    runs.awkward("run")
    Path("report.html").write_text(runs.html("run"), encoding="utf-8")
    context = tab.context.browser.new_context(java_script_enabled=False)
    page = context.new_page()
    page.goto(Path("report.html").resolve().as_uri())
    text = page.inner_text("body")
    assert page.locator("img").count() == 0
    context.close()
    assert text.startswith("1 error")
    assert "[nonfinite-backward] step 1" in text
    assert "<img src=x onerror=boom()>" in text


@pytest.mark.parametrize("width", [390, 700, 1280])
def test_a_link_brings_a_layer_of_another_stream_into_view(show, two_streams, width):
    page = show(two_streams, width)
    page.set_viewport_size({"width": width, "height": 500})
    follow(page, "layer=policy.fc2.weight&step=3")
    expect(page.locator("#layer-name")).to_have_text("policy.fc2.weight")
    expect(page.locator(".grad canvas")).to_be_in_viewport()
    expect(page.locator("#lost")).to_be_empty()
    assert page.locator("#stream").bounding_box()["width"] > 60
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_link_keeps_its_range_and_its_figure_and_says_what_is_missing(show, faulty):
    page = show(faulty)
    follow(page, "from=2&to=8")
    expect(page.locator("#span option:checked")).to_contain_text("2")
    page.locator("#measure").select_option("Zero share")
    page.wait_for_url("**figure=Zero*")
    page.reload()
    expect(page.locator("#measure")).to_have_value("Zero share")
    follow(page, "layer=gone&step=5000")
    expect(page.locator("#lost")).to_have_text("This report has no layer gone and no step 5,000.")
    page.locator("#cells").click()
    expect(page.locator("#lost")).to_be_empty()


def test_the_keys_work_after_a_click_on_a_finding(show, faulty):
    page = show(faulty)
    page.locator("#findings button").click()
    expect(page.locator("#layer-name")).to_have_text("fc2.bias")
    page.keyboard.press("ArrowUp")
    expect(page.locator("#layer-name")).to_have_text("fc2.weight")
    page.keyboard.press("Home")
    expect(page.locator("#cursor")).to_have_text("step 0")


def test_a_layer_that_is_in_no_optimizer_is_said_to_have_no_record(show):
    with runs.recorded("run"):
        model = Net()
        train(model, torch.optim.SGD(model.fc2.parameters(), 0.1), 40, loss_of=loss_of)
    page = show(runs.html("run"))
    page.locator("#findings button").first.click()
    expect(page.locator("#layer-name")).to_have_text("fc1")
    expect(page.locator("#panels")).to_contain_text("that the optimizer holds")


def test_a_drag_survives_newer_data(show, faulty):
    page = show(faulty)
    box = page.locator("#charts canvas").first.bounding_box()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 20)
    page.evaluate("() => { afterAnyDrag().then(() => present(view.data)); }")
    page.mouse.up()
    expect(page.locator("#span option:checked")).to_contain_text("Steps")


@pytest.mark.slow
def test_the_bar_hides_nothing_and_using_it_does_not_scroll(show, faulty):
    page = show(faulty, 320)
    page.set_viewport_size({"width": 320, "height": 400})
    page.locator("#findings button").click()
    assert is_below_the_bar(page, "#layer-name")
    top = page.evaluate("scrollY")
    page.locator("#show-link").click()
    expect(page.locator("#link")).to_be_focused()
    assert page.evaluate("scrollY") == top
    page.set_viewport_size({"width": 1280, "height": 400})
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.locator("footer")).to_be_in_viewport()
    assert is_below_the_bar(page, "#layer-name")


def is_below_the_bar(page, selector):
    bar = page.locator("#bar").bounding_box()
    return page.locator(selector).bounding_box()["y"] >= bar["y"] + bar["height"]


@pytest.mark.slow
def test_an_overflow_that_a_scaler_skipped_is_not_shown_in_red(show):
    with runs.recorded("run"):
        model, scaler = Net(), torch.amp.GradScaler("cpu")
        optimizer = sgd(model)
        scaler.scale(runs.spoiling("fc1.weight", 0)(model, 0)).backward()
        scaler.step(optimizer)
    page = show(runs.html("run"))
    expect(page.locator(".grad figcaption")).to_contain_text("in an update that was skipped")
    grey = page.locator("#about").evaluate("text => getComputedStyle(text).color")
    expect(page.locator(".grad .alarm")).to_have_css("color", grey)
