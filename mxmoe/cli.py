"""The `mxmoe` command: `eval/run.py`, from the folder that a wheel keeps it in, or from the checkout."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).resolve().parent
    sys.path.insert(0, str(package / "_harness" if (package / "_harness").is_dir() else package.parent))
    runpy.run_module("eval.run", run_name="__main__")
