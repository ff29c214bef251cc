"""The command line. It imports little, so that `--help` and `board` start at once and workers start before torch."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import click

if __name__ == "__main__":  # Python put eval/ first on the path, where its modules could hide others
    sys.path[:] = [str(Path(__file__).resolve().parent.parent)] + [
        entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent
    ]

from eval.errors import ConfigError
from eval.options import COMPILE_TIMEOUT_S, MODES, Options
from leaderboard.commands.options import env_option
from leaderboard.store import DEFAULT_BOARD

BOARD_COMMANDS = ("board", "bundle", "upload")
PATH = click.Path(path_type=Path)
SECONDS = click.FloatRange(0, 1e9, min_open=True)


def _option(flag: str, metavar: str, text: str, *names: str, **settings: Any) -> Callable[..., Any]:
    return click.option(flag, *names, metavar=metavar, help=text, show_default="default" in settings, **settings)


RUN_OPTIONS = [
    _option("--submission", "FILE", "The file with custom_kernel; by default the problem's submission.py.", type=PATH),
    _option("--suite", "NAME|FILE", "By default contest on a GPU, small on a CPU, or another problem's task.yml."),
    _option("--case", "NAME|SPEC", "Run only this case: B6, or 'bs: 8; ...'. Repeatable.", "cases", multiple=True),
    _option("--samples", "N", "Inputs for each case; by default 10 to 100 when timing.", type=click.IntRange(1, 10**5)),
    _option("--problem", "DIR", "A KernelBot problem folder; by default the MXFP4 MoE.", type=PATH),
    _option("--rounding", "NAME", "The activation rounding to check against: contest, aiter or contest-weights."),
    _option("--device", "D", "cpu, cuda or cuda:N; by default the GPU, if there is one."),
    _option("--seed", "N", "Replay the inputs of an earlier run.", type=click.IntRange(0, 2**63)),
    _option("--timeout", "SECONDS", "The limit on one call; by default the suite's.", type=SECONDS),
    _option("--compile-timeout", "SECONDS", "The limit on compiling a case.", type=SECONDS, default=COMPILE_TIMEOUT_S),
    _option("--board", "DIR", "The folder of rows.", type=PATH, default=DEFAULT_BOARD),
    _option("--json", "FILE", "Also write the results here.", type=PATH),
]


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(RUN_OPTIONS):
        command = option(command)
    return command


class Commands(click.Group):
    """Loads the leaderboard's commands on demand."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), *BOARD_COMMANDS])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in BOARD_COMMANDS:
            return getattr(import_module(f"leaderboard.commands.{cmd_name}"), cmd_name)
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        with interruptible():
            return super().invoke(ctx)


@contextmanager
def interruptible() -> Iterator[None]:
    """End on Ctrl-C, SIGTERM and SIGHUP alike: by an exception, so that workers are stopped, and with exit 130."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # nohup ignores SIGHUP on purpose
            signal.signal(ending, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nInterrupted.", err=True)
        sys.exit(130)


@click.group(
    cls=Commands,
    invoke_without_command=True,
    context_settings={"max_content_width": 120, "help_option_names": ["-h", "--help"]},
)
@run_options
@click.option("--mode", type=click.Choice(MODES, case_sensitive=False), default="leaderboard", show_default=True)
@env_option("Set a variable for the submission. Repeatable.")
@click.option(
    "--in-process", is_flag=True, help="One marked call in this process, for debuggers and profilers. Never ranked."
)
@click.option(
    "--vs",
    metavar="FILE|ROW|GIT_REF",
    help="With --mode profile: also list the operator counts that differ from this version's.",
)
@_option("--traces", "DIR", "Where profiles' Chrome traces go.", type=PATH, default="traces")
@click.pass_context
def cli(
    ctx: click.Context,
    submission: Path | None,
    mode: str,
    flags: dict[str, str],
    in_process: bool,
    traces: Path,
    vs: str | None,
    **shared: Any,
) -> None:
    """Check a kernel, time it, and rank it.

    Exit 0: it passed. 1: it was wrong, cheated, crashed or timed out. 2: bad usage or configuration.

    With POPCORN_FD set, `MODE SPECFILE` speaks KernelBot's evaluator protocol.
    """
    if ctx.invoked_subcommand:
        if any(ctx.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE for name in ctx.params):
            raise click.UsageError(f"options go after the command: {ctx.invoked_subcommand} --option ...")
        return
    options = Options(**shared)
    submission = options.submission(submission)
    if vs is not None and (mode != "profile" or in_process):
        raise ConfigError("--vs goes with --mode profile, or with the command ab")
    if in_process:
        from eval.in_process import run_in_process

        sys.exit(run_in_process(submission, mode, flags, options))
    if mode == "profile":
        from eval.profiles import run_profiles

        sys.exit(run_profiles(submission, vs, flags, traces, options))
    from eval.contest import run_contest

    sys.exit(run_contest(submission, mode, flags, options))


@cli.command()
@run_options
@click.option("--vs", metavar="FILE|ROW|GIT_REF", help="The version to compare with: it is the first arm.")
@env_option("A flag's values. Several flags form a grid.", "KEY=A,B")
@click.option("--experiment", metavar="NAME|FILE", help="Arms from a file, such as those in configs/experiments.")
@click.option(
    "--processes", type=click.IntRange(3, 32), default=4, show_default=True, help="Fresh processes for each arm."
)
@click.option(
    "--save", type=PATH, metavar="FILE", help="Write the best checked arm of each shape, as submission.py reads it."
)
def ab(
    submission: Path | None,
    vs: str | None,
    flags: dict[str, str],
    experiment: str | None,
    processes: int,
    save: Path | None,
    **shared: Any,
) -> None:
    """Compare flags or versions, with confidence intervals."""
    from eval.ab import run_ab

    options = Options(**shared)
    sys.exit(run_ab(options.submission(submission), vs, flags, experiment, processes, save, options))


@cli.command()
def doctor() -> None:
    """Report devices, versions, usable backends and what is missing."""
    from eval.doctor import run_doctor

    sys.exit(run_doctor())


def main() -> None:
    atexit.register(gc.freeze)  # spares the collection of all of torch's objects at exit
    word = sys.argv[1] if sys.argv[1:] else ""
    is_ours = word.startswith("-") or word in (*cli.commands, *BOARD_COMMANDS)
    if word in MODES or (os.environ.get("POPCORN_FD") and not is_ours):
        from eval.popcorn import run_evaluator

        with interruptible():
            sys.exit(run_evaluator(sys.argv[1:]))
    cli()


if __name__ == "__main__":
    main()
