"""The harness: a judge that owns inputs and verdicts, and workers that run submissions. `run.py` is its command line."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
