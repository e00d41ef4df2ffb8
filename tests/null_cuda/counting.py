"""Counts launches on the null device."""

import contextlib
import tempfile

import torch

import autograd_watch
from autograd_watch.measure.backends import cuda_blocks
from autograd_watch.measure.backends.cpu import Cpu
from autograd_watch.measure.backends.cuda import Cuda
from tests.benchmarks.cost import models
from tests.null_cuda import device

_PLAIN_STEP = 9  # It has no snapshot, no inspection and no check for edits.


def step_of_gpt_2(is_behind):
    """Our launches in a step of twelve narrow layers, by line."""
    from transformers import GPT2Config, GPT2LMHeadModel

    autograd_watch.init(offline=True, every=100, console="quiet")
    device.lag.value = 5000 if is_behind else 0
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_head=2, use_cache=False, **ids))
    tokens = torch.randint(64, (2, 8)).cuda()
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
    for _ in range(_PLAIN_STEP + 1):
        device.launches.clear()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
    return device.our_launches()


def snapshot(name, is_deterministic):
    """The launches for the statistics of a model's gradients and weights, and the bytes they take.

    Only torch's host code runs, so the tensors' memory is never touched.
    """
    with torch.device("meta"):
        weights = list(getattr(models, name)()[0].parameters())
    torch.use_deterministic_algorithms(False)
    mode = torch._C._pop_torch_dispatch_stack(None)
    was_dry = device.runtime.null_dry(1)
    try:
        tensors = [torch.empty_like(weight, device="cuda") for weight in weights]
        torch.use_deterministic_algorithms(is_deterministic)
        torch.cuda.reset_peak_memory_stats()
        launched, held = device.launched.value, torch.cuda.memory_allocated()
        results = [Cuda(Cpu("torch")).describe(tensors, 1.0) for _ in ("gradients", "weights")]
        del results, tensors
        return device.launched.value - launched, torch.cuda.max_memory_allocated() - held
    finally:
        cuda_blocks._edges.cache_clear()  # They were never filled in.
        cuda_blocks._row_offsets.cache_clear()
        torch.cuda.empty_cache()
        device.runtime.null_dry(was_dry)
        torch._C._push_on_torch_dispatch_stack(mode)


def main():
    for name in ("resnet_18", "resnet_50", "gpt_2", "llama"):
        (launches, scratch), (deterministic, _) = snapshot(name, False), snapshot(name, True)
        print(
            f"{name}: {launches:,} launches, {deterministic:,} deterministic, {scratch >> 20} MiB"
        )
    torch.use_deterministic_algorithms(False)
    for is_behind in (False, True):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            launches = step_of_gpt_2(is_behind)
            autograd_watch.finish()
        print(
            f"a step, the device {'behind' if is_behind else 'idle'}: {launches.total()}", launches
        )
