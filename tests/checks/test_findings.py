"""Folding, and each place that a finding reaches."""

import csv
import json
import math
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from torch import nn

import autograd_watch
from autograd_watch.cli import main
from autograd_watch.core.config import Config
from autograd_watch.core.errors import ErrorGuard
from autograd_watch.recorder.terminal.reporter import ConsoleReporter
from autograd_watch.schema.findings import Finding
from tests.support import servers
from tests.support.delivering import deliver
from tests.support.marks import needs_saved_tensors
from tests.support.models import Net, loss_of, samples, sgd, train
from tests.support.processes import TRAINING, our_lines, script, start
from tests.support.truth import Truth, close, norm


def nan_at(*steps):
    def loss(model, step):
        spoilt = (model.fc2.bias * 0).sqrt().sum() if step in steps else 0
        return loss_of(model, step) + spoilt

    return loss


def exploding(model, step):
    x, _ = samples(8, step)
    return (model(x) - x[:, :3]).square().mean()


def test_a_cause_takes_in_its_consequences(watch):
    train(model := Net(), sgd(model, lr=5), 100, loss_of=exploding)
    recording = watch.recording()
    (finding,) = recording.findings
    first_bad = recording.steps().query("not finite").step.min()
    assert finding.code == "divergence"
    assert finding.step < first_bad
    assert f"Then, at step {first_bad}: " in finding.message
    assert recording.diagnose(["divergence"])[0].code == finding.consequences[0]


def test_a_finding_that_gets_worse_is_not_printed_again_in_full(capsys):
    reporter = ConsoleReporter(Config(), ErrorGuard())
    first = Finding("loss-spike", "warning", 7, [], "the loss jumped.", "Look at it.")
    worse = replace(first, severity="error", message="the loss jumped. Then, at step 9: NaN.")
    for finding in (first, first, worse, worse):
        reporter.announce([finding])
    assert capsys.readouterr().err.splitlines() == [
        "autograd_watch: warning [loss-spike] step 7: the loss jumped. Look at it.",
        "autograd_watch: error [loss-spike] step 7: as above. Then, at step 9: NaN. Look at it.",
    ]


def test_two_faults_are_two_findings(watch):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), Net())
    model[0].register_forward_hook(lambda module, given, out: out.detach())
    train(model, torch.optim.SGD([*model[0].parameters(), *model[2].parameters()], 0.1), 80)
    found = {finding.code: finding.where for finding in watch.recording().findings}
    assert found == {"no-gradient": ["0"], "not-in-optimizer": ["1"]}


def test_two_optimizers_on_one_loss_give_one_finding(watch):
    model = Net()
    optimizers = [sgd(model.fc1, lr=5), sgd(model.fc2, lr=5)]
    for step in range(30):
        model.zero_grad()
        exploding(model, step).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert watch.finding().code == "divergence"


def test_layers_in_a_plain_list(watch):
    model, hidden = Net(), [nn.Linear(6, 6) for _ in range(3)]
    loss = lambda m, step: m(nn.Sequential(*hidden)(samples(8)[0])).square().mean()  # noqa: E731
    train(model, sgd(model), 40, loss_of=loss)
    finding = watch.finding()
    assert (finding.code, finding.severity) == ("not-in-optimizer", "warning")
    assert "nn.ModuleList" in finding.advice


# Where the graph is hidden, a loss that changes its sign is taken for a policy loss.
@pytest.mark.parametrize("offset", [0, pytest.param(-100, marks=needs_saved_tensors)])
def test_a_spike_is_found_whatever_the_sign_of_the_loss(watch, offset):
    def loss(model, step):
        return loss_of(model, step) * (1000 if step in (100, 150) else 1) + offset

    watch.options(clip_norm=1)
    train(model := Net(), sgd(model), 300, loss_of=loss)
    finding = watch.finding()
    assert (finding.code, finding.step, finding.last_step) == ("loss-spike", 100, 150)
    assert finding.count == 2


def test_repeats_are_counted_and_said_once(watch, capsys):
    watch.options(on_nonfinite="skip")
    train(model := Net(), sgd(model), 120, loss_of=nan_at(*range(10, 110, 2)))
    (live,) = [line for line in our_lines(capsys.readouterr().err) if "[nonfinite" in line]
    assert live.startswith("autograd_watch: warning [nonfinite-backward] step 10: ")
    finding = watch.finding()
    assert (finding.count, finding.last_step) == (50, 108)
    (summary,) = our_lines(capsys.readouterr().err)
    assert "1 finding (nonfinite-backward)." in summary


@pytest.mark.parametrize("options", [{"ignore": "nonfinite-backward"}, {"console": "quiet"}])
def test_silence(watch, capsys, options):
    watch.options(**options)
    train(model := Net(), sgd(model), 5, loss_of=nan_at(2))
    assert len(watch.recording().findings) == ("console" in options)
    assert "[nonfinite" not in capsys.readouterr().err


@pytest.mark.slow
def test_stderr_has_it_while_training_goes_on_and_mlflow_is_down():
    ending = "model[0].bias.data[0] = float('nan'); train(2); input()"
    uri = f"http://127.0.0.1:{servers.free_port()}"
    job = start(script(TRAINING, "train(20)", ending), AUTOGRAD_WATCH=1, MLFLOW_TRACKING_URI=uri)
    assert any("error [nonfinite-update] step 19" in line for line in job.stderr)
    assert job.poll() is None
    job.communicate("\n")


def test_mlflow_and_the_command_have_the_same_findings(watch, server, capsys):
    name = '=cmd|" /C"!A0'
    model = Net()
    model.register_parameter(name, nn.Parameter(torch.ones(())))

    def loss(model, step):
        return nan_at(230)(model, step) + getattr(model, name).square()

    watch.options(experiment="findings", tracking_uri=server)
    train(model, sgd(model), 300, truth := Truth(model), loss)
    store = deliver(watch, server)
    run = store.only_run("findings")
    assert run.data.tags["watch.health"] == "error"
    assert run.data.tags["watch.findings"] == "nonfinite-backward"
    folder = Path(store.client.download_artifacts(run.info.run_id, "autograd_watch", "."))
    stored = json.loads((folder / "findings.json").read_text())
    assert stored == [asdict(finding) for finding in store.load(run).findings]
    capsys.readouterr()
    for words in ([], [run.info.run_id, "--tracking-uri", server]):
        assert main(["diagnose", "--json", *words]) == 1
        assert json.loads(capsys.readouterr().out) == stored

    (incident,) = (folder / "incidents").iterdir()
    rows = list(csv.DictReader(incident.read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == list(range(31, 251))
    assert f"'{name}" in rows[0]
    assert float(rows[0]["fc1.weight"]) == close(norm(truth.seen[31].gradients["fc1.weight"]))
    assert math.isnan(float(rows[199]["fc2.bias"]))


def test_a_resumed_run_keeps_its_earlier_findings(watch, mlflow):
    with mlflow.start_run() as run:
        for steps in (nan_at(2), loss_of):
            watch.options()
            train(model := Net(), sgd(model), 5, loss_of=steps)
            deliver(watch)
    assert mlflow.get_run(run.info.run_id).data.tags["watch.health"] == "error"


def test_the_commands_exit_status(watch, capsys):
    watch.options(on_nonfinite="skip")
    train(model := Net(), sgd(model), 5, loss_of=nan_at(2))
    autograd_watch.finish()
    statuses = {"": 1, "--fail-on error": 0, "--ignore nonfinite_backward": 0}
    statuses |= {"--ignore nan": 2, "no-such-run": 2, "0" * 32: 2}
    assert {words: main(["diagnose", *words.split()]) for words in statuses} == statuses
    assert capsys.readouterr().out.startswith("warning: 1 finding in 5 steps\nwarning [nonfinite")


def test_the_table_of_statistics(watch, capsys):
    watch.options(console="stats", exclude="*.bias")
    model = Net()
    model.unused, model.frozen = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    train(model, sgd(model), 1, truth := Truth(model))
    out, err = capsys.readouterr()
    header, *rows = (
        re.split(r"\s\s+", line.partition(": ")[2].strip()) for line in our_lines(err)[1:]
    )
    assert (out, header) == ("", ["step 0: gradients", "mean", "std", "norm", "zeros"])
    assert rows[2:] == [["unused.weight", "no gradient"], ["frozen.weight", "frozen or not read"]]
    for name, *figures in rows[:2]:
        values = truth.seen[0].gradients[name]
        expected = [values.mean(), values.std(), norm(values), 100 * (values == 0).mean()]
        assert [float(f.rstrip("%")) for f in figures] == pytest.approx(expected, 6e-3, 1e-9)
