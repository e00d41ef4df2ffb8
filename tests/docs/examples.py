"""The manual's code blocks."""

import os
import re
import shutil
from pathlib import Path

from tests.support.processes import COMMAND, ROOT, run

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(text, *languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def with_example(diff, *, cured):
    """train.py, with one half of a diff at its marked place."""
    kept = " +" if cured else " -"
    example = "\n".join(line[1:] for line in diff.splitlines() if line[:1] in kept)
    return (DOCS / "train.py").read_text().replace("# An example goes here.", example)


def follow(page, webhook=None):
    """Do as the page says, in the current folder. Each block is given with what was last printed.

    A diff changes train.py, and Python that begins with a comment such as `# mine.py` is saved as
    that file. Installing is left to the test's own set-up, and `ui` to its own tests.
    `webhook` takes the place of any web address in a command.
    """
    shutil.copy(DOCS / "train.py", ".")
    printed = ""
    for language, code in blocks((DOCS / page).read_text(), "sh", "python", "diff", ""):
        if language == "diff":
            Path("train.py").write_text(with_example(code, cured=True))
        elif language == "python" and (named := re.match(r"# (\w+\.py)\n", code)):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh" and not code.startswith(("pip ", "autograd-watch ui")):
            code = re.sub(r"https://[^\s\"]+", lambda _: webhook.url, code)
            path = os.pathsep.join([str(Path(COMMAND).parent), os.environ["PATH"]])
            done = run("bash", "-ec", code, failures="broken.py" in code, PATH=path)
            printed = done.stderr + done.stdout
        yield language, code, printed
