"""A planned step is recorded just as a tracker would have recorded it, whatever interrupts it."""

import contextlib
import dataclasses
import io
import math
import os
import threading
import uuid

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.data import DataLoader, TensorDataset

import autograd_watch
from autograd_watch import session
from autograd_watch.capture.probes.loss_formula import FormulaChanges
from autograd_watch.capture.step.plan import StepPlan
from autograd_watch.capture.step.planner import Planner
from autograd_watch.core import errors
from autograd_watch.journal.reader import Reader, find
from autograd_watch.schema import records
from tests.support.marks import sampled
from tests.support.truth import close, dense, norm

POINTS = ["before backward", "after backward", "after clipping", "in the update", "after the step"]
PLANNED_STEPS = [43, 47, 51, 65, 70]  # No inspection or check for edits is due near these.
CLIPS_BY_ONE_FACTOR = hasattr(nn.utils, "clip_grads_with_norm_")
COMPARED = records.Step, records.Clue, records.Batch, records.Origin, records.Notice, records.End


class LeaveStep(Exception):
    pass


class Training:
    """An ordinary loop, which calls `disturb` at the point that `when` gives for a step."""

    def __init__(self, clips, disturb=None, when=()):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
        self.spare = nn.Parameter(torch.ones(3))
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, 0.01)
        self.optimizer.register_step_post_hook(lambda *_: self.at("in the update"))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 7, 0.9)
        inputs = torch.randn(480, 8)
        self.loader = DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), 16, shuffle=True)
        self.loss_function = F.cross_entropy
        self.zeroes = True
        self.clips, self.disturb, self.when = clips, disturb, dict(when)
        self.step = 0
        self.losses, self.norms, self.clipped_norms, self.was_planned = [], [], [], []

    def at(self, point):
        if self.when.get(self.step) == point:
            del self.when[self.step]
            self.was_planned.append(session._session._watching[1].end_plan is not None)
            self.disturb(self)

    def loss(self):
        return self.loss_function(self.model(self.x) * self.spare, self.y)

    def grad_norm(self):
        return math.hypot(*(norm(dense(p.grad)) for p in self.parameters if p.grad is not None))

    def run(self):
        for _ in range(3):
            for batch in self.loader:
                self.x, self.y = batch
                with contextlib.suppress(LeaveStep):
                    self.one_step()
                self.step += 1

    def one_step(self):
        if self.zeroes:
            self.optimizer.zero_grad()
        self.at("before backward")
        loss = self.loss()
        loss.backward()
        self.losses.append(loss.item())
        self.norms.append(self.grad_norm())
        self.at("after backward")
        if self.clips:
            clip_grad_norm_(self.parameters, 0.3)
        self.clipped_norms.append(self.grad_norm())
        self.at("after clipping")
        self.optimizer.step()
        self.scheduler.step()
        self.at("after the step")


def grads(training):
    return [p.grad for p in training.parameters if p.grad is not None]


def saves(training):
    torch.save(training.optimizer.state_dict(), io.BytesIO())


def leaves_the_step(training):
    raise LeaveStep


def makes_another_pass(training):
    training.loss().backward()


def retains_a_graph(training):
    training.loss().backward(retain_graph=True)


def raises_in_backward(training):
    loss = training.loss()
    loss.register_hook(leaves_the_step)
    loss.backward()


def saves_in_backward(training):
    loss = training.loss()
    loss.register_hook(lambda _: saves(training))
    loss.backward()


def differentiates_something_else(training):
    torch.ones(3, requires_grad=True).sum().backward()


def edits(training):
    for grad in grads(training):
        grad.mul_(3)


def replaces_a_gradient(training):
    weight = training.parameters[0]
    weight.grad = torch.ones_like(weight)


def zeroes(training):
    training.optimizer.zero_grad()


def zeroes_in_place(training):
    training.optimizer.zero_grad(set_to_none=False)


def stops_zeroing(training):
    training.zeroes = not training.zeroes


def clips_by_value(training):
    if grads(training):
        clip_grad_value_(training.parameters, 0.01)


def clips_one_layer(training):
    clip_grad_norm_(training.model[0].parameters(), 0.01)


def clips_one_tensor_twice(training):
    clip_grad_norm_(training.parameters[:3] + training.parameters[:1], 0.01)


def asks_for_the_norm(training):
    clip_grad_norm_(training.parameters, math.inf)


def steps_again(training):
    training.optimizer.step()


def steps_with_a_closure(training):
    training.optimizer.step(lambda: makes_another_pass(training))


def adds_a_group(training):
    training.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))], "initial_lr": 0.1})
    training.scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 7, 0.9)


def freezes_a_layer(training):
    bias = training.model[0].bias
    bias.requires_grad_(not bias.requires_grad)


def builds_an_optimizer(training):
    torch.optim.SGD([training.spare], 0.1)


def resets_the_model(training):
    for layer in training.model[::2]:
        layer.reset_parameters()


def changes_the_loss(training):
    is_first = training.loss_function is F.cross_entropy
    training.loss_function = F.multi_margin_loss if is_first else F.cross_entropy


def has_an_outlier(training):
    training.x[5] *= 1e4
    training.y[5] = training.model(training.x[5]).argmin()


def has_a_nan_input(training):
    training.x[5] = math.nan


def has_a_nan_gradient(training):
    training.parameters[0].register_hook(lambda grad: grad * math.nan)


def has_a_nan_rate(training):
    training.optimizer.param_groups[0]["lr"] = math.nan


def has_a_tensor_rate(training):
    training.optimizer.param_groups[0]["lr"] = torch.tensor(0.01)


def begins_a_run(training):
    os.environ["MLFLOW_RUN_ID"] = uuid.uuid4().hex


def uses_a_scaler(training):
    torch.amp.GradScaler("cpu").scale(training.loss()).backward()


def passes_in_a_thread(training):
    thread = threading.Thread(target=makes_another_pass, args=[training])
    thread.start()
    thread.join()


def reads_the_journal(training):
    session.write_all()


DISTURBANCES = [
    saves,
    leaves_the_step,
    makes_another_pass,
    retains_a_graph,
    raises_in_backward,
    saves_in_backward,
    differentiates_something_else,
    edits,
    replaces_a_gradient,
    zeroes,
    zeroes_in_place,
    stops_zeroing,
    clips_by_value,
    clips_one_layer,
    clips_one_tensor_twice,
    asks_for_the_norm,
    steps_again,
    steps_with_a_closure,
    adds_a_group,
    freezes_a_layer,
    builds_an_optimizer,
    resets_the_model,
    changes_the_loss,
    has_an_outlier,
    has_a_nan_input,
    has_a_nan_gradient,
    has_a_nan_rate,
    has_a_tensor_rate,
    begins_a_run,
    uses_a_scaler,
    passes_in_a_thread,
    reads_the_journal,
]


def comparable(record):
    fields = dataclasses.asdict(record)
    fields["time"] = None
    fields["data_wait"] = fields.get("data_wait") is not None
    return repr({k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in fields.items()})


def recorded(folder, training_arguments):
    os.environ.pop("MLFLOW_RUN_ID", None)
    autograd_watch.init(offline=True, console="quiet", every=1000, dir=folder)
    training = Training(*training_arguments)
    training.run()
    autograd_watch.finish()
    found = []
    for journal in find(folder):
        own = [each for each in Reader(journal).read() if isinstance(each, COMPARED)]
        # Which step a warning is written with depends on where a block ends.
        own.sort(key=lambda each: isinstance(each, records.Notice))
        findings = [str(finding) for finding in autograd_watch.load(journal).findings]
        findings = [text.replace(os.path.relpath(journal), "JOURNAL") for text in findings]
        found.append([*map(comparable, own), *findings])
    return training, sorted(found)


def compare(tmp_path, monkeypatch, *training_arguments):
    training, planned = recorded(tmp_path / "planned", training_arguments)
    monkeypatch.setattr(Planner, "plan_after_step_of", lambda *_: None)
    _, tracked = recorded(tmp_path / "tracked", training_arguments)
    assert training.was_planned[0]
    assert len(planned) == len(tracked)
    for one, other in zip(planned, tracked, strict=True):
        assert one == other


CLIPS = [False, True] if CLIPS_BY_ONE_FACTOR else [False]


@pytest.mark.parametrize("disturb", DISTURBANCES)
def test_a_disturbance_at_one_point_after_another(tmp_path, monkeypatch, disturb):
    compare(
        tmp_path, monkeypatch, CLIPS[-1], disturb, list(zip(PLANNED_STEPS, POINTS, strict=True))
    )


@pytest.mark.slow
@pytest.mark.parametrize("point", sampled(POINTS[1:], POINTS[1]))
@pytest.mark.parametrize("disturb", DISTURBANCES)
def test_a_disturbance_at_each_point(tmp_path, monkeypatch, disturb, point):
    """The test above begins with the first point, and always clips."""
    clips = CLIPS[-1] and point in ("after clipping", "in the update")
    compare(tmp_path, monkeypatch, clips, disturb, {PLANNED_STEPS[0]: point})


@pytest.mark.parametrize("clips", CLIPS)
def test_the_figures_of_planned_steps_are_right(watch, monkeypatch, clips):
    planned = []
    after_step = StepPlan.after_step
    monkeypatch.setattr(StepPlan, "after_step", lambda plan: planned.append(1) or after_step(plan))
    watch.options(every=1000)
    training = Training(clips)
    training.run()
    steps = watch.recording().steps()
    assert len(planned) > 30  # Many of a run's first steps are inspected, and so are not planned.
    assert steps.step.tolist() == list(range(90))
    assert steps.loss.tolist() == close(training.losses)
    assert steps.grad_norm.tolist() == close(training.norms)
    assert steps.lr.tolist() == close([0.01 * 0.9 ** (step // 7) for step in range(90)])
    if clips:
        assert steps.grad_norm_clipped.tolist() == close(training.clipped_norms)


@pytest.mark.parametrize("event", ["before_backward", "after_backward", "on_clip", "before_step"])
def test_an_error_in_the_plan_loses_no_step(watch, monkeypatch, event):
    monkeypatch.setattr(StepPlan, event, lambda *_: 1 / 0)
    watch.options(every=1000)
    # Before torch 2.6, clipping hands the step to the tracker, and the plan never sees the update.
    training = Training(clips=event != "before_step" or torch.__version__ >= "2.6")
    training.run()
    steps = watch.recording().steps()
    assert steps.loss.tolist() == close(training.losses)
    assert steps.grad_norm.tolist() == close(training.norms)
    assert list(autograd_watch.status().errors) == ["plan"]
    errors.reset()


def test_a_planned_step_that_cannot_be_recorded_keeps_its_number(tmp_path, monkeypatch):
    is_new = FormulaChanges.is_new

    def runs_out_of_memory_once(training):
        def fail(*_):
            monkeypatch.setattr(FormulaChanges, "is_new", is_new)
            raise MemoryError

        monkeypatch.setattr(FormulaChanges, "is_new", fail)

    recorded(tmp_path, [False, runs_out_of_memory_once, {43: "after backward"}])
    assert autograd_watch.load(tmp_path).steps().step.tolist() == [*range(43), *range(44, 90)]
