"""From MLflow's own pages to a finding's place, in Chromium and in Firefox."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

import autograd_watch
from autograd_watch.cli import main
from tests.report import runs
from tests.support.models import Net, loss_of, sgd, train
from tests.support.servers import Store

FIREFOX = Path(sys.prefix, "firefox/bin")

# The heat map's colours, but for those of the odd pixel at an edge.
CELL_COLOURS = """() => {
    const cells = document.getElementById("cells");
    const { data } = cells.getContext("2d").getImageData(0, 0, cells.width, cells.height);
    const counts = new Map();
    const opaque = new Uint32Array(data.buffer).filter((pixel) => pixel >>> 24 === 255);
    for (const pixel of opaque) counts.set(pixel, 1 + (counts.get(pixel) ?? 0));
    return [...counts.keys()].filter((pixel) => counts.get(pixel) > 100).sort();
}"""

pytestmark = pytest.mark.slow


@pytest.fixture
def sick(server, request, capsys):
    """A healthy run and a sick one; the sick one's id; and the link that `ui` prints for all."""
    for name, loss in (("well", loss_of), ("sick", runs.spoiling("fc2.bias", 25))):
        autograd_watch.init(tracking_uri=server, experiment=request.node.name, run_name=name)
        model = Net()
        train(model, sgd(model), 40, loss_of=loss)
        autograd_watch.finish()
    assert main(["ui", "--tracking-uri", server]) == 0
    links = re.findall(r"experiment's runs \(.*\): (\S+)", capsys.readouterr().err)
    return Store(server).runs(request.node.name)[-1].info, links[-1]


def expect_health_columns(page):
    columns = {"health": "error", "findings": "nonfinite-backward", "end": "finished"}
    for column, text in (columns | {"last_loss": "nan"}).items():
        cells = page.locator(f"[role=gridcell][col-id*='watch.{column}']")
        expect(cells.first).to_have_text(text, timeout=90_000)
    codes = page.locator("[role=gridcell][col-id*='watch.findings']").first
    expect(codes).to_have_css("width", "180px")


def test_in_an_experiment_of_the_users_the_printed_link_lists_the_sick_runs(
    server, mlflow, page, capsys
):
    for name, loss in (("sick", runs.spoiling("fc2.bias", 2)), ("well", loss_of)):
        with mlflow.start_run(run_name=name):
            autograd_watch.init()
            train(model := Net(), sgd(model), 5, loss_of=loss)
            autograd_watch.finish()
    assert main(["ui"]) == 0
    page.goto(re.findall(r"not healthy: (\S+)", capsys.readouterr().err)[-1])
    page.get_by_role("link", name="sick", exact=True).wait_for()
    expect(page.get_by_text("1 matching run")).to_be_visible()


def test_the_printed_view_shows_health_and_a_findings_link_opens_its_place(server, sick, page):
    info, link = sick
    page.set_viewport_size({"width": 1440, "height": 900})
    page.goto(link)
    expect_health_columns(page)
    page.get_by_role("button", name="Override saved view").click()
    page.reload()
    expect_health_columns(page)
    page.goto(f"{page.url}&compareRunsMode=CHART")
    page.get_by_text("At a glance").wait_for()
    loss_chart = page.locator(".js-plotly-plot").first
    assert loss_chart.evaluate("chart => chart.layout.yaxis.range") == [-3, 3]

    page.goto(f"{server}/#/experiments/{info.experiment_id}/runs/{info.run_id}")
    page.goto(page.get_by_role("link", name="step 25").evaluate("link => link.href"))
    report = page.frame_locator("iframe[src^='blob:']")
    report.get_by_role("treeitem", name="fc1.bias").click()
    report.locator("#charts canvas").first.press("Home")
    report.locator("#show-link").click()
    page.goto(report.locator("#link").input_value())
    expect(report.locator("#cursor")).to_have_text("step 0", timeout=90_000)
    expect(report.locator("#layer-name")).to_have_text("fc1.bias")


@contextlib.contextmanager
def firefox():
    from selenium import webdriver

    os.environ |= {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true"}
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = str(FIREFOX / "FirefoxApp/firefox")
    options.set_preference("network.dns.disabled", True)  # So that it can reach only an address.
    with webdriver.Firefox(
        options, webdriver.FirefoxService(str(FIREFOX / "geckodriver"))
    ) as opened:
        opened.set_window_size(1440, 1000)
        opened.implicitly_wait(90)
        yield opened


@pytest.mark.skipif(not FIREFOX.exists(), reason="tests/run installs Firefox with micromamba")
def test_in_firefox(server, sick, page, tmp_path):
    from selenium.webdriver import ActionChains, Keys

    info, _ = sick
    with firefox() as browser:

        def find(selector):
            return browser.find_element("css selector", selector)

        def where():
            find("#active-row")
            return [find(each).get_attribute("textContent") for each in ("#layer-name", "#cursor")]

        browser.get(f"{server}/#/experiments/{info.experiment_id}/runs/{info.run_id}")
        link = browser.find_element("link text", "step 25").get_attribute("href")
        browser.get(link)
        browser.switch_to.frame(find("iframe[src^='blob:']"))
        assert where() == ["fc2.bias", "step 25"]
        # Firefox tells the frame nothing of MLflow's address, so a command is offered.
        find("#show-link").click()
        command = f'autograd-watch ui {info.run_id} --at "layer=fc2.bias&step=25"'
        assert find("#link").get_property("value") == command

        (tmp_path / "report.html").write_text(runs.html(".autograd_watch"), encoding="utf-8")
        browser.get(f"{(tmp_path / 'report.html').as_uri()}#layer=fc1.bias&step=3")
        assert where() == ["fc1.bias", "step 3"]
        address, drawn = browser.current_url, browser.execute_script(f"return ({CELL_COLOURS})()")
        find("#findings button").click()
        ActionChains(browser).send_keys(Keys.ARROW_LEFT, "+").perform()
        assert where() == ["fc2.bias", "step 24"]
        assert find("#span option:checked").get_attribute("textContent").startswith("Steps ")
        ActionChains(browser).double_click(find("#cells")).perform()
        assert find("#span option:checked").get_attribute("textContent") == "Whole run"
        browser.save_screenshot(str(tmp_path / "firefox.png"))
    page.set_viewport_size({"width": 1440, "height": 900})
    page.goto(address)
    expect(page.locator("#cursor")).to_have_text("step 3")
    assert len(drawn) > 10
    assert drawn == page.evaluate(CELL_COLOURS)
