"""Test a bundle on this machine before it is sent, through the harness's own command line."""

import subprocess
import sys
import tempfile
from pathlib import Path

from leaderboard.bundling.bundle import Bundle
from leaderboard.contest import DEFAULT_LEADERBOARD, is_same_gpu
from leaderboard.imports import HOME
from leaderboard.sources import environment_without_flags
from leaderboard.terminal import say

_PRINT_DEVICE = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU')"


def local_device() -> str:
    """Asked of another process, so that this one holds neither torch nor the GPU."""
    done = subprocess.run([sys.executable, "-c", _PRINT_DEVICE], capture_output=True, text=True)
    return done.stdout.strip().rpartition("\n")[2] if done.returncode == 0 else "no device that torch can use"


def rehearse(bundle: Bundle, problem: Path | None) -> int:
    """The harness's exit code, or 0, with the reason shown, where this machine cannot stand in for the runner."""
    if bundle.leaderboard != DEFAULT_LEADERBOARD and not problem:
        say(f"Not tested here: give the folder of {bundle.leaderboard} with --problem.", err=True)
        return 0
    if not is_same_gpu(bundle.gpu, device := local_device()):
        say(f"Not tested here: the target is {bundle.gpu}, and this machine has {device}.", err=True)
        return 0
    say(f"Testing the bundle on {device}.", err=True)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "submission.py")
        file.write_bytes(bundle.text.encode())
        command = [sys.executable, str(HOME / "eval" / "run.py"), "--submission", str(file), "--mode", "test"]
        command += ["--board", str(Path(folder, "rows")), *(["--problem", str(problem)] if problem else [])]
        return subprocess.run(command, env=environment_without_flags()).returncode
