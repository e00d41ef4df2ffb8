"""What arrives in a real store and a real server, against independent truth."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from torch import nn

import autograd_watch
from autograd_watch.cli import main
from autograd_watch.journal.reader import Reader, find
from autograd_watch.store import connection as store_module
from autograd_watch.store import saved_view
from autograd_watch.store.uris import is_at_least
from autograd_watch.uploader.mlflow.run_colours import SHADES
from autograd_watch.uploader.mlflow.series import Series
from autograd_watch.uploader.sync import sync
from tests.support.delivering import deliver
from tests.support.marks import quick_only
from tests.support.models import Net, loss_of, sgd, train
from tests.support.servers import Store
from tests.support.truth import BIN_WIDTH, Truth, close, norm


def expected_metrics(seen, following):
    values, weights = seen.everything, np.concatenate(list(seen.weights.values()))
    norms = [norm(gradient) for gradient in seen.gradients.values()]
    return {
        "loss": seen.loss,
        "lr": seen.lr,
        "grad_norm": norm(values),
        "grad/avg_norm": np.mean(norms),
        "grad/median_norm": np.median(norms),
        "grad/max_norm": max(norms),
        "grad/min_norm": min(norms),
        "grad/mean": values.mean(),
        "grad/std": values.std(),
        "grad/median": np.sort(values)[(len(values) - 1) // 2],
        "grad/min": values.min(),
        "grad/max": values.max(),
        "grad/abs_max": np.abs(values).max(),
        "grad/zeros": np.sum(values == 0),
        "grad/zero_fraction": np.mean(values == 0),
        "grad/nans": 0,
        "grad/infs": 0,
        "weight/norm": norm(weights),
        "weight/update_ratio": norm(np.concatenate(list(following.values())) - weights)
        / norm(weights),
        **{f"layer_grad_norm/{name}": norm(g) for name, g in seen.gradients.items()},
        **{f"layer_zero_fraction/{name}": np.mean(g == 0) for name, g in seen.gradients.items()},
    }


@pytest.mark.parametrize("where", ["embedded", "server"])
def test_every_metric_through_the_uploader(where, request):
    uri = request.getfixturevalue("server") if where == "server" else None
    torch.manual_seed(0)
    autograd_watch.init(tracking_uri=uri, experiment="every metric", run_name="<b>é</b>", every=1)
    model = Net(hidden=40)
    model.fc1.bias.data[:5] = -100  # Dead units give zeros to count.
    train(model, torch.optim.AdamW(model.parameters(), lr=0.01), 7, truth := Truth(model))
    autograd_watch.finish()

    store = Store(uri)
    run = store.only_run("every metric")
    status = autograd_watch.status()
    assert (status.run_id, run.info.status) == (run.info.run_id, "FINISHED")
    assert run.info.run_id in status.url
    assert run.info.run_name == "<b>é</b>"
    truth.check(store.load(run))
    truth.see(None)
    pairs = zip(truth.seen, truth.seen[1:], strict=False)
    expected = [expected_metrics(seen, following.weights) for seen, following in pairs]
    counts = ["nonfinite_steps", "skipped_steps", "spikes"]
    assert store.own_keys(run) == {
        f"watch/{key}" for key in [*expected[0], *counts, "step_seconds"]
    }
    assert expected[0]["grad/zeros"] >= 50
    for key in expected[0]:
        wanted = [step[key] for step in expected]
        within = pytest.approx(wanted, rel=BIN_WIDTH) if key == "grad/median" else close(wanted)
        assert store.values(run, f"watch/{key}") == within, key
        assert store.steps(run, f"watch/{key}") == list(range(7))
    for key in counts:
        assert store.points(run, f"watch/{key}") == [(0, 0), (6, 0)]
    described = {"model": "Net", "optimizer": "AdamW", "optimizer.lr": "0.01", "options/every": "1"}
    described["parameters"] = str(sum(p.numel() for p in model.parameters()))
    assert {key: run.data.params[f"watch/{key}"] for key in described} == described
    assert all(key.startswith("watch/") for key in run.data.params)


def test_long_runs_are_thinned_but_keep_spikes_and_the_last_step(watch, server):
    watch.options(experiment="long", every=10**6)
    model = nn.Linear(6, 3)
    spiking = {1501: 1e3, 2001: math.nan}
    train(model, sgd(model, lr=0), 2100, loss_of=lambda m, n: loss_of(m, n) * spiking.get(n, 1))
    store = deliver(watch, server)
    run = store.only_run("long")
    steps = store.steps(run, "watch/lr")
    assert steps == sorted(
        {
            *range(1000),
            *range(1000, 1024, 2),
            *range(1024, 2048, 4),
            *range(2048, 2100, 8),
            1501,
            2001,
            2099,
        }
    )
    assert dict(store.points(run, "watch/loss"))[1501] > 100
    assert store.points(run, "watch/spikes") == [(0, 0), (1501, 1), (2099, 1)]
    assert store.points(run, "watch/nonfinite_steps")[:2] == [(0, 0), (2001, 1)]
    assert store.points(run, "watch/grad/nans") == [(0, 0), (2001, 21)]
    assert store.steps(run, "watch/layer_grad_norm/weight") == [0]
    assert store.points(run, "watch/loss") == [
        *store.points(run, "watch/loss_until_nan"),
        (2099, math.nan),
    ]
    for key in store.own_keys(run) - {"watch/loss"}:
        assert all(abs(value) < 1e300 for value in store.values(run, key)), key


def test_awkward_names_get_their_own_series(watch, server):
    watch.options(experiment="awkward")
    names = ["size (MB)", "size [MB]", "a/b", "a_b", "A_b", "x" * 400, "nul\0", "日本"]
    model = nn.ParameterDict({name: torch.ones(1) for name in names})
    weighted = lambda m, _: sum((n + 1) * m[name].sum() for n, name in enumerate(names))  # noqa: E731
    train(model, sgd(model), 1, loss_of=weighted)
    store = deliver(watch, server)
    run = store.only_run("awkward")
    norms = [v for key, v in run.data.metrics.items() if key.startswith("watch/layer_grad_norm/")]
    assert sorted(norms) == list(range(1, len(names) + 1))
    assert sorted(store.load(run).tensors().name) == sorted(names)


@pytest.mark.parametrize("cap", [0, 7, 24, 100])
def test_past_the_cap_layers_are_pooled_and_streams_share_it(watch, server, cap):
    autograd_watch.finish()
    leftover = sgd(model := Net())
    watch.options(experiment=f"cap {cap}", max_series=cap)
    models = [nn.Sequential(*(Net(outputs=6) for _ in range(6))) for _ in range(2)]
    for model, optimizer in [(model, sgd(model)) for model in models]:
        train(model, optimizer, 1)
    store = deliver(watch, server)
    run = store.only_run(f"cap {cap}")
    metrics = run.data.metrics
    assert cap // 2 <= sum("/layer_" in key for key in metrics) <= cap
    for prefix in ("watch", "watch/Sequential_2") if cap else ():
        pooled = [v for key, v in metrics.items() if key.startswith(f"{prefix}/layer_grad_norm/")]
        assert math.hypot(*pooled) == close(metrics[f"{prefix}/grad_norm"])
    assert run.data.params["watch/Sequential_2/stream"] == "Sequential_2"
    assert len(store.load(run).tensors()) == 48
    assert leftover.param_groups


def test_excluded_layers_have_no_series_but_count_in_totals(watch, server):
    watch.options(experiment="excluded", exclude="fc1.*,*.bias")
    model = Net()
    train(model, sgd(model), 1, truth := Truth(model))
    metrics = deliver(watch, server).only_run("excluded").data.metrics
    assert [key for key in metrics if "layer_grad" in key] == ["watch/layer_grad_norm/fc2.weight"]
    assert metrics["watch/grad/std"] == close(truth.seen[0].everything.std())


@pytest.mark.parametrize(
    "call", quick_only(["create_run", "log_batch", "log_artifact", "set_terminated"], "log_batch")
)
def test_an_answer_that_is_lost_causes_no_duplicate(watch, server, call, monkeypatch):
    watch.options(experiment=f"lost {call}")
    model = Net()
    train(model, sgd(model), 3)
    autograd_watch.finish()
    original = getattr(MlflowClient, call)

    def unanswered(*args, **kwargs):
        original(*args, **kwargs)
        raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, call, unanswered)
        # Its second try finds the run, and so has no need of that call.
        assert sync([watch.root], server) == (call == "create_run")
    store = deliver(watch, server)
    run = store.only_run(f"lost {call}")
    assert (store.steps(run, "watch/loss"), run.info.status) == ([0, 1, 2], "FINISHED")
    assert len(store.load(run).steps()) == 3


def test_a_store_whose_creation_is_interrupted_does_not_exist(monkeypatch):
    def interrupted(uri):
        Path(uri.removeprefix("sqlite:///")).write_text("half a database")
        raise KeyboardInterrupt

    monkeypatch.setattr(store_module, "MlflowClient", interrupted)
    with pytest.raises(KeyboardInterrupt):
        store_module.client(f"sqlite:///{Path.cwd()}/mlflow.db")
    assert os.listdir() == []


@pytest.mark.slow
def test_a_folder_with_an_awkward_name():
    # Before 2.1, SQLAlchemy has no way to open a path with a question mark.
    Path(folder := "my runs é 100%41" + "?" * is_at_least("sqlalchemy", 2, 1)).mkdir()
    os.chdir(folder)
    autograd_watch.init()
    model = Net()
    train(model, sgd(model), 2)
    autograd_watch.finish()
    assert Path("mlflow.db").exists()
    assert len(autograd_watch.load(autograd_watch.status().run_id).steps()) == 2


def test_no_series_outgrows_its_budget_and_the_highest_spike_and_last_snapshot_are_kept(watch):
    watch.options(max_series=0)
    train(model := Net(), sgd(model), 1)
    watch.recording()
    last_of = {type(record).__name__: record for record in Reader(find(watch.root)[0]).read()}
    start, about, step, weights, end = map(last_of.get, "Start Stream Step Snapshot End".split())
    assert weights.kind == "weight"
    series, last, points = Series(start), 99_998, []
    points += series.add(about)
    for at in range(last + 1):
        loss = 1e9 if at == 77_777 else 1e3 if at % 20 == 19 else 1 + at % 7 / 100
        points += series.add(replace(step, step=at, loss=loss))
        points += series.add(replace(weights, step=at)) if at > last - 9000 else ()
    points += series.add(end)
    losses = {point.step: point.value for point in points if point.key == "watch/loss"}
    norms = [point.step for point in points if point.key == "watch/weight/norm"]
    assert (losses[77_777], max(losses), norms[-1]) == (1e9, last, last)
    assert len(norms) < 2000 < len(losses) < 3500


def test_a_snapshot_with_a_nan_gives_counts_and_no_figure_that_could_read_as_zero(watch):
    model = Net()
    model.fc1.bias.data[:6] = -100  # So that some of its gradient stays exactly zero.
    train(model, sgd(model), 6, loss_of=lambda m, n: loss_of(m, n) * (math.nan if n == 3 else 1))
    assert (watch.recording().tensors().query("nans > 0").norm == 0).any()
    assert main(["sync"]) == 0
    store = Store()
    run = store.only_run()
    counts = {f"watch/grad/{name}" for name in ("zeros", "nans", "infs")}
    for key in run.data.metrics:
        if key.startswith(("watch/grad/", "watch/layer_")):
            assert store.steps(run, key) == list(range(6 if key in counts else 3)), key


@pytest.mark.slow
def test_only_an_experiment_of_ours_gets_the_view_and_only_a_run_of_ours_a_colour(server):
    client = Store(server).client
    theirs = client.create_experiment("a team's own")
    their_run = client.create_run(theirs).info.run_id
    for experiment, factor in (("a team's own", 1), ("made by us", 1), ("made by us", math.nan)):
        autograd_watch.init(tracking_uri=server, experiment=experiment)
        train(model := Net(), sgd(model), 2, loss_of=lambda m, n, by=factor: loss_of(m, n) * by)
        autograd_watch.finish()
    assert client.get_experiment(theirs).tags == {}
    assert set(client.get_experiment_by_name("made by us").tags) == set(saved_view.tags())
    assert json.loads(saved_view.tags()[saved_view.KEY])["name"] == "Health"
    well, sick = (run.data.tags["mlflow.runColor"] for run in Store(server).runs("made by us"))
    assert sick in SHADES["error"]
    assert well in SHADES["ok"]
    os.environ["MLFLOW_RUN_ID"] = their_run
    autograd_watch.init(tracking_uri=server)
    train(model := Net(), sgd(model), 2)
    autograd_watch.finish()
    tags = client.get_run(their_run).data.tags
    assert ("watch.health" in tags, "mlflow.runColor" in tags) == (True, False)


@pytest.mark.slow
def test_runs_that_follow_each_other_have_different_colours(watch):
    for _ in SHADES["ok"]:
        train(model := Net(), sgd(model), 2)
        autograd_watch.finish()
        watch.options()
    colours = [run.data.tags["mlflow.runColor"] for run in deliver(watch).runs()]
    assert sorted(colours) == sorted(SHADES["ok"])
