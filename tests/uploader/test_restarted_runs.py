"""What MLflow shows of a run that crashed and was restarted, and what delivering it costs."""

import contextlib
import json
import math
import os
import shutil
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from mlflow import MlflowClient

import autograd_watch
from autograd_watch.journal import lineage
from autograd_watch.journal.reader import Reader, find
from autograd_watch.journal.writer import Writer
from autograd_watch.schema import records
from autograd_watch.uploader.mlflow.attempts import Attempts
from autograd_watch.uploader.mlflow.delivery import Delivery
from autograd_watch.uploader.mlflow.journal_upload import JournalUpload
from autograd_watch.uploader.mlflow.series import Point
from autograd_watch.uploader.sync import sync
from tests.support.marks import quick_only
from tests.support.models import Net, loss_of
from tests.support.processes import eventually, python, script
from tests.support.servers import Store, embedded

ROOT = Path(".autograd_watch")
LOSS = "watch/loss"


def attempt(
    until,
    *,
    load=None,
    scale=1.0,
    crashes=True,
    nan_at=(),
    clip_from=math.inf,
    second_from=math.inf,
    after_step=lambda step: None,
    **options,
):
    """Train up to a step, from the checkpoint of step `load`, and return each step's loss.

    A checkpoint is saved after every second step, unless the file is there already.
    A second model trains too, from the step `second_from` on.
    """
    autograd_watch.init(offline=True, every=1, **options)
    torch.manual_seed(0)
    model = Net()
    second = torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    second_optimizer = torch.optim.Adam(second.parameters(), 0.01)
    everything = [model, optimizer, second, second_optimizer]
    if load is not None:
        for part, state in zip(everything, torch.load(f"{load}.pt"), strict=True):
            part.load_state_dict(state)
    losses = {}
    for step in range(load or 0, until):
        optimizer.zero_grad()
        loss = loss_of(model, step) * (math.nan if step in nan_at else scale)
        loss.backward()
        if step >= clip_from:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        losses[step] = pytest.approx(loss.item(), nan_ok=True)
        if step >= second_from:
            second_optimizer.zero_grad()
            (second(torch.ones(3)).square().sum() * scale).backward()
            second_optimizer.step()
        if step % 2 and not Path(f"{step + 1}.pt").exists():
            torch.save([part.state_dict() for part in everything], f"{step + 1}.pt")
        after_step(step)
    try:
        sys.exit(1 if crashes else 0)
    except SystemExit:
        autograd_watch.finish()
    return losses


class Destination:
    """A real store, and the one run of this test in it."""

    def __init__(self, uri, experiment):
        self.uri = uri
        self.experiment = experiment
        os.environ["AUTOGRAD_WATCH_TRACKING_URI"] = uri
        os.environ["AUTOGRAD_WATCH_EXPERIMENT"] = experiment

    @property
    def run(self):
        return Store(self.uri).only_run(self.experiment)

    def sync(self, path=ROOT):
        assert sync([path], self.uri)

    def uploader(self):
        """Return the delivery that the latest journal's own uploader would make."""
        return Delivery(find(ROOT)[-1].resolve(), self.uri, mock.Mock(), live=True)

    def upload(self):
        delivery = self.uploader()
        delivery.advance("KILLED")
        assert delivery.done

    def latest(self):
        return self.run.data.metrics

    def points(self, key=LOSS):
        return Store(self.uri).points(self.run, key)

    def history(self):
        store = Store(self.uri)
        run = self.run
        return {key: store.points(run, key) for key in run.data.metrics}


@pytest.fixture
def store(request):
    kind = getattr(request, "param", "file")
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    if kind == "server":
        return Destination(request.getfixturevalue("server"), request.node.name)
    return Destination(embedded() if kind == "sqlite" else Path("store").resolve().as_uri(), "ours")


in_each_store = pytest.mark.parametrize(
    "store", quick_only(["sqlite", "file", "server"], "sqlite"), indirect=True
)


def forget_upload_states():
    for state_file in ROOT.glob("*/delivery.json"):
        state_file.unlink()


def wait_for_step(step):
    """The training process writes its steps a block at a time."""
    eventually(lambda: autograd_watch.load(find(ROOT)[-1]).steps().step.max() == step, seconds=30)


def add_epoch(step, **metrics):
    """Put a framework's metrics into the latest journal, which has ended."""
    journal = find(ROOT)[-1]
    end = lineage.end_of(journal)
    with contextlib.closing(Writer(journal)) as writer:
        writer.write(records.Epoch("Net", step, end.time, step // 4, metrics), end)


def diverge():
    """Go wrong after step 6, in every kind of key."""
    losses = attempt(12, nan_at=[10], second_from=0)
    add_epoch(3, accuracy=0.5, early=1.0)
    add_epoch(11, accuracy=0.1, early=2.0)
    return losses


def recover():
    losses = attempt(8, load=6, scale=2.0, crashes=False, second_from=0)
    add_epoch(7, accuracy=0.9)
    return losses


@in_each_store
def test_sync_never_sends_abandoned_steps(store):
    losses = diverge() | recover()
    store.sync()
    history = store.history()
    assert history[LOSS] == [(step, losses[step]) for step in range(8)]
    assert history["watch/nonfinite_steps"] == [(0, 0), (6, 0), (7, 0)]
    assert history["watch/epoch/accuracy"] == [(3, 0.5), (7, 0.9)]
    assert history["watch/epoch/early"] == [(3, 1.0)]
    for key in ("watch/Linear/loss", "watch/layer_grad_norm/fc1.weight", "watch/weight/norm"):
        assert [step for step, _ in history[key]] == list(range(8)), key
    assert max(step for points in history.values() for step, _ in points) == 7


@in_each_store
def test_a_result_that_ends_as_nan_is_nan_and_its_curve_is_kept_under_another_key(store):
    losses = attempt(12, nan_at=[10])
    add_epoch(3, accuracy=0.5, mended=math.nan)
    add_epoch(11, accuracy=math.inf, mended=2.0, never=math.nan)
    store.upload()
    forget_upload_states()
    store.sync()
    finite = [(step, losses[step]) for step in range(10)]
    assert store.points() == [*finite, (11, losses[11])]
    assert store.points("watch/loss_until_nan") == finite
    assert store.points("watch/epoch/accuracy_until_nan") == [(3, 0.5)]
    latest = store.latest()
    assert {key for key in latest if math.isnan(latest[key])} == {LOSS, "watch/epoch/accuracy"}
    assert (latest["watch/epoch/mended"], "watch/epoch/never" in latest) == (2.0, False)

    attempt(9, load=6, nan_at=[7])
    store.upload()
    assert math.isnan(store.latest()[LOSS])
    losses = attempt(8, load=6, scale=2.0, crashes=False)
    store.upload()
    assert store.latest()[LOSS] == losses[7]


@in_each_store
def test_the_latest_values_are_the_restarts_though_the_store_has_abandoned_steps(store):
    diverge()
    store.upload()
    assert store.latest()["watch/nonfinite_steps"] == 2
    losses = recover()
    store.upload()
    latest = store.latest()
    assert latest[LOSS] == losses[7]
    assert latest["watch/nonfinite_steps"] == 0
    assert latest["watch/epoch/accuracy"] == 0.9
    assert latest["watch/epoch/early"] == 1.0
    assert store.points("watch/lr") == [(step, 0.01) for step in range(12)]

    before = store.history()
    store.sync()
    forget_upload_states()
    store.sync()
    assert store.history() == before

    never_misled = Destination(Path("other").resolve().as_uri(), store.experiment)
    never_misled.sync()
    # The first attempt's curve was copied when it ended with NaN, and MLflow cannot forget it.
    assert latest.pop("watch/loss_until_nan") == dict(store.points())[9]
    assert latest == never_misled.latest()


def test_a_running_restart_corrects_at_its_first_values_and_at_its_end_only(store):
    first = attempt(12)
    store.upload()
    deliveries = []
    shown = {}

    def upload(step):
        wait_for_step(step)
        if not deliveries:
            deliveries.append(store.uploader())
        deliveries[0].advance()
        shown[step] = store.latest()[LOSS]

    losses = attempt(9, load=6, scale=2.0, crashes=False, after_step=upload)
    deliveries[0].advance()
    assert shown == dict.fromkeys([6, 7, 8], losses[6])
    assert store.latest()[LOSS] == losses[8]
    at_last_step = [value for step, value in store.points() if step == 11]
    expected = sorted(each.expected for each in (first[11], losses[6], losses[8]))
    assert at_last_step == pytest.approx(expected)


def test_a_restart_that_passes_the_abandoned_steps_needs_no_correction(store):
    losses = attempt(8)
    store.upload()
    losses |= attempt(10, load=4, crashes=False)
    store.upload()
    assert store.points() == sorted(losses.items())


@pytest.mark.parametrize("online", [False, True])
def test_several_restarts_of_which_one_goes_back_before_another(store, online):
    surviving = {}
    for until, load, scale in [(14, None, 1.0), (12, 8, 2.0), (7, 4, 3.0), (6, 4, 4.0)]:
        surviving = {step: loss for step, loss in surviving.items() if step < load}
        surviving |= attempt(until, load=load, scale=scale)
        if online:
            store.upload()
            assert store.latest()[LOSS] == surviving[until - 1]
    store.sync()
    assert store.latest()[LOSS] == surviving[5]
    if not online:
        assert store.points() == sorted(surviving.items())


@in_each_store
@pytest.mark.parametrize("online", [False, True])
def test_a_key_that_only_the_abandoned_attempt_has_is_absent_or_nan(store, online):
    keys = ["watch/grad_norm_clipped", "watch/Linear/loss"]
    attempt(12, clip_from=9, second_from=10)
    if online:
        store.upload()
    attempt(6, load=4)
    store.sync()
    latest = store.latest()
    if online:
        assert [math.isnan(latest[key]) for key in keys] == [True, True]
        store.sync()
        assert len(store.points(keys[0])) == 3 + 1
    else:
        assert [key in latest for key in keys] == [False, False]
    attempt(8, load=6, clip_from=7, crashes=False)
    store.sync()
    assert store.latest()[keys[0]] == pytest.approx(0.01, rel=1e-3)


def test_a_stream_that_the_restart_does_not_step_keeps_what_came_before_the_checkpoint():
    main = [Point("loss", 1.0, 10 * step, step, "main") for step in range(4)]
    other = [Point("other/loss", 1.0, 10 * step + 5, 100 + step, "other") for step in range(4)]
    attempts = Attempts()
    attempts.add(main + other)
    assert attempts.restart({"main": 2}) == {*main[2:], *other[2:]}
    assert attempts.latest() == {"loss": main[1], "other/loss": other[1]}


def test_steps_that_were_left_out_are_sent_when_a_restart_gives_the_same_values(store):
    losses = attempt(10)

    def sync_early(step):
        if step == 4:
            wait_for_step(step)
            store.sync()

    attempt(8, load=4, crashes=False, after_step=sync_early)
    store.upload()
    assert store.points() == [(step, losses[step]) for step in range(8)]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_journals_of_a_restarted_run_can_be_synced_one_by_one(store, order):
    losses = attempt(10) | attempt(6, load=4, scale=2.0, crashes=False)
    for number in order:
        store.sync(find(ROOT)[number])
        points = store.points()
        assert points == [(step, losses[step]) for step in range(len(points))]
    assert len(points) == 6
    assert store.run.info.status == "FINISHED"


def test_an_uploader_that_is_overtaken_by_the_restart_sends_no_abandoned_step(store):
    losses = attempt(10)
    late = store.uploader()
    losses |= attempt(6, load=4, scale=2.0, crashes=False)
    late.advance()
    assert store.points() == [(step, losses[step]) for step in range(4)]


def test_sync_corrects_a_run_that_the_last_release_delivered(store):
    attempt(10, nan_at=[8])
    store.upload()
    losses = attempt(6, load=4, scale=2.0, crashes=False)
    with mock.patch("autograd_watch.uploader.mlflow.latest_values.LatestValues.correct"):
        store.upload()
    for state_file in ROOT.glob("*/delivery.json"):
        fields = json.loads(state_file.read_text())
        del fields["version"], fields["has_gaps"]
        fields |= {"timed": True, "owing": fields.pop("has_pending")}
        state_file.write_text(json.dumps(fields))
    before = store.points()
    store.sync()
    assert store.latest()["watch/nonfinite_steps"] == 0
    assert store.latest()[LOSS] == losses[5]
    assert len(store.points()) == len(before) + 1


def test_a_restart_repeats_no_point_of_a_journal_whose_count_is_unknown(store):
    losses = attempt(6)
    store.upload()
    forget_upload_states()
    losses |= attempt(8, load=4, crashes=False)
    store.upload()
    assert store.points() == sorted(losses.items())


def test_a_correction_whose_answer_is_lost_is_not_repeated(store, monkeypatch):
    attempt(10)
    store.upload()
    losses = attempt(6, load=4, scale=2.0, crashes=False)
    log_batch = MlflowClient.log_batch

    def unanswered(client, run_id, metrics=(), **others):
        log_batch(client, run_id, metrics, **others)
        if any(metric.step == 9 for metric in metrics):
            raise ConnectionError

    monkeypatch.setattr(MlflowClient, "log_batch", unanswered)
    delivery = store.uploader()
    with pytest.raises(ConnectionError):
        delivery.advance()
    delivery.advance()
    assert store.latest()[LOSS] == losses[5]
    assert [step for step, _ in store.points()].count(9) == 2


def test_what_a_later_process_has_logged_is_not_corrected(store):
    attempt(10)
    attempt(6, load=4, scale=2.0)
    store.sync()
    later = int(time.time() * 1000) + 60_000
    Store(store.uri).client.log_metric(store.run.info.run_id, LOSS, 0.125, later, step=7)
    store.sync()
    assert store.latest()[LOSS] == 0.125


def test_a_restarted_run_still_says_which_run_it_started_from(store):
    attempt(4, crashes=False, run_name="first")
    attempt(8, load=4, run_name="branch")
    attempt(8, load=6, crashes=False, run_name="branch")
    store.sync()
    first, branch = Store(store.uri).runs(store.experiment)
    assert branch.data.tags["watch.started_from"] == first.info.run_id


def test_sync_reads_each_step_once_however_often_a_run_was_restarted(store, monkeypatch):
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counting(*arguments):
            calls[name] += name != "take" or isinstance(arguments[1], records.Step)
            return original(*arguments)

        monkeypatch.setattr(owner, name, counting)

    count(JournalUpload, "take")
    count(Reader, "read_segment")
    count(lineage, "journals_of_run")
    work = {}
    for parts in (3, 12):
        for part in range(parts):
            attempt(2 * part + 3, load=2 * part or None, dir=f"{parts} parts")
        calls.clear()
        store.sync(Path(f"{parts} parts"))
        work[parts] = dict(calls)
        for checkpoint in Path().glob("*.pt"):
            checkpoint.unlink()
    assert [work[parts]["take"] for parts in work] == [3 * 3, 3 * 12]
    assert work[12]["journals_of_run"] == work[3]["journals_of_run"]
    assert work[12]["read_segment"] <= 5 * work[3]["read_segment"]


def test_an_unreadable_journal_does_not_stop_a_restarted_run(store, capsys):
    attempt(6)
    losses = attempt(5, load=4, scale=2.0, crashes=False)
    broken = ROOT / "0-broken"
    broken.mkdir()
    (broken / "000000.agw").write_bytes(b"this is no journal at all")
    assert not sync([ROOT], store.uri)
    assert f"{broken} was not delivered whole" in capsys.readouterr().err
    assert store.latest()[LOSS] == losses[4]


DIVERGES_ONCE = """
    import os, torch
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    restarted = os.path.exists("last.pt")
    if restarted:
        weights, state = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in range(20, 40) if restarted else range(60):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).square().mean()
        loss.backward()
        optimizer.step()
        if step == 19:
            torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")
            optimizer.param_groups[0]["lr"] = 100.0
    assert restarted, "diverged"
    print(loss.item())
"""


@pytest.mark.slow
@pytest.mark.parametrize("store", ["server"], indirect=True)
def test_real_uploaders_leave_the_restarts_loss_as_the_latest(store):
    variables = {
        "AUTOGRAD_WATCH": 1,
        "MLFLOW_TRACKING_URI": store.uri,
        "MLFLOW_EXPERIMENT_NAME": store.experiment,
    }
    python(script(DIVERGES_ONCE), code=1, **variables)
    eventually(lambda: store.run.info.status == "FAILED")
    assert store.latest()["watch/lr"] == 100.0
    last_loss = float(python("train.py", **variables).stdout)
    eventually(lambda: store.run.info.status == "FINISHED")
    assert store.latest()[LOSS] == pytest.approx(last_loss)
    assert store.latest()["watch/lr"] == 0.01


def in_a_run_of_the_users(store):
    """Return the variables with which scripts record offline for a new run of the user's."""
    client = Store(store.uri).client
    run = client.create_run(client.create_experiment(store.experiment))
    return {
        "AUTOGRAD_WATCH": 1,
        "AUTOGRAD_WATCH_OFFLINE": 1,
        "MLFLOW_RUN_ID": run.info.run_id,
        "MLFLOW_TRACKING_URI": store.uri,
    }


@pytest.mark.slow
def test_a_restart_without_the_earlier_journal_corrects_a_run_of_the_users(store):
    variables = in_a_run_of_the_users(store)
    python(script(DIVERGES_ONCE), code=1, **variables)
    store.upload()
    shutil.rmtree(ROOT)
    last_loss = float(python("train.py", AUTOGRAD_WATCH_FIRST_STEP=20, **variables).stdout)
    store.upload()
    assert store.latest()[LOSS] == pytest.approx(last_loss)


@pytest.mark.slow
def test_a_restart_keeps_the_keys_of_a_process_that_counted_afresh(store):
    variables = in_a_run_of_the_users(store)
    python(script(DIVERGES_ONCE.replace("seed(0)", "seed(1)")), code=1, **variables)
    store.upload()
    unrelated = store.points()
    Path("last.pt").unlink()
    python(script(DIVERGES_ONCE), code=1, **variables)
    store.upload()
    last_loss = float(python("train.py", **variables).stdout)
    store.upload()
    assert store.points() == unrelated
    (key,) = [key for key in store.latest() if key.startswith("watch/part-") and "/loss" in key]
    assert store.latest()[key] == pytest.approx(last_loss)
