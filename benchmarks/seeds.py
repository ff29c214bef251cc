"""Check the kernel on many fresh seeds of the contest's cases, in one process.

python -m benchmarks.seeds B3 B6 B7 --count 100
"""

import secrets
import time
from pathlib import Path

import click

import mxmoe
from eval.errors import ConfigError
from eval.suite import Spec, load_suite, select
from mxmoe.layer import activation_rounding
from reference import Comparison, compare
from task import generate_input

SUITE = Path(__file__).parents[1] / "configs" / "contest.yaml"


def check(spec: Spec, activations: str, backend: str | None) -> Comparison:
    data = generate_input(**spec)
    x, *_, gate_up, down, gate_up_scale, down_scale, weights, ids, config = data
    sizes = {"hidden": config["d_hidden"], "width": config["d_expert"]}
    experts = mxmoe.Experts.from_shuffled(gate_up, gate_up_scale, down, down_scale, **sizes)
    out = mxmoe.fused_moe(x, experts, weights, ids, activations=activations, backend=backend)
    return compare(data, out, activation_rounding(activations))


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, required=True)
@click.option("--count", type=click.IntRange(min=1), default=100, show_default=True, help="Seeds for each case.")
@click.option("--first", type=click.IntRange(min=0), help="The first of the consecutive seeds. Random by default.")
@click.option("--activations", type=click.Choice(["mxfp4", "bf16"]), default="mxfp4", show_default=True)
@click.option("--backend", help="The fastest by default.")
def main(cases: tuple[str, ...], count: int, first: int | None, activations: str, backend: str | None) -> None:
    try:
        chosen = select(load_suite(SUITE), [], "test", cases)
    except ConfigError as error:
        raise click.UsageError(str(error)) from None
    first = secrets.randbits(31) if first is None else first
    failures = 0
    for case in chosen:
        started, passed, worst = time.monotonic(), 0, 0.0
        for seed in range(first, first + count):
            verdict = check(case.spec | {"seed": seed}, activations, backend)
            passed, worst = passed + verdict.ok, max(worst, verdict.row_error)
            if not verdict.ok:
                click.echo(f"{case.name}, seed {seed}: {verdict.message}")
        seconds = time.monotonic() - started
        click.echo(f"{case.name}: {passed} of {count} seeds from {first} pass, worst row {worst:.2e}, {seconds:.0f} s")
        failures += count - passed
    raise SystemExit(int(failures > 0))


if __name__ == "__main__":
    main()
