"""A NaN's origin on a device that is never waited for is the one that the CPU gives."""

import contextlib
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autograd_watch
from autograd_watch.capture.probes.nonfinite import outline, saved_tensor_monitor
from autograd_watch.measure import transit
from tests.benchmarks.scorecard import tasks
from tests.support.devices import StandIn
from tests.support.marks import needs_saved_tensors
from tests.support.models import Net, samples

pytestmark = needs_saved_tensors
DEVICES = ["busy", "idle", *["cuda"] * torch.cuda.is_available()]


def entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def between(change):
    return lambda model, x, y: F.cross_entropy(model.fc2(change(model.fc1(x))), y)


def after_a_bad_update(model, x, y):
    model.fc2.weight.data[0, 0] = math.nan
    return entropy(model, x, y)


FAULTS = {
    "data": ("input", lambda m, x, y: entropy(m, x.index_fill(0, y[:1], math.nan), y)),
    "target": ("input", lambda m, x, y: F.mse_loss(m(x), x[:, :3] / 0)),
    "log": ("forward", between(torch.log)),
    "sqrt": ("forward", between(torch.sqrt)),
    "division": ("forward", between(lambda h: h / (h - h))),
    "log and a mean": ("forward", lambda m, x, y: m(x).log().sum() / (y >= 0).sum().float()),
    "overflow": ("forward", between(lambda h: (h * 1e4).exp())),
    "masked row": ("forward", between(lambda h: h.masked_fill(h == h, -math.inf).softmax(1))),
    "no labels": ("forward", lambda m, x, y: entropy(m, x, y * 0 - 100)),
    "backward": ("backward", lambda m, x, y: entropy(m, x, y) + (m.fc1(x) * 0).sqrt().sum()),
    "update": ("update", after_a_bad_update),
}


def findings(watch, fault, device="cpu", at=25, passes=1, waiting=contextlib.nullcontext):
    watch.options(every=1000)
    torch.manual_seed(0)
    model = Net().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    batches = [[each.to(device) for each in samples(8, seed)] for seed in range(32)]
    with waiting():
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            for part in range(passes):
                (fault if (step, part) == (at, passes // 2) else entropy)(model, *batch).backward()
            optimizer.step()
    return watch.recordings()[-1].findings


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAULTS)
def test_the_phase_step_layer_and_operation_are_the_cpus(watch, monkeypatch, name, device, passes):
    phase, fault = FAULTS[name]
    (expected,) = findings(watch, fault, passes=passes)
    assert expected.code == f"nonfinite-{phase}"
    if device == "cuda":
        (found,) = findings(watch, fault, "cuda", passes=passes)
    else:
        strict = StandIn(monkeypatch, device).no_waiting
        (found,) = findings(watch, fault, passes=passes, waiting=strict)
    assert (found.code, found.step, found.where) == (expected.code, expected.step, expected.where)
    # A graph that had a finite loss in time is not looked at, and this sqrt is in no other.
    unknown = [None] if name == "backward" and device != "busy" else []
    assert found.numbers["operation"] in [expected.numbers["operation"], *unknown]


def test_an_update_at_a_snapshot_is_observed_even_on_the_last_step(watch, monkeypatch):
    device, model = StandIn(monkeypatch), Net()
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with device.no_waiting():
        entropy(model, samples(8)[0] * 0, samples(8)[1]).backward()
        optimizer.step()
    finding = watch.finding()
    assert (finding.code, finding.step, finding.where[0]) == ("nonfinite-update", 0, "fc1.weight")
    assert finding.numbers["observed"]


def too_large_to_read(watch, monkeypatch, steps, scaler, bad_steps):
    monkeypatch.setattr(saved_tensor_monitor, "BUDGET", 4000)
    device, task = StandIn(monkeypatch), tasks.vit()
    optimizer, step = torch.optim.Adam(task.model.parameters()), 0
    task.layer("blocks.1.act").register_forward_hook(
        lambda _, given, output: given[0].log() if step in bad_steps else None
    )
    with device.no_waiting():
        for step in range(steps):  # noqa: B007
            optimizer.zero_grad()
            scaler.scale(entropy(task.model, *task.batch())).backward()
            scaler.step(optimizer)
            scaler.update()
    return watch.recording().findings


def test_a_model_that_is_too_large_to_read_gets_a_bound_and_says_so(watch, monkeypatch):
    off = torch.amp.GradScaler("cpu", enabled=False)
    (finding,) = too_large_to_read(watch, monkeypatch, 30, off, [20])
    assert (finding.code, finding.step, finding.where) == (
        "nonfinite-forward",
        20,
        ["blocks.1.down"],
    )
    assert (finding.numbers["operation"], finding.numbers["observed"]) == (None, False)
    assert "there or earlier" in finding.message


@pytest.mark.parametrize("bad_steps", [[20, 40], range(20, 32)], ids=str)
def test_if_the_weights_survive_it_the_next_one_is_traced_in_full(watch, monkeypatch, bad_steps):
    found = too_large_to_read(watch, monkeypatch, 50, torch.amp.GradScaler("cpu"), bad_steps)
    exact = [f for f in found if f.numbers.get("operation") == "log"]
    assert [finding.where for finding in exact] == [["blocks.1.up"]]


def test_a_device_that_keeps_up_costs_no_walk(watch, monkeypatch):
    StandIn(monkeypatch, "idle")
    added = []
    monkeypatch.setattr(
        outline.OutlineBuilder, "_add_saved", lambda *arguments: added.append(arguments)
    )
    assert (findings(watch, entropy), added) == ([], [])


def test_trace_nonfinite_false_asks_the_device_for_nothing(monkeypatch):
    StandIn(monkeypatch)
    monkeypatch.setattr(saved_tensor_monitor, "AsyncScalar", None)
    autograd_watch.init(offline=True, trace_nonfinite=False)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    FAULTS["log"][1](model, *samples(8)).backward()
    optimizer.step()
    (finding,) = autograd_watch.load(".autograd_watch").findings
    assert (finding.code, finding.where) == ("nonfinite-forward", [])


def test_flags_keep_no_activation_or_model_alive(watch, monkeypatch):
    StandIn(monkeypatch)
    model = nn.Sequential(Net(), nn.Tanh())
    optimizer = torch.optim.Adam(model.parameters())
    output = model(samples(8)[0])
    output.sum().backward()
    held = [weakref.ref(output), weakref.ref(model[0].fc1.weight)]
    optimizer.step()
    del output, model, optimizer
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_a_loss_that_arrives_during_the_walk_lifts_the_budget(watch, monkeypatch):
    def arrives_when_asked_again(scalar):
        scalar.asked = getattr(scalar, "asked", 0) + 1
        return value(scalar) if scalar.asked > 1 else None

    value = transit.AsyncScalar.value
    StandIn(monkeypatch, "idle")
    monkeypatch.setattr(transit.AsyncScalar, "value", arrives_when_asked_again)
    monkeypatch.setattr(saved_tensor_monitor, "BUDGET", 10)
    (finding,) = findings(watch, FAULTS["log"][1])
    assert (finding.numbers["operation"], finding.numbers["observed"]) == ("log", True)
