"""A board: a flat folder in which every `*.json` is a row and every `*.zip` the code of a run.

Each file has a name of its own and appears whole or not at all. So writers need no lock, and two
boards merge by copying files.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

from leaderboard.errors import BoardError
from leaderboard.row import Row, RowError, dumps, loads

DEFAULT_BOARD = Path("leaderboard/rows")


@dataclass
class Contents:
    """A board's rows, oldest first, and the reason for each file that could not be read."""

    rows: list[Row] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)


def write_atomically(path: Path, data: bytes) -> None:
    """Create or replace `path`, so that neither a reader nor a crash sees half of it."""
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BoardError(f"cannot write {path}: {error.strerror}") from None


def write_row(board: Path, row: Row) -> Path:
    path = board / f"{row.time:%Y%m%d-%H%M%S}-{row.id}.json"
    write_atomically(path, dumps(row).encode())
    return path


def read_board(board: Path) -> Contents:
    """Read every row. A board that does not exist yet is empty; a row copied twice counts once."""
    contents = Contents()
    try:
        names = sorted(os.listdir(board))
    except FileNotFoundError:
        return contents
    except OSError as error:
        raise BoardError(f"cannot read the board {board}: {error.strerror}") from None
    seen: dict[str, Row] = {}
    for name in names:
        if not name.lower().endswith(".json"):
            continue
        try:
            with open(os.path.join(board, name), "rb") as file:
                row = loads(file.read())
        except (RowError, OSError) as error:
            contents.skipped[board / name] = str(error)
        else:
            first = seen.setdefault(row.id, row)
            if first is not row and first != row:
                contents.skipped[board / name] = f"a different row already has the id {row.id}"
    contents.rows = sorted(seen.values(), key=lambda row: row.time)
    return contents


def find_row(board: Path, reference: str) -> Row | None:
    """The row that `reference` names: a row's file, or four or more characters of its id."""
    path = Path(reference)
    if path.suffix.lower() == ".json" and path.is_file():
        try:
            return loads(path.read_bytes())
        except RowError as error:
            raise BoardError(f"{path}: {error}") from None
    if len(reference) < 4:
        return None
    rows = [row for row in read_board(board).rows if row.id.startswith(reference.lower())]
    if len(rows) > 1:
        raise BoardError(f"{reference} starts several ids: {', '.join(row.id for row in rows)}")
    return rows[0] if rows else None
