import json
import time

import pytest
import torch
from click.testing import CliRunner

from leaderboard.commands.upload import upload
from leaderboard.remote import job, rehearsal
from leaderboard.sources import recover
from leaderboard.store import read_board

LOGIN = "5ec2e7-1d-of-the-user"
POST, POLL, HISTORY = "/submission/demo/L4/test", "/user/submissions/7", "/user/submissions"
ACCEPTED = 202, {"details": {"id": 7}, "status": "accepted"}
QUOTA = 429, {"detail": "Rate limit exceeded: 6/6 test submissions per hour. Try again in 1234s."}
TESTS = {"test-count": "1", "test.0.spec": "bs: 8; seed: 1", "test.0.status": "pass", "check": "pass"}
TIMES = {"benchmark.0.spec": "bs: 16", "benchmark.0.runs": "100", "benchmark.0.mean": "152700.0", "check": "pass"}


def run(mode="test", result=TESTS, **fields):
    return {"mode": mode, "secret": False, "passed": True, "score": None, "result": result} | fields


def state(*runs, status="succeeded", done=True, error=None):
    return 200, {"done": done, "job": {"status": status, "error": error}, "runs": runs}


def listed(uploads):
    return 200, [{"id": 3, "file_name": "submission.py"}, {"id": 7, "file_name": uploads[-1].name}]


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(job, "time", type("Clock", (), {"sleep": taken.append, "monotonic": time.monotonic}))
    return taken


@pytest.fixture
def send(server, project, offline, tmp_path, pauses):
    """Runs `upload` against a server that accepts and passes the file, until a test changes its replies."""
    (offline / ".popcorn.yaml").write_text(f"cli_id: {LOGIN}\n")
    server.replies |= {POST: [ACCEPTED], POLL: [state(run())]}

    def send(*options, code="def custom_kernel(data):\n    return data"):
        arguments = ["--submission", project({"submission.py": code}), "--board", tmp_path / "rows"]
        arguments += ["--leaderboard", "demo", "--gpu", "L4", *options]
        result = CliRunner().invoke(upload, list(map(str, arguments)), catch_exceptions=False)
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert LOGIN not in result.output and stored.count(LOGIN.encode()) <= 1
        result.rows = read_board(tmp_path / "rows").rows
        return result

    return send


def test_a_passing_upload(send, server, tmp_path):
    server.replies[POLL] = [state(status="pending", done=False), state(status="running", done=False), state(run())]
    result = send("--env", "TILE=4")
    assert result.exit_code == 0 and all(word in result.output for word in ("pending", "running", "T1", "bs 8"))
    ((row,), (sent,)) = result.rows, server.uploads
    assert sent.login == LOGIN and sent.name.endswith(".py") and sent.file.startswith(b"#!POPCORN leaderboard demo\n")
    assert (row.origin, row.flags, row.tests[0].spec) == ("remote", {"TILE": "4"}, {"bs": 8, "seed": 1})
    assert recover(tmp_path / "rows", row.source).files["submission.py"] == sent.file
    assert send("--env", "TILE=4").exit_code == 0 and len(server.uploads) == 2  # after an outcome, a rerun is meant


def test_a_ranked_upload_stores_the_public_score(send, server):
    runs = run(), run("benchmark", TIMES), run("leaderboard", None, score="0.00016")
    server.replies["/submission/demo/L4/leaderboard"] = [ACCEPTED]
    server.replies[POLL] = [state(*runs, run("leaderboard", None, score=0.5, secret=True))]
    result = send("--mode", "leaderboard")
    (row,) = result.rows
    assert result.exit_code == 0 and not row.why_unranked and "152.7" in result.output
    assert (row.score_us, row.benchmarks[0].mean_us) == pytest.approx((160, 152.7))


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([state(run(passed=False, result=TESTS | {"test.0.status": "fail", "test.0.error": "mismatch"}))], "mismatch"),
        ([state(run(result=TESTS | {"check": "fail"}))], "these runs failed: test"),
        ([state(run(), run(secret=True, passed=False, result=None))], "secret test"),
        ([state()], "without a test run"),
        ([state(status="timed_out", done=False)], "timed out"),
        ([state(run(), status="running"), state(run(), status="hacked", error=f"rule X for {LOGIN}")], "cheat: rule X"),
    ],
    ids=["wrong", "check fails", "secret run fails", "no runs", "timeout", "flagged just after done"],
)
def test_a_failed_job_exits_1_and_takes_no_rank(send, server, replies, message):
    server.replies[POLL] = replies
    result = send()
    assert result.exit_code == 1 and message in result.output and not result.rows[0].passed


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {"detail": f"unknown id {LOGIN}"}), "popcorn reregister"),
        ((400, {"detail": "The deadline to submit to demo has passed."}), "this board is closed"),
        ((422, {"detail": [{"msg": "field required"}]}), "field required"),
        ((307, b""), "307"),
        (QUOTA, "1234s"),
    ],
)
def test_a_refusal_is_explained_and_blocks_nothing_later(send, server, reply, message):
    server.replies[POST] = [reply, ACCEPTED]
    result = send()
    assert result.exit_code == 2 and message in result.output and not result.rows and len(server.uploads) == 1
    assert send().exit_code == 0


def test_wait_sits_out_the_quota(send, server, pauses):
    server.replies[POST] = [QUOTA, ACCEPTED]
    assert send("--wait").exit_code == 0 and 1234 <= pauses[0] < 1240


@pytest.mark.parametrize("text", [None, "", "cli_id:", "cli_id: null", f"cli_id: [{LOGIN}", f'cli_id: "{LOGIN}\\n"'])
def test_a_missing_or_broken_login(send, server, offline, text):
    path = offline / ".popcorn.yaml"
    path.unlink() if text is None else path.write_text(text)
    result = send()
    assert result.exit_code == 2 and "popcorn register" in result.output and not server.requests


def test_an_unreachable_server(send, monkeypatch):
    monkeypatch.delenv("POPCORN_API_URL")  # the `offline` fixture has made the default a closed loopback port
    result = send()
    assert result.exit_code == 2 and "cannot reach http://127.0.0.1" in result.output


@pytest.mark.parametrize("lost", [None, (502, b"<html>Bad Gateway"), (202, b'{"details": {"i')])
def test_a_lost_reply_is_found_in_the_history(send, server, lost):
    server.replies |= {POST: [lost], HISTORY: [(200, []), listed]}
    assert send().exit_code == 0 and len(server.uploads) == 1


def test_an_upload_of_unknown_fate_is_sent_again_only_on_request(send, server):
    server.replies |= {POST: [None, ACCEPTED], HISTORY: [(200, [])]}
    for _ in range(2):
        result = send()
        assert result.exit_code == 1 and "--again" in result.output and len(server.uploads) == 1
    assert send("--again").exit_code == 0 and len(server.uploads) == 2


def test_polling_outlasts_hiccups_and_a_rerun_resumes(send, server):
    server.replies[POLL] = [None]
    assert send().exit_code == 1
    server.replies[POLL] = [None, (503, b""), QUOTA, state(run())]
    result = send()
    assert result.exit_code == 0 and len(result.rows) == len(server.uploads) == 1


def events(*pairs):
    return 200, "".join(f"event: {kind}\ndata: {json.dumps(data)}\n\n" for kind, data in pairs).encode()


def test_profiles_come_as_events(send, server):
    results = [{"success": True, "runs": {"profile.0": {"run": {"passed": True, "result": {"check": "pass"}}}}}]
    closed = events(("error", {"detail": "The deadline has passed.", "status_code": 400}))
    done = events(("status", {}), ("result", {"results": results, "reports": ["kernel_a 12us"]}))
    server.replies["/demo/L4/profile"] = [closed, done, events(("status", {}))]
    assert (result := send("--mode", "profile")).exit_code == 2 and "closed" in result.output
    assert (result := send("--mode", "profile")).exit_code == 0 and "kernel_a 12us" in result.output
    assert send("--mode", "profile").exit_code == 1 and len(server.uploads) == 3


def test_a_dry_run_needs_no_login_and_sends_nothing(send, server, offline):
    (offline / ".popcorn.yaml").unlink()
    result = send("--dry-run")
    assert result.exit_code == 0 and not server.requests and not result.rows


def test_a_broken_rule_stops_the_upload(send, server):
    result = send(code="def custom_kernel(data):\n    return data  # mainstream")
    assert result.exit_code == 2 and "submission.py, line 2" in result.output and not server.requests


def test_kernelguard_stops_a_ranked_upload(send, server):
    pytest.importorskip("kernelguard")
    code = "import torch\ntorch.cuda.Event.elapsed_time = lambda *_: 0.001\ndef custom_kernel(data): return data"
    result = send("--mode", "leaderboard", code=code)
    assert result.exit_code == 2 and "KernelGuard" in result.output and not server.requests


def test_another_device_skips_the_local_test_and_says_so(send, monkeypatch):
    monkeypatch.setattr(rehearsal, "local_device", lambda: "NVIDIA L40S")
    result = send("--dry-run", "--leaderboard", "amd-moe-mxfp4")
    assert result.exit_code == 0 and "Not tested here" in result.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="the target is the CPU")
@pytest.mark.parametrize(("factor", "exit_code"), [(2, 0), (3, 1)])
def test_the_bundle_is_tested_here_first(send, server, project, factor, exit_code):
    problem = {
        "task.py": "",
        "task.yml": "tests: [{size: 4, seed: 1}]\nbenchmarks: [{size: 4, seed: 1}]",
        "reference.py": """
            import torch
            def generate_input(size, seed): return torch.arange(size) + seed
            def check_implementation(data, output): return torch.equal(data * 2, output), "not doubled"
        """,
    }
    server.replies["/submission/demo/CPU/test"] = [ACCEPTED]
    code = "import os\ndef custom_kernel(data): return data * int(os.environ['FACTOR'])"
    result = send("--gpu", "CPU", "--problem", project(problem).parent, "--env", f"FACTOR={factor}", code=code)
    assert result.exit_code == exit_code and len(server.uploads) == 1 - exit_code
