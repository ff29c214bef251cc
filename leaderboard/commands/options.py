"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from leaderboard.contest import DEFAULT_GPU, DEFAULT_LEADERBOARD
from leaderboard.store import DEFAULT_BOARD

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def _parse_flags(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    flags: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not key.isidentifier():
            raise click.BadParameter(f"expected KEY=VALUE, got {pair!r}")
        if key in flags:
            raise click.BadParameter(f"{key} is given twice")
        flags[key] = value
    return flags


def env_option(text: str, metavar: str = "KEY=VALUE") -> Callable[..., Any]:
    return click.option("--env", "flags", multiple=True, callback=_parse_flags, metavar=metavar, help=text)


board_option = click.option(
    "--board", type=FOLDER, default=DEFAULT_BOARD, show_default=True, help="The folder of rows."
)
leaderboard_option = click.option("--leaderboard", help=f"The KernelBot board.  [default: {DEFAULT_LEADERBOARD}]")
gpu_option = click.option("--gpu", help=f"The GPU, as KernelBot names it.  [default: {DEFAULT_GPU}]")


def bundle_options(command: Callable[..., Any]) -> Callable[..., Any]:
    submission = click.option("--submission", type=FILE, required=True, help="The file with custom_kernel.")
    flags = env_option("A flag to build in.")
    return submission(flags(leaderboard_option(gpu_option(command))))
