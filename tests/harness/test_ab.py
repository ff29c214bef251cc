"""`ab`: where arms come from, and one grid from its interruption to its saved table."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from eval import ROOT
from eval.arms import Arm, Experiment, load_experiment, make_arms, other_version
from eval.device import device_name
from eval.errors import ConfigError
from leaderboard.row import Row
from leaderboard.sources import gather
from leaderboard.store import read_board, write_row

ONE = [Arm("new.py", Path("new.py"), {})]

FLAGGED = """
import os, time, torch
from reference import ref_kernel
torch.set_num_threads(1)  # beside other tests, threads that wait for each other take longer than the sleep
WAY = os.environ["SUBMISSION_WAY"]
def custom_kernel(data):
    with open("calls", "a") as calls:
        print(WAY, os.getpid(), data[0].float().sum().item(), file=calls)
    time.sleep(0.3 if WAY == "slow" else 0.03)  # both sleep, so that a busy machine's noise is small beside either
    return data[0] * 1 if WAY == "wrong" else ref_kernel(data)
"""


def test_flags_form_a_grid():
    arms = make_arms(ONE, Experiment(), {"A": "1,2", "B": ",x", "C": "all"})
    assert [arm.name for arm in arms] == ["A=1 B=", "A=1 B=x", "A=2 B=", "A=2 B=x"]
    assert arms[0].flags == {"A": "1", "C": "all"} and arms[3].flags == {"A": "2", "B": "x", "C": "all"}
    assert [arm.name for arm in make_arms(ONE, Experiment(), {"A": "1,1"})] == ["A=1", "A=1 #2"]


@pytest.mark.parametrize(
    ("grid", "cause"), [({"A": "1"}, "two arms"), (dict.fromkeys("ABCDEFGHIJKLMNOPQRST", "1,2,3"), "limit")]
)
def test_too_few_or_too_many_arms(grid, cause):
    with pytest.raises(ConfigError, match=cause):
        make_arms(ONE, Experiment(), grid)


def test_experiments(harness):
    for path in (ROOT / "configs/experiments").glob("*.yaml"):
        assert len(make_arms(ONE, load_experiment(path.stem), {})) >= 2
    path = harness.write("mine.yaml", "env: {T: off}\ncases: [B2]\narms:\n  plain:\n  wide: {N: 010}\n")
    experiment = load_experiment(str(path))
    assert [arm.flags for arm in make_arms(ONE, experiment, {})] == [{"T": "off"}, {"T": "off", "N": "010"}]
    assert experiment.cases == ("B2",)
    with pytest.raises(ConfigError, match="'arm' is unknown"):
        load_experiment(str(harness.write("typo.yaml", "arm: {}")))


def versioned(harness):
    """A repository whose committed kernel is wrong, in an mxmoe of its own above the submission."""
    submission = harness.write("repo/entries/entry.py", "from mxmoe import custom_kernel\n")
    harness.write("repo/mxmoe/__init__.py", "def custom_kernel(data):\n    raise ValueError('the old kernel')\n")
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@example.org commit -qm old"):
        subprocess.run(["git", "-C", harness.folder / "repo", *command.split()], check=True)
    submission.write_text("from reference import custom_kernel\n")
    return submission


def test_a_git_ref_runs_its_own_kernels(harness):
    run = harness("--mode", "profile", "--submission", versioned(harness), "--vs", "HEAD", "--suite", harness.suite())
    assert run.code == 1 and "ValueError: the old kernel" in run.text and run.text.count("Chrome trace") == 1


def test_a_row_comes_back_with_its_flags_and_kernels(harness):
    submission = harness.write("entry.py", "import mxmoe\n")
    league = dict.fromkeys(("name", "problem", "suite", "mode", "device"), "")
    row = Row(**league, flags={"A": "1"}, source=gather(submission).keep(harness.board))
    write_row(harness.board, row)
    submission.write_text("edited = True\n")
    arm = other_version(row.id[:6], submission, harness.board, harness.folder / "scratch")
    assert arm.flags == {"A": "1"} and arm.submission.read_text() == "import mxmoe\n"
    assert (arm.submission.parent / "mxmoe/formats.py").is_file()
    with pytest.raises(ConfigError, match="no file, no row of the board, and no git ref"):
        other_version("--output=x", submission, harness.board, harness.folder / "other")


def test_an_interrupted_grid_resumes_and_saves_the_best_checked_arm(harness):
    arguments = ["ab", "--submission", harness.write("flagged.py", FLAGGED), "--suite", harness.suite()]
    arguments += ["--env", "SUBMISSION_WAY=slow,quick,wrong", "--env", "SUBMISSION_TYPO=1", "--processes", 3]
    arguments += ["--samples", 5, "--save", "table.json", "--json", "all.json"]
    first = harness.spawn(*arguments, "--board", harness.board)
    while not list(harness.board.glob("*.unfinished")):
        assert first.poll() is None, first.communicate()[0]
        time.sleep(0.02)
    first.send_signal(signal.SIGTERM)
    first.communicate()
    assert first.returncode == 130
    calls = [line.split() for line in (harness.folder / "calls").read_text().splitlines()]
    assert len({pid for _, pid, _ in calls}) == 6
    rounds = [calls[start : start + 6] for start in range(12, 42, 6)]  # after two warm-up calls each
    assert all(len({pid for _, pid, _ in calls}) == 6 and len({x for _, _, x in calls}) == 1 for calls in rounds)
    assert len({tuple(pid for _, pid, _ in calls) for calls in rounds}) > 1

    (harness.folder / "calls").unlink()
    run = harness.afresh(*arguments)
    assert run.code == 1 and "Resuming: 1 of 2" in run.text, run.text
    assert "quick" not in (harness.folder / "calls").read_text()
    assert [interval.verdict for interval in run.row.intervals] == ["faster", "faster", "failed", "failed"]
    assert "SUBMISSION_TYPO was never read" in run.text and "SUBMISSION_WAY was never read" not in run.text
    assert harness.json("table.json")["shapes"][0]["flags"]["SUBMISSION_WAY"] == "quick"
    everything = harness.json("all.json")
    assert everything["best"] == {"B1": "SUBMISSION_WAY=quick"}
    assert [len(times) for times in everything["heats"][0]["cases"]["B1"]["arm"]["times_us"]] == [5, 5, 5]
    assert not list(harness.board.glob("*.unfinished"))


def test_results_are_kept_when_nobody_reads_the_table(harness):
    arguments = ["ab", "--submission", harness.write("flagged.py", FLAGGED), "--suite", harness.suite()]
    arguments += ["--env", "SUBMISSION_WAY=quick,quick", "--processes", 3, "--samples", 5, "--json", "all.json"]
    with harness.spawn(*arguments, "--board", harness.board, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        process.stdout.close()
    assert len(harness.json("all.json")["arms"]) == 2 and len(read_board(harness.board).rows) == 1


def save_beside_our_entry(harness, present, *arguments):
    submission = harness.write("entry.py", (ROOT / "submission.py").read_text())
    harness.write("entry.table.json", present)
    suite = harness.suite(benchmarks=[{"bs": 4}, {"bs": 5}])
    options = "--suite", suite, "--device", "cpu", "--processes", 3, "--samples", 2, "--save", "entry.table.json"
    return harness("ab", "--submission", submission, *options, *arguments)


def test_saving_one_shape_keeps_the_others_and_the_flags_that_it_ran_with(harness):
    specs = [{key: size for key, size in harness.tiny.items() if key != "seed"} | {"bs": bs} for bs in (4, 5)]
    shapes = [{"name": "tuned", "spec": spec, "flags": {"SUBMISSION_MOE_BLOCK_M": "64"}} for spec in specs]
    present = json.dumps({"format": 1, "device": device_name(torch.device("cpu")), "shapes": shapes})
    run = save_beside_our_entry(harness, present, "--env", "SUBMISSION_MOE_1STAGE_DEBUG=0,no", "--case", "B2")
    assert run.code == 0, run.text
    kept, saved = harness.json("entry.table.json")["shapes"]
    assert kept == shapes[0] and saved["spec"] == specs[1]
    assert saved["flags"].keys() == {"SUBMISSION_MOE_BLOCK_M", "SUBMISSION_MOE_1STAGE_DEBUG"}


@pytest.mark.parametrize(
    ("present", "flag", "cause"),
    [
        ("my notes", "SUBMISSION_A=0,1", "cannot use the table entry.table.json"),
        ('{"format": 1, "device": "MI355X", "shapes": []}', "SUBMISSION_A=0,1", "measured on MI355X"),
        ("", "MXMOE_ROUTE=int8,bf16", "MXMOE_ROUTE holds for a whole process"),
    ],
)
def test_a_save_that_would_do_harm_is_refused_before_any_call(harness, present, flag, cause):
    run = save_beside_our_entry(harness, present, "--env", flag)
    assert (run.code, run.rows) == (2, []) and cause in run.text, run.text
    assert (harness.folder / "entry.table.json").read_text() == present
