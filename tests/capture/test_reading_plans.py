"""A plan that was made for an earlier graph reads the same in a later one as a new plan would."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autograd_watch.capture.probes.nonfinite.outline import never
from autograd_watch.capture.probes.nonfinite.saved_tensor_monitor import SavedTensorMonitor
from tests.support.marks import needs_saved_tensors

pytestmark = needs_saved_tensors


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, used=(0, 1), rows=4, exponent=2, shares_mask=True, amp=False, saves=True):
        x = torch.randn(rows, 6)
        mask = torch.rand(rows, 6)
        with torch.autocast("cpu", enabled=amp):
            for at in used:
                layer = self.layers[at]
                x = layer(x) if saves else checkpoint(layer, x, use_reentrant=False)
                x = x.tanh() * (mask if shares_mask else torch.rand(rows, 6))
        left, right = x.chunk(2, 1)
        return ((left * right) ** exponent).sum() / x.abs().sum()


def read(monitor, loss, budget=math.inf):
    with torch.no_grad():
        return monitor.read([loss], [loss.grad_fn], budget, never)


def described(reading):
    """The operations, their weights, and the peak that was read for each value."""
    outline = reading.outline
    operations = [(name, exponent) for name, _, _, exponent, _ in outline.nodes]
    peaks = [
        None if at is None else reading.tensors[at].abs().max().item() for at in reading.places
    ]
    return operations, outline.identities, outline.values, peaks


def test_a_graph_that_is_built_alike_uses_the_plan_and_gives_its_own_values():
    model, monitor = Stack(), SavedTensorMonitor()
    first, loss = read(monitor, model()), model(rows=5)
    second = read(monitor, loss)
    assert second.outline is first.outline
    assert described(second) == described(read(SavedTensorMonitor(), loss)) != described(first)


CHANGES = [
    {"used": (0, 2)},
    {"used": (1, 0)},
    {"used": (0, 0)},
    {"exponent": 3},
    {"shares_mask": False},
    {"amp": True},
    {"saves": False},
]


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_a_graph_that_differs_is_read_as_itself(change):
    model, monitor = Stack(), SavedTensorMonitor()
    for arguments in ({}, change, {}, change):
        loss = model(**arguments)
        assert described(read(monitor, loss)) == described(read(SavedTensorMonitor(), loss))


def test_the_budget_holds_when_batches_grow():
    model, monitor = Stack(), SavedTensorMonitor()
    for rows in (2, 20, 200):
        reading = read(monitor, model(rows=rows), budget=500)
        assert 0 < sum(tensor.numel() for tensor in reading.tensors) <= 500


def test_experts_that_were_idle_when_the_plan_was_made_are_read_apart():
    def loss(sizes):
        parts = model.layers[0](torch.randn(8, 6)).split(sizes)
        return torch.cat([model.layers[1](part) for part in parts]).square().sum()

    model, monitor = Stack(), SavedTensorMonitor()
    read(monitor, loss([8, 0, 0, 0]))
    reading = read(monitor, loss([2, 2, 2, 2]))
    pairs = zip(reading.outline.values, reading.places, strict=True)
    inputs = [reading.tensors[place] for (_, role, *_), place in pairs if role == "mat1"]
    assert len({each.data_ptr() for each in inputs}) == 5


@pytest.mark.parametrize("operand", ["weight", "mask"])
def test_an_operand_that_becomes_a_float_is_read(operand):
    def loss(weight=None, mask=True):
        scores = model.layers[0](torch.randn(4, 6)) * (torch.ones(6, dtype=torch.bool) * mask)
        return nn.functional.cross_entropy(scores, torch.arange(4), weight)

    model, monitor = Stack(), SavedTensorMonitor()
    read(monitor, loss())
    later = loss(**{operand: torch.rand(6)})
    assert described(read(monitor, later)) == described(read(SavedTensorMonitor(), later))


def test_an_input_that_requires_a_gradient_needs_no_new_plan():
    model, monitor = Stack(), SavedTensorMonitor()
    losses = [model.layers[0](torch.randn(4, 6).requires_grad_()).exp().sum() for _ in range(2)]
    first, second = (read(monitor, loss) for loss in losses)
    assert second.outline.values is first.outline.values
    assert described(second) == described(read(SavedTensorMonitor(), losses[1]))


@pytest.mark.parametrize("budget", range(20, 200, 15))
def test_a_tensor_that_is_read_twice_is_counted_twice(budget):
    hidden = Stack().layers[0](torch.randn(8, 6))
    reading = read(SavedTensorMonitor(), (hidden * hidden.detach() * hidden).sum(), budget)
    assert sum(tensor.numel() for tensor in reading.tensors) <= budget
