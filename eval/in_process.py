"""`--in-process`: one marked call in this very process, for pdb, ncu, rocprofv3 and sanitizers. Nothing is isolated."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import click

from eval.entrant import require_python
from eval.entry import load_kernel
from eval.options import Options
from eval.session import Session
from eval.suite import spec_line
from eval.trace import CALL_MARK


def run_in_process(submission: Path, mode: str, flags: Mapping[str, str], options: Options) -> int:
    """One call for each `--case`, or else for the first case. Exceptions pass through, so that a debugger gets them."""
    require_python(submission)
    os.environ.update(flags)
    sys.path.insert(0, str(submission.resolve().parent))  # an mxmoe beside it must win, and the reference imports one
    with Session(options) as session:
        plan = session.plan("test" if mode == "test" else "benchmark")
    import torch

    from eval.device import synchronize
    from eval.packing import duplicate, pack

    oracle, passed = plan.judge.oracle, True
    click.echo(plan.describe(submission, "in-process"))
    kernel = load_kernel(submission.resolve(), oracle.problem)
    for case in plan.cases if options.cases else plan.cases[:1]:
        given = oracle.generate(case, case.spec.get("seed", 0))  # separate allocations, whose bounds a sanitizer knows
        pristine = duplicate(given.packed, oracle.device)
        synchronize(oracle.device)
        with ExitStack() as marks:
            if oracle.device.type == "cuda":
                marks.enter_context(torch.cuda.profiler.profile())
                marks.enter_context(torch.cuda.nvtx.range(CALL_MARK))
            output = kernel(given.data)
            synchronize(oracle.device)
        verdict = oracle.checker(pristine, pack(pristine), case, oracle.rounding)(output)
        click.echo(f"{case.name} ({spec_line(case.spec)}): {'pass' if verdict.ok else f'FAIL: {verdict.message}'}")
        passed &= verdict.ok
    click.echo("Not ranked: it ran in the judge's process.")
    return 0 if passed else 1
