"""Host time of finding the saved tensors: `python -m tests.benchmarks.cost.saved_tensors`.

The models are so narrow that their passes take only host time, as they would beside a GPU.
"""

import time
from statistics import median

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from autograd_watch.capture.probes.nonfinite.outline import never
from autograd_watch.capture.probes.nonfinite.saved_tensor_monitor import BUDGET, SavedTensorMonitor

PASSES = 60


def narrow_models():
    common = {"vocab_size": 64, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    yield "GPT-2, 12 layers", GPT2LMHeadModel(GPT2Config(n_embd=16, n_head=2, **common))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    yield "Llama, 32 layers", LlamaForCausalLM(LlamaConfig(**sizes, **common))


def share(model, budget):
    """Our time for a pass as a share of the model's forward and backward; and the tensors read."""
    monitor = SavedTensorMonitor()
    tokens = torch.randint(64, (2, 8))
    shares = []
    for _ in range(PASSES):
        model.zero_grad()
        began = time.thread_time()
        loss = model(tokens, labels=tokens).loss
        forward_ended = time.thread_time()
        with torch.no_grad():
            count = len(monitor.read([loss], [loss.grad_fn], budget, never).tensors)
        ours = time.thread_time() - forward_ended
        loss.backward()
        shares.append(ours / (time.thread_time() - began - ours))
    return median(shares), count


def main():
    torch.set_num_threads(1)
    for name, model in narrow_models():
        # At its true size, a model has far more values than the budget lets us read.
        tight = sum(weight.numel() for weight in model.parameters()) // 10
        for label, budget in (("everything", BUDGET), ("as in a large model", tight)):
            found, count = share(model, budget)
            print(f"{name}, reading {label} ({count} tensors): {found:.0%}")


if __name__ == "__main__":
    main()
