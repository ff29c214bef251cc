"""The options that every kind of run shares."""

import secrets
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from shutil import which

from eval import ROOT
from leaderboard.store import DEFAULT_BOARD

MODES = ("test", "benchmark", "leaderboard", "profile")
COMPILE_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class Options:
    suite: str | None = None
    cases: tuple[str, ...] = ()
    samples: int | None = None
    problem: Path | None = None
    rounding: str | None = None
    device: str | None = None
    seed: int | None = None
    timeout: float | None = None
    compile_timeout: float = COMPILE_TIMEOUT_S
    board: Path = DEFAULT_BOARD
    json: Path | None = None
    drawn_seed: int = field(default_factory=lambda: secrets.randbits(32))

    @property
    def run_seed(self) -> int:
        return self.drawn_seed if self.seed is None else self.seed

    def submission(self, given: Path | None) -> Path:
        return given or (self.problem or ROOT) / "submission.py"

    def replay(self, submission: Path, mode: str, flags: Mapping[str, str], vs: str | None = None) -> str:
        """The command that runs the same calls on the same inputs. `mode` may be the command ab."""
        python = "python" if which("python") == sys.executable else sys.executable
        script = ROOT / "eval" / "run.py"
        program = [python, str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)]
        program += ["ab"] * (mode == "ab")
        pairs: list[tuple[str, object]] = [
            ("submission", submission),
            ("vs", vs),
            ("mode", None if mode == "ab" else mode),
        ]
        pairs += [("env", f"{key}={value}") for key, value in flags.items()]
        pairs += [
            (name, getattr(self, name)) for name in ("problem", "suite", "rounding", "device", "timeout", "samples")
        ]
        pairs += [("compile-timeout", self.compile_timeout if self.compile_timeout != COMPILE_TIMEOUT_S else None)]
        pairs += [("board", self.board if self.board != DEFAULT_BOARD else None)]
        pairs += [*(("case", case) for case in self.cases), ("seed", self.run_seed)]
        return shlex.join(
            program + [word for name, value in pairs if value is not None for word in (f"--{name}", str(value))]
        )
