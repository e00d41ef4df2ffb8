"""Results count as arrived only when all of them have."""

import math

import pytest
import torch

from autograd_watch.measure.pending import copies_of, on_host, scalars_on_host
from autograd_watch.measure.transit import Transfer


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("missing", [0, 4, 7])
def test_a_copy_that_lands_out_of_order_is_not_read_early(monkeypatch, dtype, missing):
    def all_but_one(target, source, non_blocking):
        held.append((target, source))
        others = torch.arange(len(source)) != missing
        target[others] = source[others]

    held = []
    values = torch.arange(8, dtype=dtype)
    figures = [on_host(values[:6].view(2, 3).T), scalars_on_host(values[6:].unbind())]
    monkeypatch.setattr(torch.Tensor, "copy_", all_but_one)
    transfer = Transfer(copies_of(figures))
    assert not transfer.arrived()
    ((target, source),) = held
    target[missing] = source[missing]
    assert transfer.arrived()
    transfer.deliver()
    assert [each.result().tolist() for each in figures] == [[[0, 3], [1, 4], [2, 5]], [6, 7]]


@pytest.mark.parametrize("value", [0.0, -1.0, math.nan, math.inf, -math.inf])
def test_any_loss_counts_as_arrived(value):
    assert Transfer(copies_of([on_host(torch.tensor(value, dtype=torch.float64))])).arrived()
