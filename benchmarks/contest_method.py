"""Time a row's submission again, on the same inputs, in the contest's way: after filling 62.5 GiB with random numbers.

python eval/run.py --mode benchmark --json row.json && python -m benchmarks.contest_method row.json
"""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import click
import torch
from tabulate import tabulate

from eval.entry import load_kernel
from eval.problem import locate
from eval.sampling import fresh_seeds
from eval.suite import Case, Spec
from leaderboard.row import loads
from task import generate_input


def contest_time_us(call: Callable[[], object], flush: torch.Tensor) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    flush.normal_()
    start.record()
    call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1e3


@click.command(help=__doc__)
@click.argument("row_file", type=click.Path(exists=True, path_type=Path))
@click.option("--submission", type=click.Path(exists=True, path_type=Path), default="submission.py")
def main(row_file: Path, submission: Path) -> None:
    row = loads(row_file.read_bytes())
    kernel = load_kernel(submission.resolve(), locate(None))
    time_us = partial(contest_time_us, flush=torch.empty(16000 << 20, device="cuda"))
    lines = []
    for case in row.benchmarks:
        if not case.mean_us or row.seed is None:
            raise click.ClickException(f"{row_file} has no time for {case.name}")
        time_us(partial(kernel, generate_input(**case.spec)))  # compiles
        seeds = islice(fresh_seeds(row.seed, Case(case.name, "benchmark", case.spec)), case.samples)
        specs: list[Spec] = [case.spec | {"seed": seed} for seed in seeds]
        times = [time_us(partial(kernel, generate_input(**spec))) for spec in specs]
        lines.append((case.name, case.mean_us, statistics.fmean(times)))
    _, ours, theirs = zip(*lines, strict=True)
    lines.append(("geomean", statistics.geometric_mean(ours), statistics.geometric_mean(theirs)))
    headers = "case", "harness µs", "contest's method µs", "ratio"
    click.echo(tabulate([(*line, line[1] / line[2]) for line in lines], headers, floatfmt=("", ".1f", ".1f", ".3f")))


if __name__ == "__main__":
    main()
