"""Long runs and many ranks: `python -m tests.benchmarks.scale`. docs/cost.md has the results."""

import argparse
import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1"}

import numpy as np
import torch

import autograd_watch
from autograd_watch import session
from autograd_watch.journal import format
from autograd_watch.journal.merge import Merger
from autograd_watch.journal.rank_steps import Numbering, Packer, Unpacker
from autograd_watch.journal.reader import Reader
from autograd_watch.schema import records
from tests.benchmarks.cost.models import bag
from tests.support.processes import new_folder
from tests.support.servers import Store


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def trainer(tensors, elements):
    model, _, _ = bag(tensors, elements)
    optimizer, weights = torch.optim.SGD(model.parameters(), lr=1e-3), list(model.parameters())

    def step():
        optimizer.zero_grad()
        whole = torch.cat(weights)
        (whole - torch.randn_like(whole)).square().mean().backward()
        optimizer.step()

    return step


def journal_bytes(journal):
    sizes, counts = Counter(), Counter()
    for record in (reader := Reader(journal)).read():
        sizes[type(record)] += reader.position - sizes.total()
        counts[type(record)] += getattr(record, "kind", "grad") == "grad"
    step, snapshot = (sizes[kind] / counts[kind] for kind in (records.Step, records.Snapshot))
    return f"{sizes.total() / 2**20:.0f} MiB: {step:,.0f} bytes a step, {snapshot:,.0f} a snapshot"


def long_run(tensors, steps):
    """A real training loop, with the real uploader and an embedded store."""
    print(f"\n{steps:,} steps of {tensors:,} tensors")
    autograd_watch.init(console="quiet", run_name=str(tensors))
    step, began = trainer(tensors, 256), time.monotonic()
    for done in range(1, steps + 1):
        step()
        if done % (steps // 5) == 0:
            uploader = session._session._sinks._uploader.pid
            own, theirs = resident_mib(os.getpid()), resident_mib(uploader)
            print(f"  step {done:,}: trainer {own} MiB, uploader {theirs} MiB", flush=True)
    ended = time.monotonic()
    autograd_watch.finish()
    rate, wait = steps / (ended - began), time.monotonic() - ended
    print(f"  {rate:,.0f} steps a second; the uploader finished {wait:.1f} s after the last")
    store, status = Store(), autograd_watch.status()
    run = store.client.get_run(status.run_id)
    assert (run.info.status, store.steps(run, "watch/loss")[-1]) == ("FINISHED", steps - 1)
    most = max(len(store.steps(run, key)) for key in run.data.metrics)
    print(f"  {len(run.data.metrics)} series, the longest of {most:,} points")
    print(f"  journal {journal_bytes(Path(status.journal))}")


def merging(ranks=1024, tensors=300):
    """One real rank's records stand for each rank's. It is the leader's work that is timed."""
    autograd_watch.init(offline=True, console="quiet")
    trainer(tensors, 4096)()
    autograd_watch.finish()
    everything = Reader(Path(autograd_watch.status().journal)).read()
    _, about, *found, _ = (each for each in everything if type(each).__name__ != "Memory")
    print(f"\n{ranks:,} ranks of {tensors} tensors")
    for sharded in (False, True):
        shapes = [[4096 * (ranks if sharded else 1)]] * tensors
        own = [
            replace(about, shapes=shapes, pieces=[[r, ranks]] * tensors * sharded)
            for r in range(ranks)
        ]
        senders = [(Numbering(r, ranks), Packer(r), own[r]) for r in range(ranks)]
        unpacker, merger = Unpacker(), Merger()
        for label, sent in (
            ("the first step", found),
            ("a step", found[:1]),
            ("a snapshot", found),
        ):
            parts = [(packer, numbers.rank_step(own, sent, 0)) for numbers, packer, own in senders]
            messages = [m for packer, part in parts[1:] for m in packer.messages([part])]
            began = time.perf_counter()
            others = [part for message in messages for part in unpacker.of_message(message)]
            merged = merger.merge([parts[0][1], *others], about.stream, 0)
            seconds = time.perf_counter() - began
            expected = found[0].grad_norm * (ranks**0.5 if sharded else 1)
            assert np.isclose(merged[0].grad_norm, expected, rtol=1e-4)
            kept = sum(len(format.encode(record)) for record in merged)
            print(
                f"  {'sharded' if sharded else 'replicated'}, {label}: {seconds * 1e3:,.0f} ms, "
                f"{sum(map(len, messages)) / 2**20:.1f} MiB received, {kept / 1024:.0f} KiB kept"
            )


if __name__ == "__main__":
    parts = {
        "steps": lambda: long_run(4, 1_000_000),
        "tensors": lambda: long_run(10_000, 500),
        "ranks": merging,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for part in parser.parse_args().parts:
        with new_folder():
            parts[part]()
