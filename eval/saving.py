"""`ab --save`: each shape's best arm goes into a table, beside the shapes that the table already holds."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from eval.arms import Arm, shared_flags
from eval.entry import FLAG_PREFIX
from eval.errors import ConfigError
from eval.session import Plan
from leaderboard.table import Table, default_table, read_table, reads_tables, table_in_use, write_table

if TYPE_CHECKING:
    from eval.standings import Standings


def require_savable(path: Path, arms: list[Arm], device: str) -> None:
    """Refuse, before the experiment, to overwrite what is not ours, or to leave the submission unable to start."""
    _present_table(path, device)
    submission, shared = arms[0].submission, shared_flags(arms)
    foreign = sorted({key for arm in arms for key in arm.flags if not key.startswith(FLAG_PREFIX)} - shared.keys())
    if foreign and reads_tables(submission) and path.resolve() == default_table(submission.resolve()):
        raise ConfigError(
            f"--save {path}: {foreign[0]} holds for a whole process, so {submission.name} would refuse a table that "
            "sets it for one shape. Leave out --save, and pass the best value with --env"
        )


def save_best(path: Path, standings: "Standings", plan: Plan) -> None:
    """A shape gets all the flags with which its winner ran, but for those that any process would need as a whole."""
    whole_run = {key for key in shared_flags(standings.arms) if not key.startswith(FLAG_PREFIX)}
    table = before = _present_table(path, plan.device_name)
    for case in plan.cases:
        best = standings.best(case.name)
        click.echo(f"Best for {case.name}: {best.name if best else 'none, since no arm passed'}")
        if best:
            used = table_in_use(best.submission.resolve(), os.environ | best.flags)
            flags = (used.flags_for(case.spec) if used else {}) | best.flags
            table = table.with_shape(case.name, case.spec, {k: v for k, v in flags.items() if k not in whole_run})
    if table is not before:
        write_table(path, table)
    click.echo(f"{path} is left as it was." if table is before else f"Table: {path}")


def _present_table(path: Path, device: str) -> Table:
    table = read_table(path) if path.exists() and path.stat().st_size else Table(device, [])
    if table.device != device:
        raise ConfigError(f"--save {path}: it was measured on {table.device}, not {device}; move it or choose another")
    return table
