"""What a server says of a finished job, from either route, as a verdict and a row."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from leaderboard.bundling.bundle import Bundle
from leaderboard.row import Case, Row

STATUS_MEANS = {"hacked": "the server flagged the submission as a cheat", "timed_out": "the job timed out"}


@dataclass(frozen=True)
class Run:
    mode: str
    passed: bool
    is_secret: bool = False
    score_us: float | None = None
    result: dict[str, Any] = field(default_factory=dict)  # the evaluator's keys

    @classmethod
    def read(cls, mode: str, fields: dict[str, Any]) -> "Run":
        result = fields.get("result") or {}
        passed = bool(fields.get("passed")) and result.get("check", "pass") == "pass"
        return cls(mode, passed, bool(fields.get("secret")), scaled(fields.get("score"), 1e6), result)

    @property
    def name(self) -> str:
        return f"secret {self.mode}" if self.is_secret else self.mode

    def cases(self, kind: str) -> list[Case]:
        """The cases that the evaluator reported under `kind`, test or benchmark."""
        by_number: dict[int, dict[str, Any]] = {}
        for key, value in self.result.items():
            parts = key.split(".")
            if len(parts) == 3 and parts[0] == kind and parts[1].isdecimal():
                by_number.setdefault(int(parts[1]), {})[parts[2]] = value
        return [_case(f"{kind[0].upper()}{number + 1}", keys) for number, keys in sorted(by_number.items())]


@dataclass(frozen=True)
class Outcome:
    runs: list[Run]
    error: str = ""  # of the job as a whole
    number: int | None = None
    reports: list[str] = field(default_factory=list)

    @classmethod
    def from_submission(cls, number: int, reply: dict[str, Any]) -> "Outcome":
        job = reply.get("job") or {}
        status, error = job.get("status"), ""
        if status in ("failed", *STATUS_MEANS):
            error = ": ".join(map(str, filter(None, [STATUS_MEANS.get(status, "the job failed"), job.get("error")])))
        return cls([Run.read(str(run.get("mode")), run) for run in reply.get("runs") or []], error, number)

    @classmethod
    def from_event(cls, payload: dict[str, Any]) -> "Outcome":
        runs, errors, given = [], [], payload.get("reports") or []
        reports = [str(report) for report in (given if isinstance(given, list) else [given])]
        for result in payload.get("results") or []:
            if not result.get("success"):
                errors.append(str(result.get("error") or "the job failed"))
            for mode, evaluation in (result.get("runs") or {}).items():
                fields = evaluation.get("run") or {}
                runs.append(Run.read(mode, fields))
                if not runs[-1].passed and fields.get("stderr"):
                    reports.append(str(fields["stderr"]))
        return cls(runs, "; ".join(errors), reports=reports)

    def failure(self, mode: str) -> str:
        """Empty if all went well. A job that ended says nothing about its runs, so each is looked at."""
        if self.error:
            return self.error
        if failed := [run.name for run in self.runs if not run.passed]:
            return f"these runs failed: {', '.join(failed)}"
        if not any(run.mode.partition(".")[0] == mode for run in self.runs):
            return f"the job ended without a {mode} run"
        return ""

    def row(self, name: str, bundle: Bundle, mode: str, source: str) -> Row:
        public = {run.mode: run for run in self.runs if not run.is_secret}
        failure = self.failure(mode)
        notes = [f"Submission {self.number}."] if self.number is not None else []
        if mode == "leaderboard":
            notes.append("The score is the ranked run's; times per shape are from the benchmark run before it.")
        score_us = public["leaderboard"].score_us if "leaderboard" in public else None
        return Row(
            name=name,
            problem=bundle.leaderboard,
            suite="KernelBot",
            mode=mode,
            device=bundle.gpu,
            origin="remote",
            passed=not failure,
            unranked=failure or ("the server gave no score" if mode == "leaderboard" and not score_us else ""),
            reported_us=score_us,
            source=source,
            note=" ".join(notes),
            flags=bundle.flags,
            tests=public["test"].cases("test") if "test" in public else [],
            benchmarks=public["benchmark"].cases("benchmark") if "benchmark" in public else [],
        )


def _case(name: str, keys: dict[str, Any]) -> Case:
    pairs = (pair.partition(":") for pair in str(keys.get("spec", "")).split(";") if pair.strip())
    spec = {key.strip(): int(value) if value.strip().isdecimal() else value.strip() for key, _, value in pairs}
    time_us = {key: scaled(keys.get(key), 1e-3) for key in ("mean", "std", "best", "worst")}
    passed = keys.get("status", "pass" if time_us["mean"] else None) == "pass"
    samples = scaled(keys.get("runs"), 1)
    return Case(
        name=name,
        spec=spec,
        passed=passed,
        message=str(keys.get("error") or keys.get("message") or ("" if passed else "no result"))[:2000],
        samples=int(samples) if samples else None,
        mean_us=time_us["mean"],
        std_us=time_us["std"],
        best_us=time_us["best"],
        worst_us=time_us["worst"],
    )


def scaled(value: Any, factor: float) -> float | None:
    """The server sends a figure as a number, a string or null."""
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= (number := float(value) * factor) < math.inf:
            return number
    return None
