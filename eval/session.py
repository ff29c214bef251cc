"""Setting a run up and taking it down: workers first, then torch, the problem, the suite and the judge."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eval.entrant import Entrant
from eval.errors import ConfigError
from eval.options import Options
from eval.problem import locate
from eval.process import Limits
from eval.progress import Progress
from eval.suite import Case, Suite, load_suite, select

if TYPE_CHECKING:
    from eval.judge import Judge


@dataclass(frozen=True)
class Plan:
    judge: "Judge"
    suite: Suite
    cases: list[Case]
    device_name: str
    whole: bool  # all that the mode runs of the suite

    def describe(self, subject: object, mode: str) -> str:
        oracle = self.judge.oracle
        rounding = f", {oracle.rounding} rounding" if oracle.rounding else ""
        return f"{subject}: {oracle.name}, suite {self.suite.name}, {mode} mode{rounding}, on {self.device_name}"

    def row_fields(self) -> dict[str, Any]:
        from eval.device import versions

        oracle = self.judge.oracle
        league = {"problem": oracle.name, "suite": self.suite.name, "device": self.device_name}
        return league | {"ranking_by": self.suite.ranking_by, "rounding": oracle.rounding, "versions": versions()}


class Session:
    """Owns every worker of a run, and ends them however the run ends."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.problem = locate(options.problem)
        self.progress = Progress()
        self.entrants: list[Entrant] = []
        self.judge: Judge | None = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.dismiss()
        if self.judge:
            self.judge.buffers.clear()
        if type(error).__name__ in ("MemoryError", "OutOfMemoryError"):  # the second is torch's
            raise ConfigError(f"the judge ran out of memory at {self.progress.activity}. {error!s:.300}") from None

    def enter(self, submission: Path, flags: Mapping[str, str]) -> Entrant:
        self.entrants.append(Entrant(submission, flags, self.progress))
        return self.entrants[-1]

    def dismiss(self) -> None:
        for entrant in self.entrants:
            entrant.process.kill()
        while self.entrants:
            self.entrants.pop().stop()
        self.progress.clear()

    def plan(self, mode: str, suite: Suite | None = None) -> Plan:
        """Check the whole configuration, before any work. This is where torch is imported."""
        options = self.options
        if suite is None and options.suite and Path(options.suite).is_file():
            suite = load_suite(Path(options.suite))  # a malformed file need not wait for torch
        self.progress.doing("importing torch")
        _import_torch()
        from eval.device import choose_device, device_name
        from eval.judge import Judge
        from eval.oracle import Oracle

        oracle = Oracle(self.problem, choose_device(options.device), options.rounding)
        suite = suite or load_suite(oracle.find_suite(options.suite))
        for case in suite.tests + suite.benchmarks:
            oracle.admit(case, fit=False)
        stress = oracle.stress_cases if suite.with_stress else []
        cases = [oracle.admit(case) for case in select(suite, stress, mode, options.cases)]
        limits = Limits(options.timeout or suite.timeout_s(mode), options.compile_timeout)
        self.judge = Judge(oracle, self.progress, limits)
        for entrant in self.entrants:
            self.judge.prepare(entrant)
        return Plan(self.judge, suite, cases, device_name(oracle.device), whole=not options.cases)

    def warn_of_unread_flags(self, entrant: Entrant) -> None:
        for flag in entrant.unread_flags:
            self.progress.say(f"Warning: {entrant.submission.name} never read {flag}, so that flag changed nothing.")


def _import_torch() -> None:
    """With OpenMP threads that soon sleep. Spinning ones compete with a worker, and crawl on a busy machine."""
    if "GOMP_SPINCOUNT" not in os.environ:
        os.environ["GOMP_SPINCOUNT"] = "10000"
        import_module("torch")
        del os.environ["GOMP_SPINCOUNT"]  # workers keep the user's settings


def require_writable(*paths: Path | None) -> None:
    """Refuse, before the run and not after it, a file that could not be written."""
    for path in filter(None, paths):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir():
            raise ConfigError(f"cannot write {path}: it is a folder")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ConfigError(f"cannot write in {path.parent}: {folder} is not a writable folder")
