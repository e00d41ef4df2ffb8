"""One training under one tool, in a process of its own. It makes steps when it is told to."""

import os
import resource
import tempfile
import time

import torch
from torch import nn

import autograd_watch
from autograd_watch.capture.core.patches import Patches
from autograd_watch.measure import fast
from tests.benchmarks.cost import models


def ours(every, compiled=False):
    def attach(model):
        fast._tried = True
        if compiled:
            fast.load()
        autograd_watch.init(every=every, console="quiet", offline=every == 1)

    return attach


def with_wandb(model):
    import wandb

    run = wandb.init(mode="offline", settings=wandb.Settings(silent=True))
    run.watch(model, log="all", log_freq=1)
    return lambda step: run.log({"step": step})


def with_tensorboard(model):
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter("tensorboard")

    def log(step):
        for name, weight in model.named_parameters():
            writer.add_histogram(f"weight/{name}", weight, step)
            writer.add_histogram(f"grad/{name}", weight.grad, step)

    return log


def with_lightning(model):
    from lightning.pytorch.utilities import grad_norm

    return lambda step: {name: float(norm) for name, norm in grad_norm(model, 2).items()}


TOOLS = {
    "bare": lambda model: None,
    "bare again": lambda model: None,
    "ours": ours(10**9),
    "snapshot": ours(1),
    "snapshot, fast": ours(1, compiled=True),
    "defaults": lambda model: autograd_watch.init(console="quiet"),
    "wandb": with_wandb,
    "TensorBoard": with_tensorboard,
    "Lightning": with_lightning,
}


def serve(pipe, tool, device, name, arguments):
    """For each count that it is sent: seconds a step, how many were in our code, and peak MiB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inside, observe = [0.0], Patches.observe

    def timed(*args):
        began = time.perf_counter()
        try:
            return observe(*args)
        finally:
            inside[0] += time.perf_counter() - began

    Patches.observe = timed
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        model, x, y = (each.to(device) for each in getattr(models, name)(*arguments))
        log = TOOLS[tool](model)
        optimizer, step = torch.optim.AdamW(model.parameters(), lr=1e-5), 0
        while count := pipe.recv():
            began, inside[0] = time.perf_counter(), 0.0
            for _ in range(count):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                if log is not None:
                    log(step := step + 1)
                optimizer.step()
            if device == "cuda":
                torch.cuda.synchronize()
            seconds = time.perf_counter() - began
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            if device == "cuda":
                memory = torch.cuda.max_memory_allocated() / 2**20
            pipe.send((seconds / count, inside[0] / count, memory))
        autograd_watch.finish()
        assert not autograd_watch.status().errors
        if tool == "wandb":
            import wandb

            wandb.teardown()
