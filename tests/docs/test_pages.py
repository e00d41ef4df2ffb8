"""The manual's links lead somewhere, its commands exist, and its walks through a task work."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from autograd_watch import cli
from autograd_watch.core import config
from tests.docs.examples import PAGES, blocks, follow
from tests.support.servers import Store
from tests.support.webhook import webhook

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_page
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in readme.read_text()] == []


@each_page
def test_commands_and_variables_exist(page):
    options = {field.name.upper() for field in dataclasses.fields(config.Config)}
    assert set(re.findall(r"AUTOGRAD_WATCH_([A-Z_]+)", page.read_text())) <= options
    for _, code in blocks(page.read_text(), "sh"):
        for command in re.findall(r"\bautograd-watch (?!run )(.*)", code):
            cli._parser().parse_args(shlex.split(command, comments=True))


def is_like(shown, printed):
    """Figures, ids and line breaks may differ, and "..." stands for anything."""

    def plain(text):
        return " ".join(re.sub(r"\b[\da-f]{6,}\b|\d[\d.,e+-]*", "0", text).split())

    pattern = ".*".join(re.escape(plain(part)) for part in shown.split("..."))
    return re.search(pattern, plain(printed)) is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "tutorial.md",
        "nan.md",
        "loss-not-falling.md",
        "comparing.md",
        "checks.md",
        "ci.md",
        "loggers.md",
        "sweeps.md",
        "fine-tuning.md",
        "long-jobs.md",
        "ranks.md",
    ],
)
def test_a_walk_prints_what_its_page_shows(page):
    outputs = [(code, printed) for language, code, printed in follow(page) if not language]
    assert outputs
    for shown, printed in outputs:
        assert is_like(shown, printed), printed


def test_the_notebooks_example_runs():
    assert [language for language, _, _ in follow("notebooks.md")] == ["python"]


@pytest.mark.slow
def test_the_example_of_alerts_posts_a_test_and_nothing_for_a_healthy_run():
    with webhook() as server:
        list(follow("alerts.md", server))
    assert len(server.alerts) == 1


@pytest.mark.slow
def test_the_example_of_a_cluster_delivers_its_run():
    list(follow("clusters.md"))
    store = Store()
    assert len(store.steps(store.only_run(), "watch/loss")) == 336


@pytest.mark.slow
def test_the_example_of_the_report_writes_it():
    list(follow("report.md"))
    assert "checks passed" in Path("report.html").read_text()
