"""Loading a submission: done by a worker, or by `--in-process`, and never by a judge."""

import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

from eval.errors import SubmissionError
from eval.problem import Problem

FLAG_PREFIX = "SUBMISSION_"  # of the variables that are meant for the submission itself

Kernel = Callable[[Any], Any]


def load_kernel(submission: Path, problem: Problem) -> Kernel:
    """The file's `custom_kernel`, or `ref_kernel` if the file is the problem's reference."""
    sys.path.insert(0, str(submission.parent))
    spec = spec_from_loader("submission", SourceFileLoader("submission", str(submission)))
    assert spec is not None
    module = sys.modules["submission"] = module_from_spec(spec)
    # Compiled from the text: cached bytecode misses an edit of equal length within the same second.
    exec(compile(submission.read_bytes(), submission, "exec"), vars(module))
    name = "ref_kernel" if submission == problem.modules["reference"] else "custom_kernel"
    if not callable(kernel := getattr(module, name, None)):
        raise SubmissionError(f"{submission} defines no function {name}")
    return kernel
