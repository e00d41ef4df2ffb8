"""Places where the page could mislead, or get in the reader's way."""

import itertools
import math
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from autograd_watch.cli import main
from autograd_watch.report import row_labels
from autograd_watch.report.page import render
from autograd_watch.report.report_data import replay
from autograd_watch.schema import records
from tests.benchmarks.scorecard import loops, tasks
from tests.report import runs
from tests.report.reading import cell_value, place
from tests.support.marks import needs_saved_tensors
from tests.support.models import Net, loss_of, sgd
from tests.support.with_transformers import trainer

LORA = [
    f"base_model.model.model.layers.{at}.self_attn.{part}_proj.lora_{half}.default.weight"
    for at in (0, 1, 10, 11)
    for part in "qv"
    for half in "AB"
]


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """Its loss is NaN from step 101. The snapshot before that is at step 96."""
    folder = tmp_path_factory.mktemp("broken")
    runs.plain(folder, 130, lambda m, n: loss_of(m, n) * (math.nan if n == 101 else 1))
    return runs.html(folder)


def test_around_a_nan_each_figure_is_of_its_own_step(show, broken):
    page = show(broken)
    page.locator("#findings button").click()
    expect(page.locator("#charts .value").first).to_have_text("NaN or Inf")
    expect(page.locator("#leads")).to_have_text(
        "All 4 tensors became NaN or Inf together, at step 101."
    )
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".grad figcaption")).to_have_text(
        "Gradientat step 96, the last snapshot before 100"
    )
    assert float(page.locator("#charts .value").first.inner_text()) > 0


def test_figures_beside_a_nan_say_that_they_are_of_the_finite_values(show):
    runs.awkward("run")
    page = show(runs.html("run"))
    page.locator("#findings button").click()
    expect(page.locator(".grad .finite-only")).to_contain_text("only the finite values: 1 of 3")
    page.get_by_role("treeitem", name="zero").click()
    expect(page.locator(".grad .finite-only")).to_be_hidden()
    expect(page.locator(".grad dl")).to_contain_text("zeros100% (2)")


def test_in_a_narrow_frame_a_double_click_zooms_out_and_a_click_leads_on(show, broken):
    page = show(broken, 900)
    page.locator("#findings button").click()
    assert page.evaluate("isZoomed()")
    page.locator("#cells").dblclick(position=place(page, "fc1.bias", 90), delay=60)
    page.wait_for_timeout(700)
    assert page.evaluate("view.range") == [0, 129]
    page.set_viewport_size({"width": 900, "height": 400})
    page.evaluate("byId('cells').scrollIntoView({block: 'end'})")
    page.locator("#cells").click(position=place(page, "fc1.weight", 20))
    expect(page.locator(".grad canvas")).to_be_in_viewport()


def test_up_and_down_on_a_curve_choose_a_layer_and_do_not_scroll(show, broken):
    page = show(broken, 900)
    page.locator("#cells").click(position=place(page, "fc1.weight", 20))
    page.locator("#charts canvas").first.click()
    top = page.evaluate("scrollY")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#layer-name")).to_have_text("fc1.bias")
    page.wait_for_timeout(300)
    assert page.evaluate("scrollY") == top


@pytest.mark.parametrize("width", [514, 1440])
def test_long_names_keep_their_numbers_and_lose_what_they_share(show, width):
    steps = [runs.step(at, *[1.0] * len(LORA)) for at in range(3)]
    page = show(render(replay([runs.start(), runs.stream(*LORA), *steps])), width)
    expected = [
        f"{at}.{p}_proj.lora_{half}" for at in (0, 1, 10, 11) for p in "qv" for half in "AB"
    ]
    assert page.locator("#labels .path").all_text_contents() == expected
    cut = "spans => spans.filter(span => span.scrollWidth > span.clientWidth).length"
    assert page.locator("#labels .path > span").evaluate_all(cut) == 0
    in_a_picture = row_labels.shortened(LORA, ".", 22)
    assert len(set(in_a_picture)) == len(LORA)
    assert max(map(len, in_a_picture)) <= 22


def test_a_dead_layer_in_a_residual_model(show):
    with runs.recorded("run", activations=True):
        task = tasks.vit()
        task.layer("blocks.1.up").bias.data.fill_(-50)
        loops.train(task, steps=60)
    page = show(runs.html("run"))
    expect(page.locator("#findings .message")).to_contain_text(
        "Earlier layers still get a gradient"
    )
    page.select_option("#measure", "Dead units")
    flagged = page.locator("#labels > div:has(.flag)")
    expect(flagged).to_have_attribute("title", "blocks.1.act")
    assert cell_value(page, "blocks.1.act", 30) == 100


@needs_saved_tensors
def test_a_trainers_metrics_epochs_and_ending_are_shown(show):
    with runs.recorded("run", run_name="tuning <b>"):
        settings = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 1}
        built, _ = trainer(**settings, num_train_epochs=2)
        log = built.log
        built.log = lambda logs, *rest: log(logs | {"reward": built.state.global_step / 2}, *rest)
        built.train()
    page, history = show(runs.html("run")), built.state.log_history
    last = [row for row in history if "eval_loss" in row][-1]
    shown = page.locator("#charts [data-key='metric eval_loss'] .value").inner_text()
    assert float(shown) == pytest.approx(last["eval_loss"], rel=1e-3)
    assert page.evaluate("view.stream.epochs") == [[last["step"] // 2, 1], [last["step"], 2]]
    page.click("#further summary")
    expect(page.locator("#further summary")).to_have_text(
        "More curves: reward, Activation size, Attention logit, Samples a second, Step time"
    )
    expect(page.locator("[data-key='metric reward'] .value")).to_have_text(f"{last['step'] / 2:g}")
    expect(page.locator("#title")).to_have_text("tuning <b>")
    expect(page.locator("#about")).to_contain_text("finished")


def test_how_a_run_ended_is_at_the_top(show):
    end = records.Exit(1.0, "FAILED", "KeyError", "'labels'"), records.End(1.0, "FAILED")
    page = show(render(replay([runs.start(), runs.stream("w"), runs.step(0, 1.0), *end])))
    expect(page.locator("#about")).to_contain_text("crashed at step 1: KeyError: 'labels'")
    expect(page.locator("#age")).to_be_hidden()


def test_a_comparison_blames_the_run_that_blows_up_and_not_a_scalers_overflows(show):
    for name, blows_up_at in (("healthy", None), ("sick", 30)):
        with runs.recorded(name, run_name=name):
            model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0**10)
            optimizer = sgd(model)
            for step in range(40):
                optimizer.zero_grad()
                loss = loss_of(model, step) * (math.nan if step == blows_up_at else 1)
                if name == "healthy" and step == 5:
                    loss.register_hook(lambda gradient: gradient * math.inf)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    assert main(["compare", "healthy", "sick"]) == 0
    page = show(Path("compare.html").read_text(encoding="utf-8"))
    expect(page.locator("#about")).to_contain_text("A: healthy, ")
    assert "nan in A" not in page.locator("#findings").text_content()
    page.locator("#findings button", has_text="Only B: nonfinite").click()
    expect(page.locator("#cursor")).to_have_text("step 30")
    expect(page.locator("[data-key=loss] .value").last).to_have_text("NaN or Inf in B")


def test_the_labels_of_a_low_chart_do_not_overlap(show):
    rates = [0.003] * 5 + [0.09] * 5
    steps = [runs.step(at, 1.0, lr=rate) for at, rate in enumerate(rates)]
    page = show(render(replay([runs.start(), runs.stream("w"), *steps])))
    page.evaluate(
        """() => {
            const pen = CanvasRenderingContext2D.prototype;
            const fillText = pen.fillText;
            window.heights = {};
            pen.fillText = function (text, x, y) {
                if (text.startsWith("0.0")) heights[text] = y;
                fillText.call(this, text, x, y);
            };
        }"""
    )
    page.locator("#charts canvas").first.press("Home")
    page.wait_for_function("() => Object.keys(heights).length > 1")
    heights = sorted(page.evaluate("Object.values(heights)"))
    assert min(below - above for above, below in itertools.pairwise(heights)) >= 11


def runaway_step(at):
    """The small tensor grows most, and the loss spikes some steps after it has begun to rise."""
    growth = 1.5 ** max(0, at - 249)
    wide = 0.01 if at < 180 else 1.0  # Only against its early size does it grow the most.
    norms = wide * growth, 0.1 * growth**1.2
    loss = (0.1 + 0.9**at) * growth
    return runs.step(at, *norms, loss=loss, grad_norm=math.hypot(*norms))


@pytest.mark.slow
def test_the_steps_around_a_finding_bear_its_name_and_rank_its_layer_first(show):
    data = replay([runs.start(), runs.stream("wide", "small"), *map(runaway_step, range(300))])
    (finding,) = data.findings
    assert (finding.code, finding.where) == ("divergence", ["small"])
    assert [incident.finding.code for incident in data.incidents] == ["gradient-spike"]
    page = show(render(data))
    page.locator("#findings button").click()
    label = f"Around step {finding.step}, divergence"
    expect(page.locator("#span option:checked")).to_have_text(label)
    expect(page.locator("#span")).not_to_contain_text("spike")
    expect(page.locator("#leads")).to_contain_text("First to move, at step 254:small 11")


@pytest.mark.slow
def test_two_findings_a_few_steps_apart_have_each_their_own_first_to_move(show):
    def loss(model, now):
        if now == 100:
            model.hook = model.fc1.bias.register_hook(lambda gradient: gradient * 1e3)
        elif now == 101:
            model.hook.remove()
        return runs.spoiling("fc2.weight", 110)(model, now)

    runs.plain("run", 130, loss, settings={"lr": 1e-4})
    page = show(runs.html("run"))
    for code, leads in {
        "nonfinite-backward": "at step 110:fc2.weight NaN or Inf",
        "gradient-spike": "at step 100:fc1.bias",
    }.items():
        page.locator("#findings button", has_text=f": {code}").click()
        expect(page.locator("#span option:checked")).to_contain_text(code)
        expect(page.locator("#leads")).to_contain_text(leads)
