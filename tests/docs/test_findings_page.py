"""Each finding has a heading, and an example whose mistake gives it and whose cure does not."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest

import autograd_watch
from autograd_watch.core.codes import CODES
from tests.docs import findings_page
from tests.docs.examples import DOCS, blocks, with_example
from tests.support.marks import needs_saved_tensors, quick_only
from tests.support.processes import COMMAND, run
from tests.support.servers import free_port

_, *parts = re.split(r"^### (.*)\n", (DOCS / "findings.md").read_text(), flags=re.MULTILINE)
SECTIONS = dict(zip(parts[::2], parts[1::2], strict=True))
EXAMPLES = {code: diff for code, text in SECTIONS.items() for _, diff in blocks(text, "diff")}
EXIT_STATUS = {"crashed": 1, "killed": 1, "stalled": 1, "replica-drift": 0, "resume-mismatch": 0}


def test_the_page_is_as_the_checks_would_write_it():
    hint = "run: python -m tests.docs.findings_page"
    assert (DOCS / "findings.md").read_text() == findings_page.text(), hint


def test_every_code_has_a_heading_and_all_but_one_an_example():
    assert sorted(SECTIONS) == sorted(CODES)
    assert set(CODES) - set(EXAMPLES) == {"record-incomplete"}


# These name another line, or none. docs/scorecard.md counts them.
IN_THE_VALUES = """nonfinite-input loss-spike saturated-units dead-units nonfinite-update
    overfitting end-token-ignored evaluation-mismatch evaluation-overlap input-scale
    output-collapse""".split()
IN_THE_CODE = """step-never-called gradient-spike replica-drift loss-relapse target-has-gradient
    updates-undone weights-changed-before-backward""".split()
OTHER_LINE = {*IN_THE_VALUES, *IN_THE_CODE}


def mistaken_line(code):
    """The number of the line that the example's cure changes, if it changes just one."""
    removed = [line[1:] for line in EXAMPLES[code].splitlines() if line.startswith("-")]
    if len(removed) != 1:
        return None
    lines = with_example(EXAMPLES[code], cured=False).splitlines()
    return len(lines) - lines[::-1].index(removed[0])


def assert_points_at_the_mistake(code, found):
    source = next(finding.source for finding in found if finding.code == code)
    if mistaken_line(code) is not None and code not in OTHER_LINE:
        assert (source["file"], source["line"]) == ("train.py", mistaken_line(code))


def in_this_process(script):
    os.environ["AUTOGRAD_WATCH_OFFLINE"] = "1"
    autograd_watch.init()
    with contextlib.suppress(SystemExit):
        exec(compile(script, "train.py", "exec"), {"__name__": "__main__"})
    autograd_watch.finish()
    return autograd_watch.load(".autograd_watch").findings


@needs_saved_tensors
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", quick_only(sorted(set(EXAMPLES) - set(EXIT_STATUS)), "dead-units"))
def test_an_example(code):
    found = in_this_process(with_example(EXAMPLES[code], cured=False))
    assert code in [finding.code for finding in found]
    assert_points_at_the_mistake(code, found)
    found = in_this_process(with_example(EXAMPLES[code], cured=True))
    assert [f for f in found if f.code == code or f.severity != "info"] == []


@pytest.mark.slow
@pytest.mark.parametrize("cured", [False, True])
@pytest.mark.parametrize("code", EXIT_STATUS)
def test_an_example_that_needs_a_process(code, cured):
    Path("train.py").write_text(with_example(EXAMPLES[code], cured=cured))
    command = [sys.executable, "train.py"]
    if code == "replica-drift":
        place = "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"
        command[1:1] = "-m", "torch.distributed.run", *place
    status = 0 if cured else EXIT_STATUS[code]
    watched = {"AUTOGRAD_WATCH": 1, "AUTOGRAD_WATCH_OFFLINE": 1}
    if code == "resume-mismatch":
        run(*command, code=1, **watched)
    done = run(*command, code=status, **watched)
    printed = done.stderr + run(COMMAND, "diagnose", "--fail-on", "never").stdout
    assert (f"[{code}]" in printed) != cured
    if not cured and mistaken_line(code) is not None and code not in OTHER_LINE:
        assert f"See train.py:{mistaken_line(code)}." in printed
