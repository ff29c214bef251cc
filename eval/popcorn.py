"""KernelBot's evaluator protocol: `POPCORN_FD=3 run.py MODE SPECFILE` judges submission.py of the current folder."""

import base64
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from eval.contest import run_cases
from eval.entrant import Entrant, require_python
from eval.errors import CaseError, Kind
from eval.options import MODES, Options
from eval.profiles import profile_case, render
from eval.session import Plan, Session
from eval.suite import Case, Spec, Suite, load_suite

if TYPE_CHECKING:
    from eval.sampling import Result

Log = Callable[[str, object], None]

BAD_ARGUMENTS, NO_DESCRIPTOR, BAD_SPEC = 2, 111, 113
EXIT_CODES = {Kind.CRASH: 1, Kind.TIMEOUT: 114}
WRONG_RESULT = 112
CALL_TIMEOUT_S = 900  # unless the folder's task.yml has a limit; KernelBot enforces its own from outside
PAIR = re.compile(r"\s*([a-zA-Z_]\w*):\s*(?:([a-zA-Z_]\w*)|([+-]?\d+)|(\[\d+(?:, *\d+)*\]))\s*", re.ASCII)


def run_evaluator(arguments: list[str]) -> int:
    secret = os.environ.pop("POPCORN_SEED", "").strip()
    try:
        descriptor = int(os.environ.pop("POPCORN_FD", ""))
        os.write(descriptor, b"")
    except (ValueError, OSError, OverflowError):
        return _refuse(
            "MODE SPECFILE needs POPCORN_FD to name an open descriptor; for other runs, use --mode", NO_DESCRIPTOR
        )
    if len(arguments) != 2 or arguments[0] not in MODES or not re.fullmatch(r"-?\d*", secret):
        return _refuse(
            f"expected {'|'.join(MODES)} SPECFILE, and a whole number in POPCORN_SEED if it is set", BAD_ARGUMENTS
        )
    with open(descriptor, "w", encoding="utf-8", errors="replace", buffering=1, closefd=False) as results:

        def log(key: str, value: object) -> None:
            results.write(f"{key}: " + "\\n".join(str(value).splitlines()) + "\n")

        try:
            code = _evaluate(arguments[0], _read_lines(Path(arguments[1])), int(secret) if secret else None, log)
        except click.ClickException as error:
            code = _refuse(error.message, BAD_SPEC if isinstance(error, CaseError) else error.exit_code)
        log("check", "fail" if code else "pass")
    return code


def _refuse(message: str, code: int) -> int:
    click.echo(f"Error: {message}", err=True)
    return code


def _read_lines(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise CaseError(f"cannot read {path}: {error}") from None
    if not lines:
        raise CaseError(f"{path} holds no case")
    return lines


def parse_line(line: str, secret: int | None) -> Spec:
    spec: Spec = {}
    for part in line.split(";"):
        if not (pair := PAIR.fullmatch(part)):
            raise CaseError(f"the case {line!r} is not `key: value` pairs of integers and words, at {part!r}")
        key, word, number, numbers = pair.groups()
        spec[key] = (
            {"true": True, "false": False}.get(word.lower(), word)
            if word
            else int(number)
            if number
            else json.loads(numbers)
        )
    if secret is not None and isinstance(seed := spec.get("seed"), int):
        spec["seed"] = seed + (seed + secret) * (seed + secret + 1) // 2
    return spec


def _evaluate(mode: str, lines: list[str], secret: int | None, log: Log) -> int:
    role = "test" if mode == "test" else "benchmark"
    cases = [Case(f"{role}.{index}", role, parse_line(line, secret)) for index, line in enumerate(lines)]  # type: ignore[arg-type]
    suite = Suite("specfile", *((cases, []) if role == "test" else ([], cases)), with_stress=False)
    here, submission = Path.cwd(), Path("submission.py")
    require_python(submission)
    is_problem = (here / "reference.py").exists()
    timeouts_s = load_suite(here / "task.yml").timeouts_s if is_problem and (here / "task.yml").exists() else {}
    options = Options(problem=here if is_problem else None, timeout=timeouts_s.get(mode, CALL_TIMEOUT_S))
    codes = []
    with Session(options) as session:
        entrant = session.enter(submission, {})
        plan = session.plan(mode, suite)
        log(f"{role}-count", len(cases))
        results = _profiles(plan, entrant, log) if mode == "profile" else run_cases(plan, entrant, mode, options)
        for line, result in zip(lines, results, strict=True):
            log(f"{result.case.name}.spec", line)
            _log_result(result, mode, log)
            if result.failure:
                click.echo(f"{result.case.name}: {result.failure}", err=True)
                codes.append(EXIT_CODES.get(result.failure.kind, WRONG_RESULT))
            if not entrant.has_loaded:
                break
    return codes[0] if codes else 0


def _log_result(result: "Result", mode: str, log: Log) -> None:
    name, case = result.case.name, result.record()
    if result.failure:
        log(f"{name}.status", "fail")
        log(f"{name}.error", case.message)
    elif mode == "test":
        log(f"{name}.status", "pass")
        if case.message:
            log(f"{name}.message", case.message)
    elif mode != "profile":
        runs, std_us = len(result.times_us), case.std_us or 0
        log(f"{name}.runs", runs)
        times_us = {
            "mean": case.mean_us,
            "std": std_us,
            "err": std_us / runs**0.5,
            "best": case.best_us,
            "worst": case.worst_us,
        }
        for key, time_us in times_us.items():
            log(f"{name}.{key}", (time_us or 0.0) * 1e3)


def _profiles(plan: Plan, entrant: Entrant, log: Log) -> Iterator["Result"]:
    from eval.sampling import published_input

    with tempfile.TemporaryDirectory() as scratch:
        for case in plan.cases:
            given = published_input(plan.judge, case)
            result, profile = profile_case(plan.judge, entrant, case, given, Path(scratch, "trace.json"))
            if profile:
                log(f"{case.name}.report", base64.b64encode(render(profile).encode(), b"+*").decode())
            yield result
