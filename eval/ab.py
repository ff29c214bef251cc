"""`ab`: run an experiment's heats, keeping those that finish, then report and store the outcome."""

import hashlib
import json
import random
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from eval.arms import Arm, Experiment, load_experiment, make_arms, other_version, shared_flags
from eval.entrant import require_python, was_edited
from eval.errors import ConfigError
from eval.heats import Heat, Side, Teams, run_heat
from eval.options import Options
from eval.saving import require_savable, save_best
from eval.session import Plan, Session, require_writable
from leaderboard.row import GEOMEAN, Row
from leaderboard.sources import Sources, gather
from leaderboard.store import write_atomically, write_row

if TYPE_CHECKING:
    from eval.standings import Standings

FORMAT = 1


@dataclass
class Journal:
    """The finished heats of an experiment. The file's name stands for everything that their results depend on."""

    path: Path
    seed: int
    heats: list[Heat] = field(default_factory=list)
    unread: dict[str, list[str]] = field(default_factory=dict)  # for each arm, the flags that it never read

    def resume(self) -> None:
        try:
            kept = json.loads(self.path.read_bytes())
            heats = [{case: (Side(**a), Side(**b)) for case, (a, b) in heat.items()} for heat in kept["heats"]]
            self.seed, self.heats, self.unread = kept["seed"], heats, kept["unread"]
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(f"cannot resume from {self.path} ({error}); delete it to start again") from None

    def keep(self) -> None:
        write_atomically(self.path, json.dumps(asdict(self) | {"path": None}).encode())


def run_ab(
    submission: Path,
    vs: str | None,
    grid: Mapping[str, str],
    experiment_name: str | None,
    processes: int,
    save: Path | None,
    options: Options,
) -> int:
    require_python(submission)
    require_writable(options.board / "row.json", options.json, save)
    if save and vs:
        raise ConfigError("--save writes flags for each shape, and cannot hold a choice between versions (--vs)")
    experiment = load_experiment(experiment_name) if experiment_name else Experiment()
    options = replace(options, cases=options.cases or experiment.cases)
    with tempfile.TemporaryDirectory() as scratch, Session(options) as session:
        versions = [other_version(vs, submission, options.board, Path(scratch))] if vs else []
        arms = make_arms([*versions, Arm(submission.name, submission, {})], experiment, grid)
        sources = {path: gather(path) for path in {arm.submission for arm in arms}}

        def line_up(arm: Arm) -> Teams:
            """Starts the processes in random order, since the order may affect where the system places them."""
            teams: Teams = [], []
            for side in random.sample([0, 1] * processes, 2 * processes):
                one = (arms[0], arm)[side]
                teams[side].append(session.enter(one.submission, one.flags))
            return teams

        teams: Teams | None = line_up(arms[1])
        plan = session.plan("benchmark")
        if save:
            require_savable(save, arms, plan.device_name)
        click.echo(f"{plan.describe(submission, 'A/B')}; {len(arms)} arms, {processes} processes each")
        journal = Journal(
            options.board / f"ab-{_key(plan, arms, sources, processes, options)}.unfinished", options.run_seed
        )
        journal.resume()
        if journal.heats:
            session.progress.say(
                f"Resuming: {len(journal.heats)} of {len(arms) - 1} comparisons are in {journal.path}."
            )
            session.dismiss()
            teams = None
        for arm in arms[1 + len(journal.heats) :]:
            teams = teams or line_up(arm)
            session.progress.subject = f"{arm.name}, "
            journal.heats.append(run_heat(plan.judge, teams, plan.cases, journal.seed, options.samples))
            for one, team in zip((arms[0], arm), teams, strict=True):
                journal.unread[one.name] = team[0].unread_flags if team[0].right_calls else []
            if any(was_edited(path, code) for path, code in sources.items()):
                if arm is not arms[-1]:
                    raise ConfigError(
                        "the code was edited during the experiment, so later arms would run another version"
                    )
                session.progress.say(
                    "Warning: the code was edited during the experiment; it may have run either version."
                )
            journal.keep()
            session.progress.say(f"{arm.name}: done ({len(journal.heats)} of {len(arms) - 1})")
            session.dismiss()
            teams = None

    from eval.standings import Standings

    standings = Standings(arms, journal.heats)
    options = replace(options, seed=journal.seed)
    passed = not any(standings.is_out(index, GEOMEAN) for index in range(len(arms)))
    row = Row(
        name=experiment.name or submission.name,
        mode="ab",
        passed=passed,
        unranked="A/B experiment",
        seed=journal.seed,
        source=sources[submission].keep(options.board),
        flags=sources[submission].flags(shared_flags(arms)),
        intervals=standings.intervals(),
        **plan.row_fields(),
    )
    stored = write_row(options.board, row)  # before the table, whose reader may have closed the pipe
    if options.json:
        write_atomically(options.json, json.dumps(_everything(standings, row, plan, journal), indent=1).encode())
    click.echo(
        f"\n{standings.table()}\n\nRatios are an arm's time over the baseline's. The intervals hold together at 95%."
    )
    _report_failures(standings, plan, submission, vs, options)
    for flag in dict.fromkeys(flag for flags in journal.unread.values() for flag in flags):
        ignoring = ", ".join(arm for arm, flags in journal.unread.items() if flag in flags)
        click.echo(f"Warning: {flag} was never read, so it changed nothing in: {ignoring}", err=True)
    click.echo(f"Row: {stored} (seed {journal.seed})")
    if save:
        save_best(save, standings, plan)
    journal.path.unlink(missing_ok=True)
    return 0 if passed else 1


def _key(plan: Plan, arms: list[Arm], sources: Mapping[Path, Sources], processes: int, options: Options) -> str:
    code = [(arm.name, sources[arm.submission].hash, sources[arm.submission].flags(arm.flags)) for arm in arms]
    problem = [path.read_bytes() for path in plan.judge.oracle.problem.modules.values()]
    settings = FORMAT, processes, options.samples, options.seed, options.timeout, plan.row_fields(), plan.cases
    return hashlib.sha256(repr((code, sorted(problem), settings)).encode()).hexdigest()[:16]


def _report_failures(standings: "Standings", plan: Plan, submission: Path, vs: str | None, options: Options) -> None:
    selectors = {case.name: case.selector for case in plan.cases}
    for index, arm in enumerate(standings.arms):
        for message, cases in standings.failures(index).items():
            alone = replace(options, cases=tuple(selectors[case] for case in cases))
            if arm.submission.exists():
                replay = alone.replay(arm.submission, "benchmark", arm.flags)
            else:  # a row or a git ref, which only --vs can unpack again
                replay = alone.replay(submission, "ab", arm.flags, vs)
            click.echo(f"\n{arm.name} on {', '.join(cases)}: {message}\n    Replay: {replay}")


def _everything(standings: "Standings", row: Row, plan: Plan, journal: Journal) -> dict[str, Any]:
    arms = [
        {
            "name": arm.name,
            "flags": arm.flags,
            "unread_flags": journal.unread[arm.name],
            "mean_us": {case: standings.mean_us(index, case) for case in (*standings.cases, GEOMEAN)},
            "failures": {case: failure for case in standings.cases if (failure := standings.failure(index, case))},
        }
        for index, arm in enumerate(standings.arms)
    ]
    heats = [
        {"arm": arm.name, "cases": {case: {"baseline": asdict(a), "arm": asdict(b)} for case, (a, b) in heat.items()}}
        for arm, heat in zip(standings.arms[1:], standings.heats, strict=True)
    ]
    return {
        "format": FORMAT,
        **plan.row_fields(),
        "seed": row.seed,
        "cases": {case.name: case.spec for case in plan.cases},
        "arms": arms,
        "intervals": list(map(asdict, row.intervals)),
        "best": {case: best.name if (best := standings.best(case)) else None for case in standings.cases},
        "heats": heats,
    }
