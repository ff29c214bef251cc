"""`--mode profile`: where the time of one call goes, and with `--vs`, what two versions do differently."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from eval import table
from eval.arms import Arm, other_version
from eval.entrant import Entrant, require_python
from eval.errors import SubmissionError
from eval.options import Options
from eval.session import Session, require_writable
from eval.suite import Case, spec_line
from eval.table import figure, grid
from eval.trace import read_trace
from leaderboard.store import write_atomically

if TYPE_CHECKING:
    from eval.judge import Judge
    from eval.oracle import Input
    from eval.sampling import Result

Profile = dict[str, Any]

TIMED_CALLS = 3
SHOWN_LINES = 20
NAME_CHARACTERS = 80


def run_profiles(submission: Path, vs: str | None, flags: Mapping[str, str], traces: Path, options: Options) -> int:
    require_python(submission)
    require_writable(traces / "trace.json", options.json)
    profiles, failed = [], False
    with tempfile.TemporaryDirectory() as scratch, Session(options) as session:
        arms = [Arm(submission.name, submission, {})]
        arms += [other_version(vs, submission, options.board, Path(scratch))] if vs else []
        entrants = [session.enter(arm.submission, {**arm.flags, **flags}) for arm in arms]
        plan = session.plan("profile")
        from eval.sampling import published_input

        click.echo(plan.describe(submission, "profile"))
        for case in plan.cases:
            given, found = published_input(plan.judge, case), []
            for arm, entrant, suffix in zip(arms, entrants, ("", "-vs"), strict=False):
                path = traces / (re.sub(r"[^\w.]", "-", f"{submission.stem}-{case.name}{suffix}") + ".json")
                result, profile = profile_case(plan.judge, entrant, case, given, path, options.samples)
                session.progress.clear()
                replay = replace(options, cases=(case.selector,)).replay(submission, "profile", flags, vs)
                if not entrant.has_loaded:
                    raise SubmissionError(f"{arm.name} {result.failure}\nReplay: {replay}")
                click.echo(f"\n== {case.name}, {arm.name}: {spec_line(case.spec)}\n")
                click.echo(table.failures([result], {case.name: replay}), nl=False)
                failed |= bool(result.failure)
                if profile:
                    click.echo(render(profile))
                    found.append({"submission": arm.name, "case": case.name, "spec": case.spec} | profile)
            if len(found) == 2:
                click.echo(f"\n{differences(*found)}")
            profiles += found
            del given
        if profiles:
            session.warn_of_unread_flags(entrants[0])
    if options.json:
        write_atomically(
            options.json, json.dumps({"format": 1, **plan.row_fields(), "profiles": profiles}, indent=1).encode()
        )
    return int(failed)


def profile_case(
    judge: "Judge", entrant: Entrant, case: Case, given: "Input", path: Path, calls: int | None = None
) -> tuple["Result", Profile | None]:
    """Time a few calls without the profiler, then trace one. All are checked, and a wrong kernel gets no profile."""
    from eval.sampling import Result

    result = Result(case)
    result.warm_up(judge, entrant, given)
    for _ in range(calls or TIMED_CALLS):
        result.call(judge, entrant, given, "timed")
    judge.progress.doing(f"{case.name}: profiling")
    path.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):  # the first traced call pays for the profiler's own start
        call = result.call(judge, entrant, given, "timed", trace=str(path.resolve()))
    if not call:
        return result, None
    trace, timed = read_trace(path, judge.device.type == "cuda"), result.record()
    return result, {
        "time_us": timed.mean_us,
        "host_us": timed.host_us,
        "launches": len(trace.spans),
        "gaps_us": sum(trace.gaps_us),
        "longest_gap_us": max(trace.gaps_us, default=0),
        "host_syncs": trace.host_syncs,
        "peak_bytes": trace.peak_bytes,
        "kernels": list(map(asdict, trace.kernels)),
        "stages": judge.oracle.hook("stages", lambda spans, **notes: [])(trace.spans, **call.notes),
        "operators": trace.operators,
        "trace": str(path),
    }


def render(profile: Profile) -> str:
    kernels = profile["kernels"]
    if len(kernels) > SHOWN_LINES:
        kernels, rest = kernels[: SHOWN_LINES - 1], kernels[SHOWN_LINES - 1 :]
        sums = {key: sum(kernel[key] for kernel in rest) for key in ("launches", "time_us")}
        kernels = [*kernels, {"name": f"({len(rest)} others)", **sums}]
    lines = [{"kernel": _short(kernel["name"]), "launches": f"{kernel['launches']:,}"} for kernel in kernels]
    tables = [_with_shares(lines, kernels)] if kernels else []
    if stages := profile["stages"]:
        tables.append(_with_shares([{"stage": stage["stage"]} for stage in stages], stages))
    syncs = ", ".join(f"{count:,} {name}" for name, count in profile["host_syncs"].items())
    facts = [
        f"Call: {profile['time_us']:,.1f} µs, and {profile['host_us']:,.0f} µs of host time, without the profiler",
        f"Launches: {profile['launches']:,}, with {profile['gaps_us']:,.1f} µs of gaps between them "
        f"(the longest {profile['longest_gap_us']:,.1f} µs)",
        f"Host syncs: {syncs}",
        f"Peak memory: {profile['peak_bytes'] / 1e6:,.2f} MB beyond the inputs",
        f"Chrome trace: {profile['trace']}",
    ]
    return "\n\n".join([*tables, "\n".join(facts)])


def _with_shares(lines: list[dict[str, str]], timed: list[dict[str, Any]]) -> str:
    total_us = sum(item["time_us"] for item in timed) or 1
    for line, item in zip(lines, timed, strict=True):
        line |= {"µs": figure(item["time_us"]), "share": figure(item["time_us"] / total_us, ".1%")}
    return grid(lines)


def _short(name: str) -> str:
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)
    return name if len(name) <= NAME_CHARACTERS else f"{name[: NAME_CHARACTERS - 3]}..."


def differences(this: Profile, other: Profile) -> str:
    counts = [
        profile["operators"] | profile["host_syncs"] | {"launches": profile["launches"]} for profile in (this, other)
    ]
    changes = {name: counts[0].get(name, 0) - counts[1].get(name, 0) for name in counts[0] | counts[1]}
    lines = [
        {
            "count of": name,
            "submission": f"{counts[0].get(name, 0):,}",
            "--vs": f"{counts[1].get(name, 0):,}",
            "change": f"{change:+,}",
        }
        for name, change in sorted(changes.items(), key=lambda item: (-abs(item[1]), item[0]))
        if change
    ]
    ratio = (
        f"{this['submission']} takes {this['time_us'] / other['time_us']:.3f} times as long as {other['submission']}"
    )
    return f"{grid(lines) if lines else 'No operator count differs.'}\n\n{ratio}; `ab` gives that an interval."
