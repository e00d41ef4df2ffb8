"""`autograd-watch check`."""

import os
import sys
from pathlib import Path

import pytest

from autograd_watch import cli
from autograd_watch.checks.builtin.loop.replica_drift import ReplicaDrift
from autograd_watch.checks.engine.catalog import Catalog
from autograd_watch.commands.check import DEFAULT_STEPS
from autograd_watch.smoke.folder import SmokeFolder
from tests.support.processes import COMMAND, ROOT, TRAINING, run, script
from tests.support.servers import free_port

FAULTS = (ROOT / "tests/support/faults.py").read_text()


def check(*words, **options):
    return run(COMMAND, "check", *words, **options).stdout


def test_the_default_is_enough_for_every_check():
    assert max(each.steps_needed for each in Catalog().stream_checks) <= DEFAULT_STEPS


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("pass", 2, "failed: nothing was trained"),
        ("raise KeyError", 1, "failed: the script exited with status 1; nothing was trained"),
        ("import os; os.kill(os.getpid(), 9)", 1, "failed: the script was killed by signal 9"),
    ],
)
def test_a_script_that_trains_nothing_fails(source, status, said, capfd):
    assert cli.main(["check", script(source)]) == status
    assert capfd.readouterr().out.startswith(said)


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"], ["--", "train.py"]])
def test_the_scripts_arguments_are_its_own(start, capfd):
    script("import sys; print(sys.argv[1:])")
    cli.main(["check", "--steps", "5", *start, "--steps", "x", "-m", "-h", "--", "y"])
    assert capfd.readouterr().out.startswith("['--steps', 'x', '-m', '-h', '--', 'y']")


@pytest.mark.parametrize("words", [[], ["absent.py"], ["--steps", "0", "train.py"]])
def test_a_mistake_in_the_command(words):
    assert check(*words, code=2) == ""


@pytest.mark.slow
def test_a_sound_script_is_stopped_and_neither_saves_nor_delivers():
    beginning = """
        import atexit, autograd_watch
        autograd_watch.init(dir="mine", offline=False, alert_url="http://127.0.0.1:%d/hook")
        atexit.register(open, "at-exit", "w")
    """
    ending = """
        try:
            train()
        finally:
            open("finally", "w")
    """
    os.mkdir("temporary")
    name = script(beginning % free_port(), FAULTS, ending)
    done = run(COMMAND, "check", name, TMPDIR=Path("temporary").absolute())
    assert done.stdout.startswith("passed: 0 findings in 250 steps\nWe stopped")
    assert done.stderr == ""
    assert sorted(os.listdir()) == ["temporary", "train.py"]
    assert list(Path("temporary").glob("autograd*")) == []


@pytest.mark.slow
def test_each_training_is_judged_and_one_that_never_steps_is_stopped():
    ending = """
        for fault in sorted(CODE_OF.keys() - {"no step"}):
            train(fault, 120)
        train("no step")
    """
    said = check(script(FAULTS, ending), code=1)
    codes = "no-gradient not-in-optimizer weights-not-changing missing-zero-grad softmax-twice"
    for code in [*codes.split(), "step-never-called"]:
        assert f"[{code}]" in said
    assert "[killed]" not in said


@pytest.mark.slow
def test_a_crash_fails():
    said = check("--steps", "all", script(TRAINING, "train(260); 1 / 0"), code=1)
    assert "failed: the script exited with status 1; 1 finding in 260 steps" in said
    assert "error [crashed]" in said


@pytest.mark.slow
def test_a_check_that_cannot_be_loaded_gives_no_pass():
    name = script(TRAINING, "train(5)")
    said = check(name, code=2, failures=True, AUTOGRAD_WATCH_CHECKS="absent.py")
    assert "failed: 0 findings in 5 steps; not every check could be made" in said


@pytest.mark.slow
def test_a_parent_does_not_go_on_when_its_worker_is_stopped():
    ending = """
        import multiprocessing
        try:
            multiprocessing.get_context("fork").Pool(2).map(train, [None, None])
        finally:
            open("saved", "w")
    """
    assert check("--steps", 20, script(FAULTS, ending)).startswith("passed: 0 findings")
    assert os.listdir() == ["train.py"]


@pytest.mark.slow
def test_torchrun():
    ending = """
        torch.distributed.init_process_group("gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(torch.distributed.get_rank())
        try:
            train(10**9)  # It goes round the wrapper, so the replicas drift apart.
        finally:
            open("saved", "w")
    """
    place = "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"
    launcher = sys.executable, "-m", "torch.distributed.run", *place
    steps = ReplicaDrift.steps_needed
    said = check("--steps", steps, *launcher, script(TRAINING, ending), code=1)
    assert f"failed: 1 finding in {steps} steps\nerror [replica-drift]" in said
    assert os.listdir() == ["train.py"]


def test_a_worker_that_begins_after_the_verdict_leaves_nothing():
    with SmokeFolder.temporary() as folder:
        folder.add_steps_needed({"dead-units": 50})
        assert folder.steps_needed() == {"dead-units": 50}
    folder.add_steps_needed({"dead-units": 50})
    assert not folder.path.exists()
