"""A run's results as text."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tabulate import tabulate

from leaderboard.row import RANKINGS, Row

if TYPE_CHECKING:
    from eval.judge import Judge
    from eval.sampling import Result
    from eval.suite import Spec


def grid(lines: Sequence[Mapping[str, str]], text_columns: int = 1) -> str:
    """A table with figures on the right, without the columns that are empty throughout."""
    keys = [key for key in dict.fromkeys(key for line in lines for key in line) if any(line.get(key) for line in lines)]
    cells = [[line.get(key, "") for key in keys] for line in lines]
    sides = ["left" if index < text_columns or key == "verdict" else "right" for index, key in enumerate(keys)]
    return tabulate(cells, keys, colalign=sides, disable_numparse=True)


def figure(value: float | None, form: str = ",.1f") -> str:
    return "" if value is None else format(value, form)


def brief(result: "Result") -> str:
    mean_us = result.record().mean_us
    return f"{result.case.name}: {_outcome(result)}" + (f", {mean_us:,.1f} µs" if mean_us else "")


def _outcome(result: "Result") -> str:
    return f"FAIL, {result.failure.kind.value}" if result.failure else "pass"


def _shape(spec: "Spec") -> dict[str, object]:
    return {key: value for key, value in spec.items() if key != "seed"}


def report(results: Sequence["Result"], row: Row, judge: "Judge") -> str:
    """One table for each of tests, stress cases and benchmarks."""
    describe = judge.oracle.hook("describe", lambda spec: " ".join(f"{k}={v}" for k, v in _shape(spec).items()))
    tables = []
    for role in ("test", "stress", "benchmark"):
        lines = [_line(result, describe(result.case.spec)) for result in results if result.case.role == role]
        if role == "benchmark" and len(lines) > 1 and row.score_us:
            share = row.roofline_us and row.roofline_us / row.score_us
            lines.append(
                {role: RANKINGS[row.ranking_by], "mean µs": figure(row.score_us), "roofline": figure(share, ".0%")}
            )
        if lines:
            tables.append(grid(lines, text_columns=2))
    if any(case.roofline_us for case in row.benchmarks):
        roofline = judge.roofline
        tables.append(f"Roofline of this device: {roofline.gb_per_s:,.0f} GB/s, {roofline.tflop_per_s:,.4g} TFLOP/s.")
    return "\n" + "\n\n".join(tables) + "\n"


def _line(result: "Result", shape: str) -> dict[str, str]:
    case = result.record()
    return {
        result.case.role: case.name,
        "shape": shape,
        "mean µs": figure(case.mean_us),
        "± std": figure(case.std_us),
        "best": figure(case.best_us),
        "n": figure(case.samples or (result.fresh_inputs + 1 if result.case.role != "benchmark" else None), "d"),
        "host µs": figure(case.host_us, ",.0f"),
        "GB/s": figure(case.gb_per_s),
        "TFLOP/s": figure(case.tflop_per_s, ",.4g"),
        "roofline": figure(case.roofline_us and case.mean_us and case.roofline_us / case.mean_us, ".0%"),
        "error": figure(case.error, ".1e"),
        "verdict": _outcome(result),
    }


def failures(results: Sequence["Result"], replays: Mapping[str, str]) -> str:
    """Each failure with the command that replays it. A message that several cases share is given once."""
    text = ""
    first_with: dict[str, str] = {}
    for result in results:
        if result.failure:
            name, message = result.case.name, str(result.failure)
            first = first_with.setdefault(message, name)
            head, _, rest = (message if first == name else f"{result.failure.kind.value}, as {first}").partition("\n")
            body = textwrap.indent(f"{rest}\nReplay: {replays[name]}".lstrip("\n"), "    ")
            text += f"{name} {head}\n{body}\n\n"
    return text


def verdicts(results: Sequence["Result"]) -> str:
    """The contest's verdict, and apart from it those of the rules that only this harness has."""
    suite = [result for result in results if result.case.role != "stress"]
    checks = {
        "The contest's check": [result.contest_ok for result in suite],
        "Our row error rule": [result.strict_ok for result in suite if result.error is not None],
        "Our stress cases": [not result.failure for result in results if result.case.role == "stress"],
    }
    return "\n".join(
        f"{name}: {'pass' if all(passes) else 'FAIL'} ({sum(passes)} of {len(passes)})"
        for name, passes in checks.items()
        if passes
    )
