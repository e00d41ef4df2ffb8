"""The report's size and speed: `python -m tests.benchmarks.report`. docs/cost.md has the results.

The records are made up, since training this long would take hours. They are noisy, so that they
do not compress unduly well, and have a few spikes.
"""

import argparse
import math
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1"}

import numpy as np

from autograd_watch.capture.run import schedule
from autograd_watch.checks.engine.journal_diagnosis import JournalDiagnosis
from autograd_watch.report import card, page
from autograd_watch.report.digest import Digest
from autograd_watch.report.report_data import ReportData
from autograd_watch.schema import bins, records
from tests.support import browser

PARTS = [
    f"{part}.{kind}" for part in "query key value up down".split() for kind in ("weight", "bias")
]
SIZES = np.arange(1, 8 * 22)  # Bins below a tensor's largest: a million values span 22 doublings.
AFTER_PAINT = """act => new Promise(done => {
    const began = performance.now();
    eval(act);
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
})"""


def snapshot(random, kind, step, deviations, numels):
    """Of normal values."""
    tops = (np.array(5 * deviations).view(np.int64) >> bins.SHIFT) + 1
    sizes = tops[:, None] - SIZES
    found = np.concatenate([-sizes, sizes[:, ::-1]], axis=1)
    low, high = (end / deviations[:, None] for end in bins.bounds(found))
    density = np.exp(-((low + high) ** 2) / 8) / math.sqrt(2 * math.pi)
    counts = random.poisson(numels[:, None] * (high - low) * density)
    numel, none = counts.sum(axis=1), np.zeros(len(numels), int)

    def about(values):
        return values * random.lognormal(0, 0.2, len(values))

    columns = {"numel": numel, "zeros": random.poisson(numels / 100), "nans": none, "infs": none}
    columns |= {"norm": deviations * np.sqrt(numel), "std": deviations}
    columns |= {"min": about(-5 * deviations), "max": about(5 * deviations)}
    columns |= {name: random.normal(0, deviations / 100) for name in ("mean", "median")}
    if kind == "weight":
        columns |= {"update_ratio": about(none + 1e-3), "unchanged": none + 0.0}
        columns["update_norm"] = columns["update_ratio"] * columns["norm"]
    elif kind == "activation":
        columns |= {name: about(none + 0.01) for name in records.ACTIVATION_STATISTICS}
    offsets = np.concatenate([[0], np.cumsum((counts > 0).sum(axis=1))])
    rows = np.arange(len(numels)), offsets, found[counts > 0].astype("<i2"), counts[counts > 0]
    return records.Snapshot("Model", step, 0.0, kind, *rows, columns)


def made_up(tensors, steps, activations):
    random = np.random.default_rng(0)
    names = [f"blocks.{at // len(PARTS)}.{PARTS[at % len(PARTS)]}" for at in range(tensors)]
    shapes = [[1024] if name.endswith("bias") else [1024, 1024] for name in names]
    outputs = [name.removesuffix(".weight") for name in names[::2]] if activations else []
    numels = np.array([math.prod(shape) for shape in shapes])
    usual = random.lognormal(-9, 0.5, tensors)
    yield records.Start("made-up", 0.0, {}, {}, "train.py", ".", "", "", 0, {})
    dtypes = ["float32"] * tensors
    yield records.Stream("Model", "Model", "AdamW", {}, names, shapes, dtypes, activations=outputs)
    for step in range(steps):
        deviations = usual * random.lognormal(0, 0.3, tensors)
        if step % (steps // 7) == 0 and step:
            deviations[random.integers(tensors)] *= 1e6
        norms = (deviations * np.sqrt(numels)).astype("<f4")
        total = float(np.linalg.norm(norms))
        loss = 1 + 9 * (step + 1) ** -0.2 * random.lognormal(0, 0.03)
        lr = 1e-3 * (1 - step / steps)
        yield records.Step("Model", step, 0.0, norms, loss, lr, total, min(total, 1.0))
        if schedule.latest(step, None) == step:
            yield snapshot(random, "grad", step, deviations, numels)
            yield snapshot(random, "weight", step, deviations * 100, numels)
            if outputs:
                yield snapshot(random, "activation", step, deviations[::2] * 1e4, numels[::2])
    yield records.End(0.0, "FINISHED")


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--activations", action="store_true")
    parser.add_argument("--keep", type=Path, help="write the page here")
    chosen = parser.parse_args()
    digest, diagnosis, on_steps = Digest(), JournalDiagnosis(), 0.0
    for record in made_up(chosen.tensors, chosen.steps, chosen.activations):
        diagnosis.add(record)
        _, seconds = timed(digest.add, record)
        on_steps += seconds * isinstance(record, records.Step)
    incidents = diagnosis.incidents
    story = ReportData(digest, diagnosis.findings(), incidents.found)
    html, rendering = timed(page.render, story)
    (track,) = digest.tracks
    print(f"{chosen.tensors:,} tensors, {chosen.steps:,} steps, incidents: {len(incidents.found)}")
    print(f"size: {len(html.encode()) / 2**20:.2f} MiB")
    print(f"snapshots kept: {len(track.histograms.kept_steps())} of {track.histograms.seen}")
    print(f"steps in a heat-map cell: {track.rms.width}")
    print(f"digest: {on_steps / chosen.steps * 1e6:.0f} microseconds a step")
    print(f"writing the page: {rendering:.2f} s; the card: {timed(card.draw, story)[1]:.2f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
    with tempfile.TemporaryDirectory() as scratch, browser.page() as tab:
        path = (chosen.keep or Path(scratch, "report.html")).resolve()
        path.write_text(html, encoding="utf-8")
        drawn = []
        for _ in range(5):
            tab.goto(path.as_uri())
            tab.wait_for_selector(".panel dd")
            tab.evaluate(AFTER_PAINT, "")
            drawn.append(tab.evaluate("performance.now()") / 1000)
        print(f"opened and drawn: {statistics.median(drawn):.2f} s, at most {max(drawn):.2f} s")
        choosing = tab.evaluate(AFTER_PAINT, "chooseLayer(view.stream.names.at(-1))")
        print(f"choosing a layer: {choosing / 1000:.2f} s")


if __name__ == "__main__":
    main()
