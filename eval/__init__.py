"""The harness: a judge that owns inputs and verdicts, and workers that run submissions. It starts at run.py."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
