"""What we ask of the device: launches, waits and memory."""

import math

import pytest
import torch
from torch import nn

import autograd_watch
from autograd_watch.core import errors
from autograd_watch.measure.backends import Backends, kernel_approval
from tests.null_cuda import counting, device
from tests.null_cuda.training import classify, fit, mlp
from tests.support import truth

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("is_behind", "most"), [(False, 8), (True, 32)])
def test_the_launches_of_a_step_of_gpt_2(watch, is_behind, most):
    launches = counting.step_of_gpt_2(is_behind)
    assert 0 < launches.total() <= most, launches
    assert device.our_waits() == {}


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_the_launches_and_memory_of_a_snapshot_of_gpt_2(is_deterministic):
    launches, scratch = counting.snapshot("gpt_2", is_deterministic)
    assert 0 < launches <= 1125
    assert scratch <= 64 << 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 3.0])
def test_a_snapshot_that_is_needed_at_once_is_true_and_takes_one_wait(dtype, scale):
    some = [(torch.randn(size) * 2.0 ** torch.randint(-30, 9, (size,))) for size in (9, 9, 70_000)]
    some[2][:3] = torch.tensor([math.nan, math.inf, 0.0])
    some = [each.to("cuda", dtype) for each in some]
    device.reset_counts()
    found = Backends("torch", must_wait=True).for_weight(some[0]).describe(some, scale)
    assert sum(device.our_waits().values()) == 1
    for stats, tensor in zip(found, some, strict=True):
        truth.check_statistics(stats.columns, truth.dense(tensor) / scale)


def test_a_frozen_float16_base_is_no_reason_to_wait(watch):
    model = mlp()
    model[0].half().requires_grad_(False)
    fit(model, steps=12, amp=torch.float16)
    assert device.our_waits() == {}
    assert watch.recording().steps().grad_norm.notna().sum() == 12


@pytest.mark.parametrize("option", [{"on_nonfinite": "skip"}, {"stop_on": "error"}], ids=str)
def test_a_guard_waits_once_in_a_step_even_in_a_snapshot(watch, option):
    watch.options(**option, every=2)
    fit(mlp(), steps=12)
    assert sum(device.our_waits().values()) == 12


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_guard_still_keeps_the_weights_and_the_step_and_names_the_origin(watch, where):
    def loss(model, step):
        value = classify(model, step)
        spoilt = (-value).log() if where == "forward" else (0 * value).sqrt()
        return spoilt if step == 4 else value

    watch.options(on_nonfinite="raise")
    model = mlp()
    with pytest.raises(autograd_watch.NonFiniteError, match=f"in {where}.*autograd-watch replay"):
        fit(model, loss)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_guard_stops_a_float64_model_that_is_clipped_and_names_the_origin(watch):
    device.lag.value = 0  # So each loss arrives before its backward pass.
    watch.options(on_nonfinite="skip")
    model = nn.Linear(8, 4).double().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(12):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8).double().cuda()).square().mean()
        (-loss if step == 9 else loss).log().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    assert "in forward by log" in watch.finding().message
    assert model.weight.isfinite().all()


def test_the_kernel_is_used_only_where_it_has_passed(monkeypatch, tmp_path):
    def is_used(kernels="auto"):
        backend = Backends(kernels, must_wait=False).for_weight(weight)
        return backend.prepare(weight) is not None

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_approval, "_DRIVER", driver := tmp_path / "driver")
    monkeypatch.setattr("autograd_watch.measure.backends.cuda.Kernel", lambda *_: object())
    driver.write_text("580.65")
    weight = torch.empty(1, device="cuda")
    assert not is_used()
    kernel_approval.approve(weight.device)
    assert is_used()
    assert not is_used("torch")
    with monkeypatch.context() as changed:
        changed.setattr(torch, "__version__", "3.0")
        assert not is_used()
    driver.write_text("590.44")
    assert not is_used()


def test_the_doctor_approves_no_kernel_whose_figures_are_wrong(monkeypatch, tmp_path):
    """A launch on the null device computes nothing, so here the kernel is as wrong as can be."""
    from autograd_watch.commands import device_check
    from autograd_watch.measure.backends.cuda_kernel import Kernel

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_approval, "_driver", lambda: "580.65")
    monkeypatch.setattr(device_check, "_SIZES", (1, 9, 40, 40))
    monkeypatch.setattr(device_check, "cost", lambda *_: iter(()))
    monkeypatch.setattr(Kernel, "_compile", lambda *_: None)
    cuda = torch.device("cuda")
    # With torch's operations standing in for a kernel that is right:
    assert all(is_well for is_well, _ in device_check._check("cuda", "fused"))
    assert kernel_approval.is_approved(cuda)
    monkeypatch.setattr(Kernel, "is_ready", lambda _: True)
    monkeypatch.setattr(Kernel, "_launch", lambda *_: None)
    assert not all(is_well for is_well, _ in device_check._check("cuda", "fused"))
    assert not kernel_approval.is_approved(cuda)
    errors.reset()


def test_a_run_with_dear_snapshots_says_once_what_would_help(watch, monkeypatch, capsys):
    monkeypatch.setattr("autograd_watch.measure.backends.cuda._MANY_VALUES", 1000)
    fit(mlp())
    assert "doctor" not in capsys.readouterr().err
    fit(nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 4)).cuda())
    assert capsys.readouterr().err.count("autograd-watch doctor --device cuda:0") == 1
