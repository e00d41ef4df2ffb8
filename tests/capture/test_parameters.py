"""Every kind of parameter, through a real training step; and their names."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

from autograd_watch.capture.params import heap
from tests.support.models import Net, loss_of, samples, sgd, train
from tests.support.truth import Truth


def names(recording):
    return recording.streams().names[0]


def squares(model, seed):
    return sum((p * p.conj()).real.double().sum() * (seed + 1) for p in model.parameters())


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
        torch.complex64,
        torch.complex128,
    ],
)
def test_dtypes_with_odd_shapes(watch, dtype):
    shapes = {"scalar": (), "empty": (0, 3), "matrix": (5, 7)}
    model = nn.ParameterDict({name: torch.randn(s, dtype=dtype) for name, s in shapes.items()})
    model["transposed"] = torch.randn(4, 9, dtype=dtype).T
    model["image"] = torch.randn(2, 3, 4, 4, dtype=dtype).to(memory_format=torch.channels_last)
    train(model, sgd(model, lr=0.05), 3, truth := Truth(model), squares)
    truth.check(watch.recording())


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1e30),
        (torch.float32, 1e-30),
        (torch.float64, 1e250),
        (torch.float64, 1e-250),
    ],
)
def test_huge_and_tiny_gradients_are_finite(watch, dtype, size):
    model = nn.Linear(50, 2).to(dtype)
    truth = Truth(model)
    train(model, sgd(model, lr=0), 2, truth, lambda m, seed: squares(m, seed) * size)
    recording = watch.recording()
    truth.check(recording)
    assert recording.steps().finite.all()
    assert (recording.steps().grad_norm > size / 10).all()


def test_a_sparse_embedding(watch):
    model = nn.Embedding(500, 4, sparse=True)
    optimizer, truth = torch.optim.SparseAdam(list(model.parameters())), Truth(model)
    train(model, optimizer, 3, truth, lambda m, seed: m(torch.tensor([1, 1, seed + 2])).sum())
    recording = watch.recording()
    truth.check(recording)
    assert recording.tensors().zeros.tolist() == [1992] * 3
    assert model.weight.grad.is_sparse


def test_tied_weights_count_once(watch):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model[1].weight = model[0].weight
    train(model, sgd(model), 3, truth := Truth(model))
    recording = watch.recording()
    truth.check(recording)
    assert names(recording) == ["0.weight", "0.bias", "1.bias"]


@pytest.mark.parametrize("how", ["requires_grad", "add_param_group", "new optimizer"])
def test_a_layer_that_is_unfrozen_later_appears_from_then_on(watch, how):
    model = Net()
    model.fc1.requires_grad_(False)
    optimizer, truth = sgd(model if how == "requires_grad" else model.fc2), Truth(model)
    train(model, optimizer, 2, truth)
    model.fc1.requires_grad_(True)
    if how == "add_param_group":
        optimizer.add_param_group({"params": model.fc1.parameters()})
    train(model, sgd(model) if how == "new optimizer" else optimizer, 2, truth)
    recording = watch.recording()
    truth.check(recording)
    assert recording.norms().query("name == 'fc1.weight'").step.tolist() == [2, 3]


def test_a_frozen_layers_stale_gradient_is_not_counted(watch):
    model = Net()
    optimizer, truth = sgd(model), Truth(model)
    optimizer.zero_grad = lambda: model.zero_grad(set_to_none=False)
    train(model, optimizer, 2, truth)
    model.fc1.requires_grad_(False)
    train(model, optimizer, 2, truth)
    truth.check(watch.recording())


def test_lazy_modules(watch):
    model = nn.Sequential(nn.LazyLinear(3))
    train(model, sgd(model), 2, truth := Truth(model))
    truth.check(watch.recording())


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, lambda m: torch.compile(m, backend="eager"), torch.jit.script, copy.deepcopy],
    ids=["DataParallel", "compile", "script", "deepcopy"],
)
@pytest.mark.filterwarnings("ignore")
def test_wrappers_leave_no_prefix(watch, wrap):
    model = wrap(Net())
    train(model, sgd(model), 1)
    assert names(watch.recording()) == ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]


def test_a_users_own_attribute_called_module_is_kept(watch):
    model = nn.Sequential()
    model.add_module("module", nn.Linear(6, 3))
    train(model, sgd(model), 1)
    assert names(watch.recording()) == ["module.weight", "module.bias"]


def test_the_whole_model_beats_a_slice_and_a_twin(watch):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))
    others = [nn.Sequential(model[1]), copy.deepcopy(model)]
    train(model, sgd(model[1]), 1)
    assert names(watch.recording()) == ["1.weight", "1.bias"]
    assert others


def test_two_models_in_one_optimizer_are_told_apart(watch):
    first, second = Net(outputs=6), Net()
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
    truth = Truth(nn.ModuleDict({"Net": first, "Net_2": second}).state_dict(keep_vars=True))
    train(lambda x: second(first(x)), optimizer, 2, truth)
    truth.check(watch.recording())


def test_a_bare_tensor_beside_a_model(watch):
    model, temperature = Net(), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([temperature, *model.parameters()], lr=0.1)
    truth = Truth(dict(model.named_parameters()) | {"tensor_4": temperature})
    train(lambda x: model(x) / temperature, optimizer, 2, truth)
    truth.check(watch.recording())


def test_names_after_gc_freeze(watch):
    model = Net()
    gc.freeze()
    try:
        train(model, sgd(model), 1)
    finally:
        gc.unfreeze()
    assert names(watch.recording())[0] == "fc1.weight"


@pytest.mark.parametrize(("holder", "name"), [("_Solver", "fc1.weight"), ("Agent", "f.fc1.weight")])
def test_a_librarys_private_holder_is_no_part_of_a_name(watch, holder, name):
    outer = type(holder, (nn.Module,), {})()
    outer.f = Net()
    train(outer.f, sgd(outer), 1)
    assert names(watch.recording())[0] == name


def test_include_and_exclude_choose_layers_but_totals_cover_all(watch):
    watch.options(include="fc*", exclude=["*.bias", "fc1.*"])
    model = Net()
    train(model, sgd(model), 1)
    recording = watch.recording()
    assert recording.tensors().name.tolist() == recording.norms().name.tolist() == ["fc2.weight"]
    total = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
    assert recording.steps().grad_norm[0] == pytest.approx(float(total))


def test_the_heap_search_disturbs_no_thread_and_no_proxy():
    class Nosy:
        @property
        def __class__(self):
            raise AssertionError("the search ran a user's code")

    kept = [Nosy(), weakref.proxy(Net()), model := Net()]
    problems, stop = [], threading.Event()

    def build_tuples():
        try:
            while not stop.is_set():
                tuple(n for n in range(50_000))
        except SystemError as error:
            problems.append(error)

    thread = threading.Thread(target=build_tuples)
    thread.start()
    try:
        for _ in range(10):
            assert any(found is model for found in heap.instances(nn.Module))
    finally:
        stop.set()
        thread.join()
    assert not problems
    assert gc.isenabled()
    assert kept


def test_a_model_on_the_meta_device_makes_no_run(watch):
    model = Net().to("meta")
    model(samples(8)[0].to("meta")).sum().backward()
    sgd(model).step()
    assert watch.recordings() == []


def test_gradients_that_cannot_be_read_are_absent_with_a_reason(watch):
    from torch.testing._internal.two_tensor import TwoTensor

    model = Net()
    optimizer = sgd(model)
    (loss := loss_of(model)).backward()
    model.extra = nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))
    model.extra.grad = TwoTensor(torch.ones(2), torch.ones(2))
    optimizer.add_param_group({"params": [model.extra]})
    optimizer.step()
    recording = watch.recording()
    (row,) = recording.steps().itertuples()
    assert (row.loss, row.caveat) == (loss.item(), "unreadable-gradients")
    assert recording.steps().grad_norm.isna().all()
    assert row.caveat in recording.notices


@pytest.mark.parametrize("place", [0, 1], ids=["first", "last"])
@pytest.mark.parametrize(
    "unused",
    [lambda: nn.LazyLinear(2), lambda: nn.Linear(3, 3, device="meta")],
    ids=["lazy", "meta"],
)
def test_an_unused_layer_with_no_values_costs_only_itself(watch, unused, place):
    model = nn.ModuleList([net := Net()])
    truth = Truth(dict(net.named_parameters(str(1 - place))))
    model.insert(place, unused())
    train(net, sgd(model), 20, truth)
    truth.check(recording := watch.recording())
    assert recording.notices == {}


@pytest.mark.parametrize("closure", [False, True])
def test_a_lazy_layer_appears_once_it_has_run(watch, closure):
    model = nn.ModuleList([nn.LazyLinear(3), nn.LazyLinear(3)])
    optimizer = sgd(model)

    def backward():
        optimizer.zero_grad()
        loss_of(lambda x: sum(layer(x) for layer in model[: 1 + (step > 1)]), step).backward()

    for step in range(4):  # noqa: B007
        optimizer.step(backward) if closure else (backward(), optimizer.step())
    norms = watch.recording().norms()
    assert norms.groupby("name").step.min().to_dict() == {
        "0.weight": 0,
        "0.bias": 0,
        "1.weight": 2,
        "1.bias": 2,
    }
    assert (norms.norm > 0).all()
