import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from eval import ROOT
from eval.run import cli
from leaderboard.store import read_board

TINY = {
    "dhidden": 64,
    "dexpert": 32,
    "nroutedexperts": 4,
    "nexpertspertoken": 2,
    "nsharedexperts": 1,
    "bs": 4,
    "seed": 1,
}


@dataclass
class Outcome:
    code: int
    text: str
    rows: list

    @property
    def row(self):
        return self.rows[-1]

    @property
    def messages(self):
        return {case.name: case.message for case in self.row.tests + self.row.benchmarks}


class Harness:
    """Runs the command line in a folder and on a board of its own."""

    program = [sys.executable, str(ROOT / "eval/run.py")]
    submissions = Path(__file__).parent / "submissions"
    tiny = TINY

    def __init__(self, folder):
        self.folder, self.board = folder, folder / "board"

    def suite(self, tests=({},), benchmarks=({},), **top):
        """A suite file of tiny cases, each given by how it differs from TINY."""
        cases = {"tests": [TINY | case for case in tests], "benchmarks": [TINY | case for case in benchmarks]}
        return self.write("suite.yaml", yaml.safe_dump(cases | {"ranking_by": "geom"} | top))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def __call__(self, *arguments):
        """With this process as the judge, which saves importing torch."""
        result = CliRunner().invoke(cli, [*map(str, arguments), "--board", str(self.board)], catch_exceptions=False)
        return Outcome(result.exit_code, result.output, read_board(self.board).rows)

    def submit(self, name, *arguments, **suite):
        return self("--submission", self.submissions / f"{name}.py", "--suite", self.suite(**suite), *arguments)

    def spawn(self, *arguments, env=None, **options):
        command = [*self.program, *map(str, arguments)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=os.environ | (env or {}), **output | options)

    def afresh(self, *arguments):
        """In a process of its own, as another problem needs: its modules have the same names as ours."""
        process = self.spawn(*arguments, "--board", self.board)
        text = process.communicate()[0]
        return Outcome(process.returncode, text, read_board(self.board).rows)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Harness(tmp_path)
