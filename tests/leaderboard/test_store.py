import codecs
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from leaderboard.errors import BoardError
from leaderboard.row import Case, Interval, dumps, loads
from leaderboard.sources import Sources, gather, recover
from leaderboard.store import find_row, read_board, write_row

ROOT = Path(__file__).parents[2]
WRITER = """
import os, signal, sys
from pathlib import Path
from leaderboard.row import Row
from leaderboard.sources import Sources
from leaderboard.store import write_row
board = Path(sys.argv[1])
if sys.argv[2] == "die":
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
else:
    Sources("a.py", {"a.py": b"shared"}).keep(board)
for n in range(5):
    write_row(board, Row(name=f"{sys.argv[2]}-{n}", problem="p", suite="s", mode="m", device="d"))
"""
FORMAT_1 = """{"format": 1, "id": "0123456789ab", "created": "2026-05-01T10:00:00.000+00:00", "name": "old.py",
"problem": "p", "suite": "s", "mode": "leaderboard", "device": "d", "origin": "measured", "passed": true,
"unranked": "", "ranking_by": "geom", "rounding": "contest", "seed": 7, "source": "ab", "note": "",
"flags": {"A": "1"}, "versions": {"torch": "2.10"}, "tests": [{"name": "T1", "error": 0.004}],
"benchmarks": [{"name": "B1", "spec": {"bs": 1}, "passed": true, "message": "", "samples": 10, "mean_us": 8,
"std_us": 0.1, "best_us": 7.0, "worst_us": 9.0, "host_us": 30.0, "roofline_us": 4.0, "gb_per_s": 1.0,
"tflop_per_s": 1.0}], "intervals": [{"baseline": "a", "arm": "b", "case": "B1", "verdict": "faster", "ratio": 0.9,
"low": 0.8, "high": 0.95}]}"""


def test_a_row_survives_storage(make_row, tmp_path):
    interval = Interval(baseline="a", arm="b", case="B1", verdict="failed")
    row = make_row(1.5, 2.5, name="ядро <1>.py", flags={"A": "1"}, seed=2**70, intervals=[interval])
    write_row(tmp_path / "new" / "board", row)
    assert read_board(tmp_path / "new" / "board").rows == [row]


def test_the_first_format_still_opens():
    assert loads(FORMAT_1).score_us == pytest.approx(8)


def test_a_figure_that_json_cannot_hold_is_left_out(make_row):
    assert loads(dumps(make_row(tests=[Case(name="T1", error=float("nan"))]))).tests[0].error is None


def test_sixteen_writers_lose_nothing(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, str(n)], cwd=ROOT) for n in range(16)]
    assert [writer.wait() for writer in writers] == [0] * 16
    contents = read_board(tmp_path)
    assert len({row.name for row in contents.rows}) == 80 and not contents.skipped
    assert recover(tmp_path, Sources("a.py", {"a.py": b"shared"}).hash).files == {"a.py": b"shared"}


def test_a_kill_during_a_write_leaves_no_broken_row(tmp_path):
    assert subprocess.run([sys.executable, "-c", WRITER, tmp_path, "die"], cwd=ROOT).returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"mean_us": 8', '"mean_us": "8"'),
        lambda text: text.replace('"mean_us": 8', '"mean_us": -8'),
        lambda text: text.replace('"mean_us": 8', '"mean_us": NaN'),
        lambda text: text.replace('"tests": [', '"tests": [3, '),
        lambda text: text.replace('"A": "1"', '"A": 1'),
        lambda text: text.replace("+00:00", ""),
        lambda text: text.replace("2026-05-01T10:00:00.000+00:00", "0001-01-01T00:00:00+05:00"),
        lambda text: text.replace('"device": "d", ', ""),
    ],
)
def test_a_bad_file_is_named_skipped_and_kept(make_row, tmp_path, damage):
    write_row(tmp_path, good := make_row(1.0))
    (bad := tmp_path / "bad.json").write_text(damage(FORMAT_1))
    contents = read_board(tmp_path)
    assert contents.rows == [good] and list(contents.skipped) == [bad]
    assert bad.read_text() == damage(FORMAT_1)


def test_a_copy_counts_once_and_an_edited_copy_is_reported(tmp_path):
    (tmp_path / "a.json").write_text(FORMAT_1)
    (tmp_path / "b.JSON").write_bytes(codecs.BOM_UTF8 + FORMAT_1.replace("\n", "\r\n").encode())
    (tmp_path / "c.json").write_text(json.dumps(json.loads(FORMAT_1) | {"name": "edited"}))
    contents = read_board(tmp_path)
    assert len(contents.rows) == 1 and list(contents.skipped) == [tmp_path / "c.json"]


def test_rows_are_found_by_file_or_by_the_start_of_their_id(make_row, tmp_path):
    path = write_row(tmp_path, row := make_row(1.0, id="abcd11"))
    write_row(tmp_path, make_row(1.0, id="abcd22"))
    assert find_row(tmp_path, "abcd1") == find_row(tmp_path / "elsewhere", str(path)) == row
    assert find_row(tmp_path, "HEAD~1") is None
    with pytest.raises(BoardError, match="several"):
        find_row(tmp_path, "abcd")


def test_sources_hold_what_the_submission_uses_and_nothing_else(project, tmp_path):
    used = {"submission.py": "import mxmoe\nfrom pkg import a\nCODE = 'k.cu'", "k.cu": "", "submission.table.json": ""}
    used |= {"pkg/__init__.py": "", "pkg/a.py": "def f():\n    from . import b", "pkg/b.py": ""}
    submission = project(used | {"unrelated.py": "", ".env": "TOKEN=1"})
    sources = gather(submission)
    assert {name for name in sources.files if not name.startswith("mxmoe/")} == set(used)
    assert "mxmoe/cpu/backend.py" in sources.files

    restored = recover(tmp_path, sources.keep(tmp_path)).unpack(tmp_path / "restored")
    assert gather(restored).hash == sources.hash
    (restored.parent / "mxmoe" / "layer.py").write_text("")
    assert gather(restored).hash != sources.hash
    with pytest.raises(BoardError, match="not an empty folder"):
        sources.unpack(restored.parent)


def test_altered_sources_are_not_recovered(tmp_path):
    source_hash = Sources("a.py", {"a.py": b"1"}).keep(tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.zip")), "a") as archive:
        archive.writestr("b.py", "2")
    escaping = Sources("a.py", {"a.py": b"1", "../b.py": b"2"}).keep(tmp_path)
    for name in (source_hash, escaping):
        with pytest.raises(BoardError, match="damaged"):
            recover(tmp_path, name)


def test_only_asked_and_documented_flags_are_recorded(project, monkeypatch):
    sources = gather(project({"submission.py": "READS = 'SUBMISSION_TILE', 'SUBMISSION_UNSET', 'HF_TOKEN'"}))
    monkeypatch.setattr(os, "environ", {"SUBMISSION_TILE": "4", "SUBMISSION_OTHER": "1", "HF_TOKEN": "secret"})
    assert sources.flags({"ASKED": "1"}) == {"SUBMISSION_TILE": "4", "ASKED": "1"}
