from pathlib import Path
from typing import TYPE_CHECKING

import click

from leaderboard.commands.options import board_option, bundle_options
from leaderboard.errors import BoardError
from leaderboard.terminal import say, warn

if TYPE_CHECKING:
    from leaderboard.bundling.bundle import Bundle
    from leaderboard.remote.outcome import Outcome
    from leaderboard.row import Row

MODES = click.Choice(["test", "benchmark", "leaderboard", "profile"], case_sensitive=False)


@click.command()
@bundle_options
@click.option("--mode", type=MODES, default="test", show_default=True)
@click.option("--dry-run", is_flag=True, help="Bundle, check and test, but send nothing.")
@click.option("--problem", type=click.Path(exists=True, file_okay=False, path_type=Path), help="For the local test.")
@click.option("--no-test", is_flag=True, help="Skip the local test.")
@click.option("--wait", is_flag=True, help="If the hourly quota is used up, wait for it.")
@click.option("--again", is_flag=True, help="Send even though an earlier upload of this file may have arrived.")
@board_option
def upload(
    submission: Path,
    flags: dict[str, str],
    leaderboard: str | None,
    gpu: str | None,
    mode: str,
    dry_run: bool,
    problem: Path | None,
    no_test: bool,
    wait: bool,
    again: bool,
    board: Path,
) -> None:
    """Bundle, check and submit to a KernelBot board."""
    from leaderboard.bundling.bundle import make_bundle
    from leaderboard.remote.client import Client, read_login
    from leaderboard.remote.job import Job
    from leaderboard.remote.receipt import Receipt
    from leaderboard.remote.rehearsal import rehearse
    from leaderboard.sources import Sources
    from leaderboard.store import write_row

    bundle = make_bundle(submission, flags, leaderboard, gpu)
    say(f"Bundled {bundle.summary}", err=True)
    _check(bundle, mode)
    login = None if dry_run else read_login()
    client = Client(login)
    upload_key = (client.url, login or "", mode, bundle.text)
    if again and not dry_run:
        Receipt.of(*upload_key).close()
    receipt = Receipt.of(*upload_key)
    if not (no_test or receipt.is_open) and (code := rehearse(bundle, problem)):
        say("The bundle did not pass here, so nothing was sent.", err=True)
        raise SystemExit(2 if code == 2 else 1)
    if dry_run:
        say(f"Dry run: nothing was sent to {client.url} ({bundle.leaderboard}, {bundle.gpu}, {mode} mode).")
        return

    # Stored first: a board that cannot be written should stop the upload before it costs any quota.
    source = Sources("submission.py", {"submission.py": bundle.text.encode()}).keep(board)
    outcome = Job(client, bundle, mode, receipt).run(wait)
    row = outcome.row(submission.name, bundle, mode, source)
    _show(outcome, row)
    say(f"Stored {write_row(board, row)}")
    receipt.close()
    if not row.passed:
        raise SystemExit(1)


def _check(bundle: "Bundle", mode: str) -> None:
    from leaderboard.bundling import rules

    for warning in bundle.warnings:
        warn(warning)
    if mode == "test":  # the one mode in which the server does not run KernelGuard
        return
    if not rules.has_guard():
        say("Not checked with KernelGuard: `pip install kernelguard` adds that.", err=True)
    elif objection := rules.guard_objection(bundle.text):
        raise BoardError(objection)


def _show(outcome: "Outcome", row: "Row") -> None:
    from leaderboard.report.text import print_cases

    for report in outcome.reports:
        say(report)
    print_cases(row.tests + row.benchmarks)
    for run in outcome.runs:
        score = f", score {run.score_us:.1f} µs" if run.score_us else ""
        say(f"{run.name} run: {'passed' if run.passed else 'FAILED'}{score}")
    say("Passed." if row.passed else f"FAILED: {row.unranked}")
