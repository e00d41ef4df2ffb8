"""`autograd-watch compare`. Its page is tested with the report's."""

import math
import re

import pytest
import torch
from torch import nn

import autograd_watch
from autograd_watch.cli import main
from tests.long_jobs.test_restarts import ALL, job
from tests.report import runs
from tests.support.models import Net, loss_of, sgd, train
from tests.support.truth import norm

STEPS = 70


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yesterday")
    return str(folder), runs.plain(folder, STEPS)


@pytest.fixture
def compare(yesterday, capsys):
    def compare(*words, status=1):
        """With the latest run here."""
        assert main(["compare", yesterday[0], "--check", "--no-page", *words]) == status
        return capsys.readouterr().out

    return compare


def verdict(text):
    return re.search(r"(?m)^The runs .*", text)[0]


def today(*arguments, **options):
    return runs.plain(".autograd_watch", *arguments or [STEPS], **options)


def test_the_same_training_agrees_however_it_was_watched(compare):
    today(50, every=7)
    text = compare(status=0)
    assert verdict(text) == "The runs agree, to 0.0001, in 50 common steps."
    assert "the option every is unset in A and 7 in B" in text
    assert "the last step is 69 in A and 49 in B" in text


def test_one_layers_gradient_at_one_step_between_snapshots(compare, yesterday):
    truth = today(STEPS, runs.spoiling("fc1.weight", 37, 1.01))
    text = compare()
    assert verdict(text) == "The runs part at step 37, in fc1.weight."
    assert "1 of 4 gradient norms differ while the loss agrees" in text
    shown = re.search(r"fc1.weight: gradient norm (\S+) in A, (\S+) in B", text).groups()
    true = [norm(each.seen[37].gradients["fc1.weight"]) for each in (yesterday[1], truth)]
    assert list(map(float, shown)) == pytest.approx(true, rel=6e-4)
    compare("--tolerance", "5%", status=0)


@pytest.mark.parametrize(
    ("change", "step", "words"),
    [
        ({"seed": 1}, 0, "another seed"),
        ({"settings": {"lr": 0.11}}, 0, "the learning rate is 0.1 in A and 0.11 in B"),
        ({"settings": {"momentum": 0.5}}, 1, "the gradients agree and the updates differ"),
        ({"clip_norm": 0.1}, 0, "the norm after any clipping"),
        ({"loss": lambda model, at: loss_of(model, at + (at >= 41))}, 41, "the loss is"),
        ({"loss": runs.spoiling("fc2.bias", 9)}, 9, "B has a NaN or Inf and A does not"),
    ],
)
def test_it_says_what_kind_of_difference_came_first(compare, change, step, words):
    today(**change)
    text = compare()
    assert re.match(rf"The runs part at step {step}\b", verdict(text))
    assert words in text


def test_a_nan_loss_is_blamed_on_no_layer(compare):
    today(STEPS, lambda model, step: loss_of(model, step) * (math.nan if step == 9 else 1))
    text = compare()
    assert verdict(text) == "The runs part at step 9."
    assert "gradient norm nan" not in text
    assert "only B: error [nonfinite-" in text


def test_between_seeds_it_finds_the_layer_whose_gap_lasts(compare):
    today(seed=1)
    assert "Wide gap" not in compare()

    def loss(model, step):
        if step == 30:
            model.fc1.bias.register_hook(lambda gradient: gradient / 50)
        return loss_of(model, step)

    today(seed=1, loss=loss)
    assert re.search(r"Wide gap, step 30: 1 of 4 .*\n  fc1.bias: ", compare())


@pytest.mark.parametrize("onset", [30, 32, 34])
def test_a_wide_gap_never_begins_while_the_runs_still_agree(compare, onset):
    def loss(model, step):
        if step == onset:
            model.fc1.bias.register_hook(lambda gradient: gradient / 50)
        return loss_of(model, step)

    today(loss=loss)
    text = compare()
    assert verdict(text) == f"The runs part at step {onset}, in fc1.bias."
    assert f"Wide gap, step {onset}:" in text


def test_another_model_is_compared_where_the_names_match(compare):
    with runs.recorded(".autograd_watch"):
        model = Net()
        model.extra = nn.Parameter(torch.ones(2))
        model.fc2.bias.requires_grad_(False)
        train(model, sgd(model), 3)
    assert "only B has extra" in compare()


def test_resumed_steps_are_matched_by_number_and_the_default_is_the_latest_two(capsys):
    for name, steps in (("1", range(10)), ("2", range(6, 20))):
        odd = {("2", 8): runs.step(8, 2.0, caveat="partial")}
        run = (odd.get((name, at), runs.step(at, 1.0)) for at in steps)
        runs.write(f".autograd_watch/{name}", runs.start(name), runs.stream("w"), *run)
    assert main(["compare"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("A: train-1, ")
    assert verdict(text) == "The runs part at step 8, in w."
    assert "B's step is marked partial" in text
    runs.write(".autograd_watch/3", runs.start("3"), runs.stream("w"), runs.step(99, 1.0))
    assert main(["compare", "--check"]) == 1
    assert verdict(capsys.readouterr().out) == "The runs have no step in common."


@pytest.mark.parametrize("first_attempt", ["is sound", "has a NaN"])
def test_a_resumed_run_is_judged_by_its_last_attempt(first_attempt):
    def spoilt(model, step):
        return loss_of(model, step) * (math.nan if step == 24 else 1)

    def other_batches(model, step):
        return loss_of(model, step + 100)

    is_sound = first_attempt == "is sound"
    job(30, dir="straight")
    job(30, save_at=20, dies=True, loss=loss_of if is_sound else spoilt, dir="resumed")
    job(30, load=ALL, loss=other_batches if is_sound else loss_of, dir="resumed")
    found = autograd_watch.compare("straight", "resumed").verdict
    assert found.startswith("The runs part at step 20" if is_sound else "The runs agree")


def test_findings_of_one_code_are_told_apart_unless_they_are_the_same():
    for folder, step in (("a", 3), ("b", 5), ("c", 5)):
        runs.plain(folder, loss=runs.spoiling("fc2.bias", step))
    text = autograd_watch.compare("a", "b").text()
    assert re.findall(r"only (.): error .* step (\d+):", text) == [("A", "3"), ("B", "5")]
    listed = (autograd_watch.compare("b", "c").text()).partition("Findings:\n")[2].splitlines()
    assert [line.partition(" [")[0] for line in listed] == ["  both: error"]
