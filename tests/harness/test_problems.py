"""Other KernelBot problems, and KernelBot's evaluator protocol."""

import base64
import os

import pytest

from eval.errors import CaseError
from eval.popcorn import parse_line

# Laid out as KernelBot's are: shared files one folder up, an evaluator of its own, and an output among the inputs.
FILES = {
    "set/utils.py": "def same(a, b):\n    return a.shape == b.shape and bool((a == b).all())\n",
    "set/eval.py": "raise SystemExit('the problem\\'s own evaluator was imported')\n",
    "set/scale/eval.py": "raise SystemExit('the problem\\'s own evaluator was imported')\n",
    "set/scale/task.py": "input_t = output_t = tuple\n",
    "set/scale/task.yml": """
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../utils.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "../eval.py"}
lang: "py"
tests: [{"size": 5, "seed": 1, "kind": "wide"}]
benchmarks: [{"size": 8, "seed": 2}, {"size": 64, "seed": 3}]
""",
    "set/scale/reference.py": """
import torch
from utils import same

def generate_input(size, seed, kind="plain", device=None):
    assert seed < 2**20
    x = torch.randn(size, 3, device=device).T + seed
    return x, torch.empty_like(x), {"factor": 2, "kind": kind}

def ref_kernel(data):
    x, out, settings = data
    return out.copy_(x.mul_(settings["factor"])), x.sum()

def check_implementation(data, output):
    return "" if all(map(same, ref_kernel(data), output)) else "the sums\\ndiffer"
""",
    "set/scale/submission.py": """
import os
import task, utils
assert task.input_t is tuple and not {"POPCORN_SEED", "POPCORN_FD"} & os.environ.keys()

def custom_kernel(data):
    x, out, settings = data
    if x.shape[1] == 6:
        raise KeyError("six")
    x *= settings["factor"] + (x.shape[1] == 7)
    return out.copy_(x), x.sum()
""",
}


@pytest.fixture
def problem(harness):
    for name, text in FILES.items():
        harness.write(name, text)
    return harness.folder / "set/scale"


def test_a_problem_folder_runs_unchanged(harness, problem):
    run = harness.afresh("--problem", problem, "--samples", 10)
    assert run.code == 0, run.text
    row = run.row
    assert (row.problem, row.ranking_by, len(row.tests), row.why_unranked) == ("scale", "last", 1, "")
    assert row.score_us == row.benchmarks[-1].mean_us


def test_it_can_be_compared_and_profiled(harness, problem):
    compared = harness.afresh("ab", "--problem", problem, "--env", "UNUSED=1,2", "--case", "B1", "--samples", 3)
    assert compared.code == 0 and "UNUSED=2" in compared.text and "95% interval" in compared.text, compared.text
    profiled = harness.afresh("--problem", problem, "--mode", "profile", "--case", "B1")
    assert profiled.code == 0 and "aten::sum" in profiled.text, profiled.text


def test_its_timeouts_hold_for_a_whole_mode(harness, problem):
    suite = harness.write("suite.yaml", f"test_timeout: 2\ntests: {[{'size': 5, 'seed': 1}] * 4}")
    slow = (
        "import time, reference\ndef custom_kernel(data):\n    time.sleep(0.6)\n    return reference.ref_kernel(data)\n"
    )
    run = harness.afresh(
        "--problem", problem, "--submission", harness.write("slow.py", slow), "--suite", suite, "--mode", "test"
    )
    assert run.code == 1 and "test_timeout allows 2 in all" in run.messages["T4"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("task.yml", "multi_gpu: true", "scale needs several GPUs"),
        ("task.yml", "lang: cu", "scale is written in 'cu'"),
        ("task.yml", "files: [{name: a.py, source: gone.py}]", "gone.py"),
        ("reference.py", "def generate_input(size): ...", "scale has no check_implementation"),
        (
            "reference.py",
            FILES["set/scale/reference.py"].replace('"kind": kind', '"net": torch.nn.ReLU()'),
            "type ReLU",
        ),
    ],
)
def test_other_kinds_of_problem_are_refused_by_name(harness, problem, name, text, cause):
    (problem / name).write_text(text)
    run = harness.afresh("--problem", problem)
    assert (run.code, run.rows) == (2, []) and cause in run.text and "Traceback" not in run.text


def evaluate(harness, mode, lines, **env):
    harness.write("specs.txt", "".join(f"{line}\n" for line in lines))
    reading, writing = os.pipe()
    judge = harness.spawn(mode, "specs.txt", env={"POPCORN_FD": str(writing), **env}, pass_fds=[writing])
    os.close(writing)
    judge.communicate()
    with open(reading) as results:
        return judge.returncode, dict(line.rstrip("\n").split(": ", 1) for line in results)


def test_protocol_tests_and_exit_codes(harness, problem):
    harness.folder = problem
    code, keys = evaluate(
        harness, "test", ["size: 5; seed: 1", "size: 7;seed: 2", "size: 6; seed: 3"], POPCORN_SEED="9"
    )
    assert code == 112
    assert "KeyError: 'six'" in keys.pop("test.2.error") and keys.pop("test.1.error").count("the sums\\ndiffer") == 1
    assert list(keys.items()) == [
        ("test-count", "3"),
        ("test.0.spec", "size: 5; seed: 1"),
        ("test.0.status", "pass"),
        ("test.1.spec", "size: 7;seed: 2"),
        ("test.1.status", "fail"),
        ("test.2.spec", "size: 6; seed: 3"),
        ("test.2.status", "fail"),
        ("check", "fail"),
    ]
    assert evaluate(harness, "leaderboard", ["size: 6; seed: 3"])[0] == 1
    assert evaluate(harness, "test", ["size: 1.5"]) == (113, {"check": "fail"})
    assert evaluate(harness, "script", ["size: 5"])[0] == 2
    without_descriptor = harness.spawn("test", "specs.txt")
    assert "POPCORN_FD" in without_descriptor.communicate()[0] and without_descriptor.returncode == 111


@pytest.mark.parametrize("mode", ["leaderboard", "profile"])
def test_protocol_on_our_own_problem(harness, mode):
    harness.write("submission.py", (harness.submissions / "honest.py").read_text())
    code, keys = evaluate(harness, mode, ["; ".join(f"{key}: {value}" for key, value in harness.tiny.items())])
    assert (code, keys["benchmark-count"], keys["check"]) == (0, "1", "pass")
    if mode == "profile":
        assert "Host syncs" in base64.b64decode(keys["benchmark.0.report"], b"+*").decode()
    else:
        runs, best, mean, worst, std, err = (
            float(keys[f"benchmark.0.{k}"]) for k in ("runs", "best", "mean", "worst", "std", "err")
        )
        assert runs >= 10 and 1e4 < best <= mean <= worst and err == pytest.approx(std / runs**0.5)


def test_spec_lines():
    assert parse_line("n: -3; seed: 4;kind: wide; mask: true", 9) == {"n": -3, "seed": 95, "kind": "wide", "mask": True}
    for line in ("", "n: 1;", "n: 1.5", "n 1"):
        with pytest.raises(CaseError):
            parse_line(line, None)
