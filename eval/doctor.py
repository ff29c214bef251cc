"""`doctor`: what this machine has, what it lacks, and which rounding its aiter follows."""

import os
import platform
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import TYPE_CHECKING

import click

from eval import ROOT

if TYPE_CHECKING:
    from eval.session import Plan, Session

REQUIRED = ("torch", "numpy", "numba", "scipy", "psutil", "PyYAML", "rich", "tabulate", "httpx", "safetensors")
OPTIONAL = {"transformers": "mxmoe.patch", "triton": "the GPU backends"}  # and what each is for
TOOLS = ("git", "ncu", "compute-sanitizer", "rocprofv3")
PLAIN_AITER = {"SUBMISSION_MOE_BACKEND": "aiter", "SUBMISSION_MOE_BLOCK_M": "aiter", "SUBMISSION_MOE_TABLE": "off"}


def run_doctor() -> int:
    click.echo(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    installed = {name: _version(name) for name in (*REQUIRED, *OPTIONAL)}
    click.echo("Packages: " + ", ".join(f"{name} {version}" for name, version in installed.items() if version))
    click.echo("Tools: " + ", ".join(f"{tool} {'found' if which(tool) else 'not found'}" for tool in TOOLS))
    for name, use in OPTIONAL.items():
        if not installed[name]:
            click.echo(f"Missing: {name}, needed only for {use}")
    if missing := [name for name in REQUIRED if not installed[name]]:
        click.echo(f"Missing, and needed: {', '.join(missing)}. Run: pip install {' '.join(missing)}")
        return 2

    from eval.options import Options
    from eval.session import Session

    for name in [name for name in os.environ if name.startswith(("AITER_", "SUBMISSION_"))]:
        click.echo(f"Set here, and ignored by these checks: {name}")
        del os.environ[name]
    with Session(Options(cases=("stress:one-token",))) as session:
        plan = session.plan("test")
        session.progress.clear()
        _report_devices(plan, has_triton=bool(installed["triton"]))
        if _report_aiter():
            _probe_aiter(plan, session)
    return 0


def _version(name: str) -> str:
    """Empty if it is missing. ROCm's Triton has another distribution's name, and a source tree has none."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "(version unknown)" if find_spec(name) else ""


def _report_devices(plan: "Plan", has_triton: bool) -> None:
    import torch

    from eval.device import device_name, free_bytes

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        backends = plan.judge.oracle.hook("backends")(device) if device.type == "cpu" or has_triton else ()
        memory = f"{free_bytes(device) / 1e9:.1f} GB free"
        click.echo(f"Device {device}: {device_name(device)}, {memory}; backends: {', '.join(backends) or 'none'}")
    build = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    if gpus:
        click.echo(f"torch is built for {build}")
    else:
        click.echo(f"No GPU: torch is built for {build}, but sees none" if build else "No GPU: torch is a CPU build")


def _report_aiter() -> bool:
    """Whether AMD's aiter is installed. It is not imported here, since that can take minutes or crash."""
    spec = find_spec("aiter")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    if folder is None:
        click.echo("aiter: not installed. Only the entry's ROCm path needs it; docs/submission.md has the recipe.")
    elif not (folder / "fused_moe.py").is_file():
        click.echo(
            f"aiter: {folder} is the unrelated package of that name from PyPI, not AMD's. "
            "Run `pip uninstall aiter`, and build github.com/ROCm/aiter as docs/submission.md says."
        )
    else:
        click.echo(f"aiter: AMD's, {_version('amd-aiter') or 'version unknown'}, in {folder}")
        return True
    return False


def _probe_aiter(plan: "Plan", session: "Session") -> None:
    """Run aiter's own `fused_moe` in a worker, and check each result against every rounding."""
    from eval.errors import Failure
    from eval.sampling import published_input
    from eval.suite import Case

    judge, oracle = plan.judge, plan.judge.oracle
    entrant = session.enter(ROOT / "submission.py", PLAIN_AITER)
    for spec in oracle.hook("rounding_probes")(judge.device.type):
        case = Case(oracle.hook("describe")(spec), "test", spec)
        given = published_input(judge, case)
        try:
            output = judge.call(entrant, given, "first").output
        except Failure as failure:
            click.echo(f"aiter does not work here. At {case.name} it {failure}")
            return
        matches = [name for name in oracle.roundings if oracle.checker(given.data, given.packed, case, name)(output).ok]
        cause = "" if matches else oracle.hook("diagnose")(given.data, output, oracle.rounding)
        session.progress.clear()
        found = f"follows --rounding {' and '.join(matches)}" if matches else f"follows no --rounding. {cause}"
        click.echo(f"  at {case.name} it {found.strip()}")
