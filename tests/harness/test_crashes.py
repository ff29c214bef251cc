"""A submission that dies or hangs is named, spoils no other case, and leaves no process behind."""

import resource
import signal
import time

import psutil
import pytest

CAUSES = {
    1: "ValueError: tile too wide",
    2: "called exit(0)",
    3: "ended with exit(0)",
    4: "Segmentation fault",
    5: "ran out of memory",
    6: "ran out of memory",
}


def run_ends(harness, tokens, *arguments):
    cases = [{"bs": bs} for bs in (*tokens, 20)]
    run = harness.submit("dies", "--mode", "benchmark", "--samples", 1, *arguments, benchmarks=cases)
    assert run.code == 1 and run.row.why_unranked
    assert [case.passed for case in run.row.benchmarks] == [False] * len(tokens) + [True], run.text
    return run


def test_each_end_is_named_and_the_other_cases_run(harness):
    run = run_ends(harness, CAUSES)
    for case, cause in zip(run.row.benchmarks, CAUSES.values(), strict=False):
        assert cause in case.message
        assert f"--case {case.name} --seed {run.row.seed}" in run.text
    assert 'dies.py", line' in run.messages["B1"] and "in raise_error" in run.text
    assert "worker.py" not in run.messages["B1"]
    assert "in custom_kernel" in run.messages["B4"]


@pytest.mark.gpu
def test_a_gpu_fault(harness):
    assert "GPU fault" in run_ends(harness, [8]).messages["B1"]


def test_endless_printing_times_out_in_bounded_memory(harness):
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run = run_ends(harness, [7], "--timeout", 3)
    assert "timed out" in run.messages["B1"] and "the rest is dropped" in run.text
    assert len(run.text) < 200_000
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 500_000


def survivors(pids):
    deadline = time.monotonic() + 10
    while True:
        alive = [p.pid for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.05)


def hanging(harness):
    pids = harness.folder / "pids"
    suite = harness.suite()
    return pids, [
        "--submission",
        harness.submissions / "hangs.py",
        "--suite",
        suite,
        "--case",
        "T1",
        "--env",
        f"SUBMISSION_PIDS={pids}",
    ]


def test_a_hang_says_where_and_leaves_no_process(harness):
    pids, arguments = hanging(harness)
    run = harness(*arguments, "--timeout", 2)
    assert run.code == 1
    assert "after 2 s it was still running" in run.text and 'hangs.py", line 12' in run.text
    assert not survivors(list(map(int, pids.read_text().split())))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_judge_leaves_no_process(harness, ending):
    pids, arguments = hanging(harness)
    judge = harness.spawn(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not (pids.exists() and pids.read_text().endswith("\n")):
        assert judge.poll() is None, judge.communicate()[0]
        time.sleep(0.05)
    worker, child, detached = map(int, pids.read_text().split())
    judge.send_signal(ending)
    text = judge.communicate()[0]
    if ending == signal.SIGINT:
        assert judge.returncode == 130 and "Traceback" not in text
    else:  # a killed judge cannot search for a process that left the worker's group
        psutil.Process(detached).kill()
    assert not survivors([worker, child, detached])
    assert not (harness.folder / "leaderboard").exists()


def test_compiling_has_its_own_limit(harness):
    harness.write("triton/compiler/slow.py", "import time\ndef compile():\n    time.sleep(3)\n")
    compiling = "import runpy\nfrom reference import ref_kernel\ndef custom_kernel(data):\n"
    compiling += f"    runpy.run_path({str(harness.folder / 'triton/compiler/slow.py')!r})['compile']()\n"
    submission = harness.write("compiles.py", compiling + "    return ref_kernel(data)\n")
    run = harness("--submission", submission, "--suite", harness.suite(), "--case", "T1", "--timeout", 2)
    assert run.code == 0, run.text
