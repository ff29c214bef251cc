"""The main job: check a submission, time it, print the table and write a row."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from eval import table
from eval.entrant import Entrant, require_python, was_edited
from eval.errors import Failure, Kind, SubmissionError
from eval.options import Options
from eval.session import Plan, Session, require_writable
from eval.suite import TIMEOUT_KEYS
from leaderboard.ranking import standing
from leaderboard.row import Row, dumps
from leaderboard.sources import gather
from leaderboard.store import write_atomically, write_row

if TYPE_CHECKING:
    from eval.sampling import Result


def run_contest(submission: Path, mode: str, flags: Mapping[str, str], options: Options) -> int:
    require_python(submission)
    require_writable(options.board / "row.json", options.json)
    with Session(options) as session:
        entrant = session.enter(submission, flags)
        sources = gather(submission)
        plan = session.plan(mode)
        click.echo(plan.describe(submission, mode))
        results, edited, vetted = [], False, None
        for result in run_cases(plan, entrant, mode, options):
            if not entrant.has_loaded:
                raise SubmissionError(f"{result.failure}\nReplay: {options.replay(submission, mode, flags)}")
            if entrant.process is not vetted:  # once a worker has run a case, an edit no longer reaches it
                edited, vetted = edited or was_edited(submission, sources), entrant.process
            results.append(result)
            session.progress.say(table.brief(result))
        if any(not result.failure for result in results):
            session.warn_of_unread_flags(entrant)

    row = Row(
        name=submission.name,
        mode=mode,
        passed=not any(result.failure for result in results),
        unranked=_why_unranked(plan, results) or "its code was edited while it was being loaded" * edited,
        seed=options.run_seed,
        source=sources.keep(options.board),
        flags=sources.flags(flags),
        tests=[result.record() for result in results if result.case.role != "benchmark"],
        benchmarks=[result.record() for result in results if result.case.role == "benchmark"],
        **plan.row_fields(),
    )
    stored = write_row(options.board, row)  # before the table, whose reader may have closed the pipe
    if options.json:
        write_atomically(options.json, dumps(row).encode())
    click.echo(table.report(results, row, plan.judge))
    replays = {result.case.name: replay_case(result, submission, mode, flags, options) for result in results}
    click.echo(table.failures(results, replays), nl=False)
    if not row.passed and len(results) > 1:
        click.echo(f"Replay the whole run: {options.replay(submission, mode, flags)}")
    click.echo(table.verdicts(results))
    click.echo(f"Row: {stored} (seed {options.run_seed})")
    click.echo(standing(options.board, row))
    return 0 if row.passed else 1


def run_cases(plan: Plan, entrant: Entrant, mode: str, options: Options) -> Iterator["Result"]:
    """Each case's result, whatever became of the cases before it."""
    from eval.sampling import check_case, time_case

    judge = plan.judge
    busy_s = dict.fromkeys(TIMEOUT_KEYS, 0.0)
    for case in plan.cases:
        phase = mode if case.role == "benchmark" else "test"
        limit_s = plan.suite.timeout_s(phase)
        judge.limits = replace(judge.limits, call_s=options.timeout or limit_s)
        before_s = entrant.busy_s
        if case.role == "benchmark":
            result = time_case(judge, entrant, case, options.run_seed, options.samples)
        else:
            result = check_case(judge, entrant, case, options.run_seed, mode == "test" and options.samples or 1)
        # KernelBot's limits are for a whole mode. They do not bind a run that the user has made longer on purpose.
        if case.role != "stress" and not (options.timeout or options.samples):
            busy_s[phase] += entrant.busy_s - before_s
            if busy_s[phase] > limit_s and not result.failure:
                detail = (
                    f"its cases so far took {busy_s[phase]:.0f} s, and {TIMEOUT_KEYS[phase]} allows {limit_s:g} in all"
                )
                result.failure = Failure(Kind.TIMEOUT, detail)
        yield result


def replay_case(result: "Result", submission: Path, mode: str, flags: Mapping[str, str], options: Options) -> str:
    from eval.sampling import RANKED_SAMPLES

    long_run = result.case.role == "benchmark" and result.fresh_inputs > RANKED_SAMPLES
    samples = options.samples or (result.fresh_inputs if long_run else None)
    return replace(options, cases=(result.case.selector,), samples=samples).replay(submission, mode, flags)


def _why_unranked(plan: Plan, results: list["Result"]) -> str:
    from eval.sampling import RANKED_SAMPLES

    if failed := [result for result in results if result.failure]:
        if all(result.contest_ok or result.case.role == "stress" for result in failed):
            return "it passes the contest's check, but fails our stricter rules"
        return f"it failed {', '.join(result.case.name for result in failed)}"
    if not plan.whole:
        return "it ran only part of the suite"
    if any(0 < len(result.times_us) < RANKED_SAMPLES for result in results):
        return f"it took fewer than {RANKED_SAMPLES} samples a shape"
    return ""
