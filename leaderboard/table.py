"""The per-shape table of flags: `ab --save` writes it, submission.py reads it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from leaderboard.store import write_atomically

TABLE_FORMAT = 1
TABLE_FLAG = "SUBMISSION_MOE_TABLE"

Winner = tuple[str, Mapping[str, Any], Mapping[str, str]]  # a case's name and spec, the best flags


def default_table(submission: Path) -> Path:
    """Where a submission looks for its table when TABLE_FLAG is not set."""
    return submission.with_suffix(".table.json")


def write_table(path: Path, device: str, winners: Iterable[Winner]) -> None:
    shapes = [
        {
            "name": name,
            "spec": {key: value for key, value in spec.items() if key != "seed"},
            "flags": {key: value for key, value in flags.items() if key != TABLE_FLAG},
        }
        for name, spec, flags in winners
    ]
    table = {"format": TABLE_FORMAT, "device": device, "shapes": shapes}
    write_atomically(path, json.dumps(table, indent=1).encode() + b"\n")
