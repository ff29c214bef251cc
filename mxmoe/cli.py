"""The `mxmoe` command: `eval/run.py`, from the folder that a wheel keeps it in, or from the checkout."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).resolve().parent
    home = package / "_harness" if (package / "_harness").is_dir() else package.parent
    if len(sys.argv) == 1:
        sys.argv += ["--submission", str(home / "submission.py")]
    runpy.run_path(str(home / "eval" / "run.py"), run_name="__main__")
