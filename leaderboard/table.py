"""The per-shape table of flags: `ab --save` writes it, submission.py reads it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from leaderboard.errors import BoardError
from leaderboard.store import write_atomically

TABLE_FORMAT = 1
TABLE_FLAG = "SUBMISSION_MOE_TABLE"


class Shape(NamedTuple):
    name: str
    spec: dict[str, Any]  # a case's, without its seed
    flags: dict[str, str]


class Table(NamedTuple):
    device: str
    shapes: list[Shape]

    def flags_for(self, spec: Mapping[str, Any]) -> dict[str, str]:
        return next((shape.flags for shape in reversed(self.shapes) if shape.spec == _sizes(spec)), {})

    def with_shape(self, name: str, spec: Mapping[str, Any], flags: Mapping[str, str]) -> "Table":
        new = Shape(name, _sizes(spec), {key: value for key, value in flags.items() if key != TABLE_FLAG})
        return Table(self.device, [*(shape for shape in self.shapes if shape.spec != new.spec), new])


def _sizes(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key != "seed"}


def default_table(submission: Path) -> Path:
    """Where a submission looks for its table when TABLE_FLAG is not set."""
    return submission.with_suffix(".table.json")


def reads_tables(submission: Path) -> bool:
    """Whether it is our entry, or an edited copy of it."""
    return TABLE_FLAG.encode() in submission.read_bytes()


def table_in_use(submission: Path, flags: Mapping[str, str]) -> Table | None:
    """The table file that the submission reads under `flags`, if any."""
    where, default = flags.get(TABLE_FLAG, "").strip(), default_table(submission)
    if not reads_tables(submission):
        return None
    if where.lower() == "off" or where.startswith("{") or not (where or default.exists()):
        return None
    return read_table(Path(where or default))


def write_table(path: Path, table: Table) -> None:
    content = {"format": TABLE_FORMAT, "device": table.device, "shapes": [shape._asdict() for shape in table.shapes]}
    write_atomically(path, json.dumps(content, indent=1).encode() + b"\n")


def read_table(path: Path) -> Table:
    try:
        table = json.loads(path.read_bytes())
        if table["format"] != TABLE_FORMAT:
            raise ValueError(f"its format is {table['format']!r}, and this release reads {TABLE_FORMAT}")
        shapes = [
            Shape(shape.get("name", ""), _sizes(shape["spec"]), {key: str(v) for key, v in shape["flags"].items()})
            for shape in table["shapes"]
        ]
        return Table(str(table["device"]), shapes)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BoardError(f"cannot use the table {path}: {type(error).__name__}: {error}") from None
