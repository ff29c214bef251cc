from pathlib import Path

import click

from leaderboard.commands.options import FILE, bundle_options
from leaderboard.errors import BoardError
from leaderboard.store import write_atomically
from leaderboard.terminal import warn


@click.command()
@bundle_options
@click.option("-o", "--output", type=FILE, required=True, help="The file to write.")
def bundle(submission: Path, flags: dict[str, str], leaderboard: str | None, gpu: str | None, output: Path) -> None:
    """Join a submission and the code it needs into one file."""
    from leaderboard.bundling import rules
    from leaderboard.bundling.bundle import make_bundle
    from leaderboard.sources import gather

    if output.suffix != ".py":
        raise BoardError(f"the server takes Python only under a name that ends in .py, not {output.name}")
    made = make_bundle(submission, flags, leaderboard, gpu)
    inputs = [submission.resolve().parent / name for name in gather(submission).files]
    if output.resolve() in {path.resolve() for path in (*inputs, *(module.path for module in made.modules))}:
        raise BoardError(f"{output} is one of the submission's own sources; choose another name")
    objection = rules.guard_objection(made.text) if rules.has_guard() else None
    for warning in filter(None, [*made.warnings, objection]):
        warn(warning)
    write_atomically(output, made.text.encode())
    click.echo(f"Wrote {output}: {made.summary}")
