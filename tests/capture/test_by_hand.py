"""Scripts with no optimizer."""

import pytest
import torch

from tests.support.models import Net, loss_of, samples, sgd, train
from tests.support.truth import Truth


def by_hand(model, steps, truth):
    for step in range(steps):
        model.zero_grad()
        (loss := loss_of(model, step)).backward()
        truth.see(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-0.1)


@pytest.mark.parametrize("steps", [1, 20])
def test_each_backward_is_a_step(watch, steps):
    model = Net()
    by_hand(model, steps, truth := Truth(model))
    recording = watch.recording()
    truth.check(recording)
    assert recording.steps().lr.isna().all()


def test_bare_tensors_get_names_by_their_place_in_the_graph(watch):
    x, y = samples(8)
    first, second = torch.randn(6, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    truth = Truth({"tensor_0": first, "tensor_1": second})
    for _ in range(4):
        (loss := ((x @ first).tanh() @ second - y).square().mean()).backward()
        truth.see(loss)
        with torch.no_grad():
            for tensor in (first, second):
                tensor -= 0.01 * tensor.grad
                tensor.grad.zero_()
    truth.check(watch.recording())


def test_the_last_step_is_kept_when_the_model_has_gone(watch):
    def scoped():
        model = Net()
        by_hand(model, 3, Truth(model))

    scoped()
    assert watch.recording().steps().step.tolist() == [0, 1, 2]


def test_an_optimizer_that_takes_over_continues_the_stream(watch):
    model = Net()
    by_hand(model, 3, truth := Truth(model))
    train(model, sgd(model), 3, truth)
    truth.check(watch.recording())


def test_gradients_alone_are_not_training(watch, tmp_path):
    model, x = Net(), samples(8)[0].requires_grad_()
    for _ in range(3):
        model(x).sum().backward()
        x.data += 0.1 * x.grad.sign()
    assert watch.recordings() == []
    assert list(tmp_path.iterdir()) == []


def descend(parameters, rate=0.1):
    for p in parameters:
        p.data.add_(p.grad, alpha=-rate)
        p.grad = None


def test_accumulated_passes_make_one_step(watch):
    model = Net()
    truth = Truth(model)
    for step in range(3):
        total = 0.0
        for batch in range(4):
            (loss := loss_of(model, step * 4 + batch) / 4).backward()
            total += loss.item()
        truth.see(total)
        descend(model.parameters())
    truth.check(watch.recording())


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_gradients_taken_after_training_are_not_steps(watch, with_optimizer):
    model = Net()
    truth = Truth(model)
    train(model, sgd(model), 3, truth) if with_optimizer else by_hand(model, 3, truth)
    for _ in range(4):
        model.zero_grad()
        model(samples(8)[0]).max().backward()
        if with_optimizer:
            model.load_state_dict(Net().state_dict())
    truth.check(watch.recording())


@pytest.mark.parametrize("sparse", [False, True])
def test_an_update_of_one_row_in_many_is_noticed(watch, sparse):
    model = torch.nn.Embedding(20_000, 2, sparse=sparse)
    for row in range(8):
        model(torch.tensor([row * 7 + 1])).square().sum().backward()
        descend(model.parameters())
    assert watch.recording().steps().step.tolist() == list(range(8))


@pytest.mark.parametrize("rate", [0.2, 1e6], ids=["converged", "diverged"])
def test_steps_go_on_when_the_weights_can_no_longer_move(watch, rate):
    weight = torch.zeros(3, requires_grad=True)
    for _ in range(80):
        (weight - torch.tensor([0.1, 1 / 3, 7.0], dtype=torch.float64)).square().sum().backward()
        descend([weight], rate)
    assert len(watch.recording().steps()) == 80


def test_bare_tensors_beside_a_model_that_has_been_trained(watch):
    model = Net()
    train(model, optimizer := sgd(model), 2)
    weight = torch.ones(3, requires_grad=True)
    for _ in range(3):
        weight.square().sum().backward()
        descend([weight])
    assert watch.recording().steps().stream.tolist() == ["Net"] * 2 + ["tensors"] * 3
    assert optimizer.param_groups


def test_an_update_through_master_copies_is_counted_once(watch):
    model = Net().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    for step in range(3):
        model(samples(8, step)[0].bfloat16()).square().mean().backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad, p.grad = p.grad.float(), None
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)
    steps = watch.recording().steps()
    assert steps.caveat.tolist() == [None] * 3
    assert steps.loss.notna().all()
