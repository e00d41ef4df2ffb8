"""Writes docs/findings.md from the checks' docstrings: `python -m tests.docs.findings_page`."""

import inspect
import re
import sys

from autograd_watch.checks.engine.catalog import builtin_modules
from tests.docs.examples import DOCS

SECTIONS = [
    "nonfinite",
    "curves",
    "loss",
    "data",
    "modes",
    "invariants",
    "optimizer",
    "loop",
    "job",
]
INTRODUCTION = """\
<!-- `python -m tests.docs.findings_page` writes this page from autograd_watch/checks/builtin. -->
# Findings

Look up the code in square brackets: each has a heading here, with an example of the mistake (`-`)
and its cure (`+`).

```
autograd_watch: error [nonfinite-forward] step 412: NaN first produced in forward by log, just
after encoder.3.gate (its input was finite). The origin was observed. Check for values <= 0 there.
```

The examples go at the marked place in [train.py](train.py), and the tests run both halves of each.
[Verdicts and severities](diagnosis.md) explains the rest of a finding. You can
[add checks of your own](checks.md).
"""


def pages_by_section():
    """Each folder's docstring, with the docstring of each of its files by code."""
    found = {name: {} for name in SECTIONS}
    for module in builtin_modules():
        *_, folder, file = module.__name__.split(".")
        found.setdefault(folder, {})[file.replace("_", "-")] = module.__doc__.strip()
    return {
        inspect.getdoc(sys.modules[f"autograd_watch.checks.builtin.{folder}"]): pages
        for folder, pages in found.items()
    }


def text():
    index, body = ["| Group | Codes |", "| --- | --- |"], []
    for docstring, pages in pages_by_section().items():
        title = docstring.splitlines()[0]
        anchor = re.sub(r"\W+", "-", title.lower())
        index.append(f"| [{title}](#{anchor}) | {', '.join(f'`{code}`' for code in pages)} |")
        body.append(f"## {docstring}")
        body += [f"### {code}\n\n{page}" for code, page in pages.items()]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(index), *body]) + "\n"


if __name__ == "__main__":
    (DOCS / "findings.md").write_text(text())
