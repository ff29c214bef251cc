"""The main job: modes, rows, seeds, replays, and what it refuses."""

import shlex
import subprocess
import sys
from itertools import islice

import pytest

from eval import ROOT
from eval.sampling import fresh_seeds
from eval.suite import Case
from leaderboard.row import loads

NOTING = """
import os, sys, torch
from reference import ref_kernel
def custom_kernel(data):
    with open(os.environ["SUBMISSION_NOTES"], "a") as notes:
        sums = data[0].float().sum().item(), data[5].view(torch.uint8).sum().item()
        print(data[5].data_ptr(), *sums, file=notes)
    assert "777123" not in str((sys.argv, dict(os.environb)))
    return ref_kernel(data)
"""


def test_a_ranked_run_gives_each_sample_new_values_at_the_same_addresses_and_replays(harness):
    submission, suite = harness.write("noting.py", NOTING), harness.suite(tests=[])

    def run(notes, *arguments):
        flags = ["--env", f"SUBMISSION_NOTES={notes}", "--env", "SUBMISSION_TYPO=1"]
        outcome = harness("--submission", submission, "--suite", suite, "--seed", 777123, *flags, *arguments)
        assert outcome.code == 0, outcome.text
        return outcome, [line.split() for line in (harness.folder / notes).read_text().splitlines()]

    whole, calls = run("whole", "--json", "row.json")
    (case,), row = whole.row.benchmarks, whole.row
    assert case.samples >= 10 and case.best_us <= case.mean_us <= case.worst_us
    assert case.gb_per_s and case.tflop_per_s and case.roofline_us and case.host_us and case.error < 1e-2
    assert len(row.tests) == 6 and row.seed == 777123 and row.source and "torch" in row.versions
    assert loads((harness.folder / "row.json").read_bytes()) == row
    assert "Rank 1 of 1" in whole.text and "suite suite" in whole.text
    assert "never read SUBMISSION_TYPO" in whole.text and "never read SUBMISSION_NOTES" not in whole.text
    addresses, activations, weights = map(set, zip(*calls[-case.samples :], strict=True))
    assert len(addresses) == 1 and len(activations) == case.samples and len(weights) > case.samples * 0.8

    part, again = run("part", "--case", "b1", "--samples", 3)
    assert [call[1:] for call in again] == [call[1:] for call in calls[6:11]]
    assert "part of the suite" in part.row.why_unranked


def test_the_printed_command_replays_a_failure(harness):
    wrong = harness.write("a b.py", "def custom_kernel(data):\n    return data[0] + 0\n")
    inline = "; ".join(f"{key}={value}" for key, value in harness.tiny.items())
    first = harness("--submission", wrong, "--mode", "test", "--case", inline)
    command = next(line for line in first.text.splitlines() if "Replay: " in line).partition("Replay: ")[2]
    again = subprocess.run(shlex.split(command), capture_output=True, text=True)
    assert first.code == again.returncode == 1
    assert first.messages["C1"].splitlines()[0] in again.stdout


def test_the_reference_runs_as_a_submission_and_rounding_is_a_choice(harness):
    arguments = "--submission", ROOT / "reference.py", "--suite", harness.suite(), "--case", "T1", "--mode", "test"
    assert "(1 of 1)" in (run := harness(*arguments, "--samples", 3)).text and run.code == 0
    run = harness(*arguments, "--rounding", "aiter")
    assert run.code == 1 and "(--rounding contest)" in run.text and run.row.rounding == "aiter"


@pytest.mark.parametrize(
    ("text", "code", "cause"),
    [
        (None, 2, "No such file"),
        ("def custom_kernel(data)\n    pass\n", 1, "line 1: SyntaxError"),
        ("kernel = None\n", 1, "defines no function custom_kernel"),
        ("import no_such_library\n", 1, "No module named 'no_such_library'"),
    ],
)
def test_a_submission_that_cannot_load_gets_a_short_message_and_no_row(harness, text, code, cause):
    path = harness.write("bad.py", text) if text else "missing.py"
    run = harness("--submission", path, "--suite", harness.suite())
    assert (run.code, run.rows) == (code, [])
    assert run.text.count(cause) == 1 and len(run.text.splitlines()) < 12


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--env", "NOVALUE"], "KEY=VALUE"),
        (["--env", "A=1", "--env", "A=2"], "A is given twice"),
        (["--device", "tpu"], "--device must be"),
        (["--device", "cuda:99"], "GPUs"),
        (["--rounding", "up"], "choose from contest"),
        (["--suite", "large"], "nor one of contest, qwen35, small"),
        (["--case", "B99"], "has no case 'B99'"),
        (["--vs", "HEAD"], "--mode profile"),
        (["--json", "."], "is a folder"),
        (["--samples", "0"], "--samples"),
    ],
)
def test_bad_usage(harness, arguments, cause):
    run = harness(*arguments)
    assert (run.code, run.rows) == (2, []) and cause in run.text


def test_fresh_seeds_are_small_distinct_and_particular_to_the_run():
    case = Case("B1", "benchmark", {"seed": 5})
    seeds = list(islice(fresh_seeds(1, case), 5000))
    assert len(set(seeds) - {5}) == 5000 and max(seeds) < 2**20
    assert seeds[:10] != list(islice(fresh_seeds(2, case), 10))


def test_help_imports_no_torch():
    script = f"import runpy, sys; sys.argv = ['run', '--help']; sys.modules['torch'] = None; runpy.run_path({str(ROOT / 'eval/run.py')!r}, run_name='__main__')"  # noqa: E501
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and all(command in done.stdout for command in ("ab", "board", "doctor", "upload"))


def test_in_process_makes_one_call_here_and_writes_no_row(harness):
    text = "import os, reference\ndef custom_kernel(data):\n    print('call in', os.getpid(), os.environ['FLAG'])\n"
    submission = harness.write("here.py", text + "    return reference.intermediates(data).out.bfloat16()\n")
    judge = harness.spawn("--submission", submission, "--suite", harness.suite(), "--in-process", "--env", "FLAG=on")
    output = judge.communicate()[0]
    assert judge.returncode == 0 and output.count("call in") == 1 and f"call in {judge.pid} on" in output
    assert "Not ranked" in output and not (harness.folder / "leaderboard").exists()


def test_code_that_changes_while_it_is_loaded_takes_no_rank(harness):
    text = "from reference import custom_kernel\nwith open(__file__, 'a') as own:\n    own.write('# edited')\n"
    run = harness(
        "--submission",
        harness.write("own.py", text),
        "--suite",
        harness.suite(),
        "--mode",
        "benchmark",
        "--samples",
        10,
    )
    assert run.code == 0 and "edited" in run.row.why_unranked
