"""`autograd-watch report`, and what all commands have in common."""

import csv
import re
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import autograd_watch
from autograd_watch.cli import main
from tests.report import runs
from tests.support.truth import check_statistics, close, norm

HERE = ".autograd_watch"
TABLES = "steps norms grad weight activation epochs findings".split()


@pytest.mark.parametrize("command", "run ui sync report diagnose compare doctor".split())
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: autograd-watch {command}")


def test_the_tables_of_the_latest_run_are_true():
    runs.plain(HERE, 2, seed=1)
    truth = runs.plain(HERE, 4, activations=True, exclude="fc2.bias")
    for table in TABLES:
        assert main(["report", "--table", table.upper(), "-o", f"{table}.CSV"]) == 0
    exact = {name: lambda text: float(text or "nan") for name in ("norm", "min", "max")}
    found = {t: pd.read_csv(f"{t}.CSV", converters=exact) for t in TABLES}
    assert found["steps"].loss.tolist() == close([seen.loss for seen in truth.seen])
    assert {len(found[table]) for table in ("norms", "grad", "weight")} == {4 * 3}
    for row in found["norms"].itertuples():
        assert row.norm == close(norm(truth.seen[row.step].gradients[row.name]))
    for table, field in (("grad", "gradients"), ("weight", "weights")):
        for row in found[table].to_dict("records"):
            check_statistics(row, getattr(truth.seen[row["step"]], field)[row["name"]])
    outputs = autograd_watch.load(HERE).tensors("activation")
    assert found["activation"].norm.tolist() == outputs.norm.tolist() != []


def test_awkward_names_are_text_in_every_format(capsys):
    runs.awkward(HERE)
    for words in (
        "",
        "-f pdf",
        "-o one.png",
        "-f png -o all/",
        "--table norms",
        "--table findings -o f.csv",
    ):
        assert main(["report", *words.split()]) == 0
    written = ["report.html", "report.pdf", "one.png", "all", "report.csv", "f.csv"]
    assert capsys.readouterr().out.split() == written
    assert len(re.findall(rb"/Type /Page\b", Path("report.pdf").read_bytes())) == 3
    assert [Image.open(path).format for path in Path("all").iterdir()] == ["PNG"] * 3
    for name, column in (("report.csv", "name"), ("f.csv", "where")):
        with open(name, encoding="utf-8", newline="") as file:
            assert next(csv.DictReader(file))[column] == f"'{runs.AWKWARD}"


def test_a_damaged_journal_gives_what_it_has_and_says_so(capsys):
    runs.plain(HERE, 20)
    (segment,) = Path(HERE).glob("*/*.agw")
    data = bytearray(segment.read_bytes())
    data[data.index(b'"step":9,')] ^= 0xFF
    segment.write_bytes(data)
    assert main(["report", "-o", "-"]) == 0
    out, err = capsys.readouterr()
    assert [int(row.split(",")[1]) for row in out.splitlines()[1:]] == [*range(9), *range(10, 20)]
    assert "records are missing" in err
    assert "journal-damaged" in runs.told(HERE).digest.notices


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("report", "there is no run in '.autograd_watch'"),
        ("diagnose", "there is no run in '.autograd_watch'"),
        ("report nowhere", "neither a journal's path nor"),
        (f"report {'0' * 32}", "no MLflow store at"),
        ("report junk", "is not part of an autograd_watch journal"),
        ("report run -o a.docx", "cannot write .docx"),
        ("report run -o a.png -f pdf", "ends in .png"),
        ("report run --table grad -f html", "are for CSV"),
        ("report run -o missing/a.html", "no folder 'missing'"),
        ("report run -o junk/000000.agw/", "File exists"),
        ("compare", "has 0 runs"),
        ("compare run", "there is no run in"),
        ("compare run run -o junk", "is a folder"),
    ],
)
def test_a_mistake_gets_one_line_that_names_its_cause(words, cause, capsys):
    runs.write("run", runs.start())
    runs.write("junk")
    Path("junk/000000.agw").write_text("not a journal")
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert sorted(path.name for path in Path().iterdir()) == ["junk", "run"]
