"""CPU tensors standing in for those of a device that we never wait for.

This tests what follows from figures that come late, on any machine and in the quick suite. What we
ask of CUDA itself is tested in tests/null_cuda, which needs Linux, g++ and torch's CUDA build.
"""

import contextlib
import sys

from torch import Tensor

from autograd_watch.capture.inspection.seeds import Seeds
from autograd_watch.capture.probes import loader_contents
from autograd_watch.capture.probes.nonfinite import saved_tensor_monitor
from autograd_watch.capture.replay import keeper, tensor_table
from autograd_watch.capture.run import schedule
from autograd_watch.checks.loss_terms import _as_factor
from autograd_watch.measure import torch_compat, transit

# The first two read the host's memory. For the last, the loss scaler has just waited.
NO_WAITS = [
    f.__code__ for f in (transit.PinnedBuffer.__init__, Seeds.check, torch_compat.found_inf)
]
# The same goes for the first of these. The other waits once in a run, to keep its first bad step.
NO_WAITS += [keeper.read_after_scalers_wait.__code__, tensor_table.is_finite.__code__]
# These read a DataLoader's batches, and only those that are on the CPU.
NO_WAITS += [loader_contents._add.__code__, loader_contents._sampled_rows.__code__]
NO_WAITS.append(_as_factor.__code__)  # It reads a number that torch keeps on the CPU.
READS = ("item", "tolist", "numpy", "nonzero", "__bool__", "__float__", "__int__", "__index__")
KINDS = {
    "busy": "the device is always behind Python",
    "idle": "the device keeps up, so a loss arrives before its backward pass",
    "large": "busy, with a large model's schedule, and too many activations to flag",
}


def stand_in(monkeypatch, kind):
    """A step's results arrive two steps later, or once training has paused."""
    send, sent = transit.Transfer.__init__, [0]

    def numbered(transfer, copies):
        send(transfer, copies)
        sent[0] = transfer.number = sent[0] + 1
        transfer.asked = 0

    def arrives_late(transfer, wait=0.0):
        transfer.asked += 1
        return wait or sent[0] >= transfer.number + 2 or transfer.asked > 6

    monkeypatch.setattr(transit.Transfer, "__init__", numbered)
    monkeypatch.setattr(transit, "UNSYNCED", ("cpu",))
    monkeypatch.setattr(transit.Transfer, "arrived", arrives_late)
    if kind != "idle":
        monkeypatch.setattr(transit.AsyncScalar, "value", lambda _: None)
    if kind == "large":
        monkeypatch.setattr(
            saved_tensor_monitor, "BUDGET", 5000
        )  # About a batch of the scorecard's data.
        monkeypatch.setattr(schedule, "_LARGE_MODELS", (0, 0, 0))


class StandIn:
    """Within `no_waiting`, our reading a tensor's value raises."""

    name = "cpu"

    def __init__(self, monkeypatch, kind="busy"):
        self._strict = False
        stand_in(monkeypatch, kind)
        for name in READS:
            monkeypatch.setattr(Tensor, name, self._checked(getattr(Tensor, name)))

    def _checked(self, read):
        def checked(*args, **kwargs):
            caller = sys._getframe(1)
            ours = caller.f_globals["__name__"].startswith("autograd_watch")
            ours &= caller.f_code not in NO_WAITS
            assert not (ours and self._strict), f"{read.__name__} would wait for the device"
            return read(*args, **kwargs)

        return checked

    @contextlib.contextmanager
    def no_waiting(self):
        self._strict = True
        yield
        self._strict = False
