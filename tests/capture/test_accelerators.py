"""The path that never waits for the device.

It runs on CUDA where there is one. Elsewhere CPU tensors stand in: their results arrive late,
and reading one's value on the training path raises.
"""

import contextlib
import gc
import math
import types
import warnings
import weakref

import pytest
import torch
from torch import nn

from autograd_watch.capture.run import schedule, step_queue
from autograd_watch.core import errors
from autograd_watch.journal.reader import Reader, find
from autograd_watch.measure import torch_compat, transit
from autograd_watch.schema.records import Step
from tests.support.devices import StandIn
from tests.support.models import Net, samples
from tests.support.processes import eventually
from tests.support.truth import Truth

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


class Cuda:
    name = "cuda"

    @contextlib.contextmanager
    def no_waiting(self):
        """The test's own reference waits, so only warnings that arise in our files count."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            yield
            torch.cuda.set_sync_debug_mode("default")
        ours = [w for w in caught if "/autograd_watch/" in w.filename.split("tests")[-1]]
        assert not [str(w) for w in ours if w.filename != torch_compat.__file__]


@pytest.fixture(params=["busy", "idle", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request, monkeypatch):
    return Cuda() if request.param == "cuda" else StandIn(monkeypatch, request.param)


def loss_of(model, seed):
    x, y = samples(8, seed)
    weight = next(model.parameters())
    return nn.functional.cross_entropy(model(x.to(weight)).float(), y.to(weight.device))


def train(device, steps, *, scale=None, clip=None, passes=1, loss_of=loss_of, model=None, **more):
    model = (model or Net()).to(device.name)
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 0.01} | more)
    scaler = torch.amp.GradScaler(device.name, scale or 1, enabled=bool(scale))
    truth = Truth(model)
    with device.no_waiting():
        for step in range(steps):
            losses = [loss_of(model, step * passes + part) for part in range(passes)]
            for loss in losses:
                scaler.scale(loss).backward()
            truth.see(sum(losses), lr=0.01, scale=scaler.get_scale())
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return truth


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"passes": 3, "clip": 0.1},
        {"scale": 1024, "clip": 0.1},
        {"scale": 1024, "fused": True},
        {"lr": torch.tensor(0.01), "foreach": False},
    ],
    ids=str,
)
def test_every_figure_is_true_and_none_is_waited_for(watch, device, how):
    truth = train(device, 20, **how)
    recording = watch.recording()
    truth.check(recording)
    steps = recording.steps()
    assert steps.grad_norm_clipped.dropna().tolist() == pytest.approx(
        [0.1] * 20 * ("clip" in how), rel=1e-4
    )
    assert steps.loss_scale.dropna().tolist() == [1024] * 20 * ("scale" in how)
    assert (recording.findings, recording.notices) == ([], {})


def test_bfloat16_under_deterministic_algorithms(watch, device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        squared = lambda m, _: m(torch.ones(2, 6).to(m.fc1.weight)).float().square().mean()  # noqa: E731
        truth = train(device, 3, model=Net().bfloat16(), loss_of=squared)
    finally:
        torch.use_deterministic_algorithms(False)
    truth.check(watch.recording())


def test_a_fused_optimizers_skipped_step_is_counted(watch, device):
    def overflowing(model, step):
        loss = loss_of(model, step)
        loss.register_hook(lambda gradient: gradient * (1e38 if step == 2 else 1))
        return loss

    train(device, 5, scale=1024, fused=True, loss_of=overflowing)
    recording = watch.recording()
    assert recording.steps().skipped.tolist() == [False, False, True, False, False]
    assert recording.findings == []


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda model: (model.fc1.bias.sum() - 100).sqrt(), "nonfinite-forward"),
        (lambda model: (model.fc1.bias.sum() * 0).sqrt(), "nonfinite-backward"),
    ],
)
def test_a_nan_is_dated_exactly_and_the_next_gradients_are_described(watch, device, spoil, code):
    watch.options(every=1000)
    truth = train(device, 30, loss_of=lambda m, n: loss_of(m, n) + (spoil(m) if n == 5 else 0))
    recording = watch.recording()
    truth.check(recording)
    (finding,) = recording.findings
    assert (finding.code, finding.step, finding.count, finding.last_step) == (code, 5, 1, 29)
    if torch_compat.SHOWS_SAVED_TENSORS or code == "nonfinite-backward":
        assert finding.where[0].startswith("fc1")
    assert recording.tensors().nans.any()


def test_two_optimizers_that_accumulate_one_loss_wait_for_nothing(watch, device):
    model = Net().to(device.name)
    optimizers = [torch.optim.AdamW(layer.parameters()) for layer in (model.fc1, model.fc2)]
    with device.no_waiting():
        for step in range(40):
            for part in range(3):
                loss_of(model, 3 * step + part).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
    assert watch.recording().steps().passes.tolist() == [3] * 80


def test_a_batch_that_is_zeroed_without_a_mark_is_no_part_of_the_next_loss(
    watch, device, monkeypatch
):
    if device.name == "cpu":  # As CUDA's does, it leaves the versions as they were.
        monkeypatch.setattr(torch, "_foreach_zero_", lambda some: [t.data.zero_() for t in some])
    model = Net().to(device.name)
    optimizer, kept = torch.optim.AdamW(model.parameters(), fused=True), []
    with device.no_waiting():
        for batch in range(40):
            (loss := loss_of(model, batch)).backward()
            if batch != 4:
                kept.append(loss.detach())
                optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert watch.recording().steps().loss.tolist() == pytest.approx(list(map(float, kept)))


def test_results_that_a_driver_holds_back_are_asked_for_at_the_end(watch, monkeypatch):
    StandIn(monkeypatch)
    monkeypatch.setattr(transit.Transfer, "arrived", lambda self, wait=0: hasattr(self, "sent"))
    monkeypatch.setattr(transit.Transfer, "submit", lambda self: setattr(self, "sent", True))
    train(types.SimpleNamespace(name="cpu", no_waiting=contextlib.nullcontext), 3)
    assert len(watch.recording().steps()) == 3


@pytest.mark.parametrize(
    ("parameters", "early", "in_all"),
    [(10**8, 16, 64), (3 * 10**8, 8, 36), (10**9, 4, 20), (7 * 10**9, 2, 11)],
)
def test_a_large_model_gets_fewer_early_snapshots(parameters, early, in_all):
    plan, steps = schedule.Schedule(None), []
    plan.set_model_size(parameters)
    while plan.due_from < 4096:
        steps.append(plan.due_from)
        plan.taken(plan.due_from)
    assert steps[:early] == list(range(early))
    assert sum(step < 1024 for step in steps) == in_all
    assert [step for step in steps if step >= 1024] == [
        *range(1024, 2048, 128),
        *range(2048, 4096, 256),
    ]
    assert all(schedule.latest(step, None) == step for step in steps)


def test_dead_units_are_found(watch, device):
    model = Net()
    model.fc1.bias.data[2:] = -100
    train(device, 80, model=model)
    finding = watch.finding()
    assert (finding.code, finding.where, finding.numbers["dead"]) == ("dead-units", ["fc1"], 10)


def test_the_graph_of_a_pass_before_the_first_step_is_let_go(watch, device):
    """Its leaves would bring their stream into a CUDA graph's capture."""
    model = Net().to(device.name)
    optimizer = torch.optim.AdamW(model.parameters())

    def leaf():
        return torch.autograd.graph.get_gradient_edge(model.fc1.weight).node

    loss = loss_of(model, 0)
    leaf().metadata["old"] = True
    loss.backward()
    assert "old" in leaf().metadata
    del loss
    assert "old" not in leaf().metadata
    optimizer.step()


@pytest.mark.slow
def test_the_last_steps_are_written_while_training_pauses(watch, device):
    train(device, 3)
    found = lambda: [r for j in find(watch.root) for r in Reader(j).read() if isinstance(r, Step)]  # noqa: E731
    assert [step.step for step in eventually(lambda: len(found()) == 3 and found())] == [0, 1, 2]


def test_the_memory_that_results_land_in_is_used_again_and_never_freed(watch, monkeypatch):
    """Freeing pinned memory would abort a forked child."""
    made, build = [], transit.PinnedBuffer.__init__

    def noted(landing, *arguments):
        build(landing, *arguments)
        made.append(weakref.ref(landing.values))

    monkeypatch.setattr(transit.PinnedBuffer, "__init__", noted)
    device = StandIn(monkeypatch)
    monkeypatch.setattr(transit.Transfer, "arrived", lambda *_: True)
    transit._vacant.clear()
    train(device, 60)
    watch.recordings()
    transit._vacant.clear()
    gc.collect()
    assert 0 < len(made) < 5
    assert all(memory() is not None for memory in made)


def test_a_device_that_hangs_does_not_hold_up_the_exit(watch, monkeypatch):
    def hanging_from_step_8(model, step):
        if step == 8:
            monkeypatch.setattr(transit.Transfer, "arrived", lambda *_: False)
        return loss_of(model, step)

    monkeypatch.setattr(step_queue, "_LONGEST_WAIT", 0.01)
    train(StandIn(monkeypatch), 10, loss_of=hanging_from_step_8)
    recording = watch.recordings()[-1]
    assert "device-silent" in errors.printed_warnings
    assert [f.code for f in recording.findings] == ["record-incomplete"]


def overflow(loss):
    loss.register_hook(lambda gradient: gradient * math.inf)
    return loss


def half_precision(loss):
    """Scaling keeps a loss in float16 only if it has a dimension."""
    return (loss * 1000).half().reshape(1)


def to_nan(loss):
    return loss * math.nan


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({5: to_nan}, [5]),
        ({5: lambda loss: loss * math.inf}, [5]),
        ({5: lambda loss: loss * -math.inf}, [5]),
        ({4: overflow, 5: to_nan}, [5]),
        ({0: overflow, 1: to_nan, 2: to_nan}, [1]),
        ({4: overflow, 5: overflow}, []),
        ({5: half_precision}, []),
    ],
)
def test_under_a_loss_scaler_a_late_verdict_is_the_cpus(watch, request, changes, expected, fused):
    def found(device):
        changed = lambda model, step: changes.get(step, lambda x: x)(loss_of(model, step))  # noqa: E731
        train(device, 10, scale=1024, fused=fused, loss_of=changed)
        recording = watch.recordings()[-1]
        watch.options()
        assert recording.steps().query("not finite").step.tolist() == [
            step for step, change in changes.items() if change is not half_precision
        ]
        return [(finding.code.partition("-")[0], finding.step) for finding in recording.findings]

    on_cpu = types.SimpleNamespace(name="cpu", no_waiting=contextlib.nullcontext)
    expected = [("nonfinite", step) for step in expected]
    assert found(on_cpu) == expected
    late = Cuda() if torch.cuda.is_available() else StandIn(request.getfixturevalue("monkeypatch"))
    assert found(late) == expected
