"""We keep nothing of the script's alive, run none of its code, and stay out of its sight."""

import collections
import contextlib
import gc
import io
import logging
import math
import pickle
import pkgutil
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autograd_watch
from autograd_watch.process import background
from tests.support.models import Net, loss_of, samples, sgd, train
from tests.support.processes import eventually


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


class Marked(torch.autograd.Function):
    """Its node holds `mark` for exactly as long as the graph lives."""

    @staticmethod
    def forward(context, x, mark):
        context.mark = mark
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, None


@pytest.mark.parametrize("steps_before", [0, 3, 40])
@pytest.mark.parametrize("how", ["optimizer", "by hand", "NaN", "each tensor", "scaler"])
def test_no_graph_or_batch_outlives_the_scripts_hold_on_it(
    watch, no_collections, steps_before, how
):
    model, scaler = Net(), torch.amp.GradScaler("cpu", enabled=how == "scaler")
    groups = {"by hand": [], "each tensor": [[weight] for weight in model.parameters()]}
    optimizers = [torch.optim.SGD(each, 0.1) for each in groups.get(how, [model.parameters()])]
    batches = iter(DataLoader(samples(400)[0], 4))
    for step in range(steps_before + 1):
        model.zero_grad()
        x, mark = next(batches), torch.ones(1)
        held = [weakref.ref(x), weakref.ref(mark)]
        loss = Marked.apply(model(x), mark).square().mean()
        scaler.scale(loss * (math.nan if how == "NaN" else 1)).backward()
        del x, mark, loss
        assert [each() for each in held] == [None, None], f"at step {step}"
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("rows", [1, 2])
def test_a_weight_can_be_resized_after_a_pass_with_no_step(watch, rows):
    table = nn.Embedding(rows, 4)
    optimizer = sgd(table)
    for _ in range(2):
        optimizer.step()
        table(torch.tensor([0])).sum().backward()
    optimizer.zero_grad()
    table.weight.data = torch.ones(3, 4)
    table(torch.tensor([0, 1, 1])).sum().backward()
    assert table.weight.grad[:, 0].tolist() == [1, 2, 0]
    optimizer.step()


def counting(base, calls):
    """A subclass that notes each call of a way to read it."""

    def noting(name):
        def method(self, *args):
            calls.append(name)
            return getattr(base, name)(self, *args)

        return method

    names = [
        n for n in "__getitem__ __iter__ __len__ items values keys".split() if hasattr(base, n)
    ]
    return type("Lazy", (base,), {name: noting(name) for name in names})


@pytest.mark.parametrize("base", [dict, collections.UserDict, collections.ChainMap, list, tuple])
def test_neither_a_batch_nor_its_dataset_is_read_through_the_users_code(base):
    def calls_in_training():
        calls = []
        kind = counting(base, calls)

        def collate(rows):
            x = torch.stack(rows)
            return kind([x] if base in (list, tuple) else {0: x})

        loader = DataLoader(counting(list, calls)(samples(24)[0]), 8, collate_fn=collate)
        optimizer = sgd(model := Net())
        for _ in range(4):
            for batch in loader:
                optimizer.zero_grad()
                model(batch[0]).square().mean().backward()
                optimizer.step()
        return calls

    unwatched = calls_in_training()
    autograd_watch.init(offline=True, save_batches=1)
    assert calls_in_training() == unwatched


def test_each_public_function_that_is_patched_still_pickles(watch):
    import timm.utils  # noqa: F401

    names = [
        name for name in autograd_watch.status().patches if name.replace(".", "").isidentifier()
    ]
    public = [name for name in names if "._" not in name and name != "torch.utils.weakref"]
    assert {"sys.exit", "torch.autograd.backward", "timm.utils.adaptive_clip_grad"} <= set(public)
    for function in map(pkgutil.resolve_name, public):
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_run_that_begins_only_at_the_end_leaves_no_patch(watch):
    model = Net()
    loss_of(model).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    assert len(watch.recording().steps()) == 1
    assert autograd_watch.status().patches == ()


def test_status_lists_every_change_to_torch_and_to_python():
    import _signal
    import sys

    def attributes():
        modules = [m for n, m in list(sys.modules.items()) if n.partition(".")[0] == "torch"]
        found = {}
        for module in [*modules, sys, _signal, threading]:
            for name, value in list(vars(module).items()):
                found[f"{module.__name__}.{name}"] = value
                if type(value) is type and value.__module__ == module.__name__:
                    found |= {f"{module.__name__}.{name}.{k}": v for k, v in vars(value).items()}
        return found

    train(model := Net(), sgd(model), 1)
    before = attributes()
    assert autograd_watch.status().patches == ()
    autograd_watch.init(offline=True)
    now = attributes()
    changed = {name for name, value in before.items() if now.get(name) is not value}
    changed.remove("torch.utils.hooks.RemovableHandle.next_id")  # Torch counts hooks.
    assert "torch.optim.optimizer.Optimizer.zero_grad" in changed
    assert changed <= set(autograd_watch.status().patches)
    autograd_watch.finish()
    assert autograd_watch.status().patches == ()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_function_that_seeds_can_be_scripted(watch):
    def noise():
        torch.manual_seed(3)
        return torch.rand(2)

    assert torch.equal(torch.jit.script(noise)(), noise())


@pytest.mark.skipif(torch.__version__ < "2.5", reason="there it points at torch even without us")
def test_a_schedulers_warning_points_at_the_script(watch):
    scheduler = torch.optim.lr_scheduler.StepLR(sgd(Net()), 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert [warning.filename for warning in caught] == [__file__]


class WriteOnly:
    def write(self, text):
        pass


class Failing:
    def write(self, text):
        raise RuntimeError("the log is closed")


@pytest.mark.parametrize(
    "stderr", [None, WriteOnly(), Failing(), io.BytesIO()], ids=lambda each: type(each).__name__
)
def test_printing_never_raises(watch, stderr):
    with contextlib.redirect_stderr(stderr):
        train(model := Net(), sgd(model), 3, loss_of=lambda m, n: loss_of(m, n) * math.nan)
        assert len(watch.recording().steps()) == 3


def test_none_of_our_threads_is_listed_even_after_it_has_logged(watch, monkeypatch):
    class ToLog:
        def write(self, text):
            logging.getLogger("script").warning(text)
            lines.append((text, threading.get_ident()))

    # Older MLflow gives the root logger a handler that writes to stderr, and so back to us.
    monkeypatch.setattr(logging.getLogger("script"), "propagate", False)
    lines, before = [], threading.enumerate()
    watch.options(stall_after=0.2)
    with contextlib.redirect_stderr(ToLog()), contextlib.ExitStack() as stack:
        logging.getLogger("script").addHandler(handler := logging.NullHandler())
        stack.callback(logging.getLogger("script").removeHandler, handler)
        optimizer = sgd(model := Net())
        for step in range(30):
            train(model, optimizer, 1)
            if step == 20:
                eventually(lambda: any("[stalled]" in text for text, _ in lines), seconds=30)
        assert background.any_running()
    assert {thread for _, thread in lines} - {threading.get_ident()}
    autograd_watch.finish()
    assert threading.enumerate() == before


def test_no_thread_is_added_while_a_run_is_delivered():
    before = threading.enumerate()
    autograd_watch.init()
    train(model := Net(), sgd(model), 30)
    assert background.any_running()
    assert threading.enumerate() == before
