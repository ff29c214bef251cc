"""The per-shape table of flags: `ab --save` writes it, submission.py reads it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from leaderboard.errors import BoardError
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


def read_table(path: Path) -> dict[str, Any]:
    """The table at `path`, with its flags as text and its sizes as integers."""
    try:
        table = json.loads(path.read_bytes())
        if table["format"] != TABLE_FORMAT:
            raise ValueError(f"its format is {table['format']!r}, and this release reads {TABLE_FORMAT}")
        shapes = [
            {
                "spec": {key: int(size) for key, size in shape["spec"].items()},
                "flags": {key: str(value) for key, value in shape["flags"].items()},
            }
            for shape in table["shapes"]
        ]
        return {"format": TABLE_FORMAT, "device": str(table["device"]), "shapes": shapes}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BoardError(f"cannot use the table {path}: {type(error).__name__}: {error}") from None
