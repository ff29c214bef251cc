"""The error that every part of the leaderboard raises for something the user can put right."""

import click


class BoardError(click.ClickException):
    """Bad usage or configuration. On the command line it prints its message and exits 2."""

    exit_code = 2
