"""A board as CSV: one line for each row, ranked or not, and one column for each shape's name."""

import csv
import io
from typing import Any

from leaderboard.ranking import League
from leaderboard.report import labels
from leaderboard.row import Row

COLUMNS = ["rank", "name", "score_us", "over_best", "roofline_us", "problem", "suite", "mode", "device", "origin"]
COLUMNS += ["unranked", "ranking_by", "rounding", "flags", "created", "id", "source", "note"]


def render_csv(leagues: list[League], rows: list[Row]) -> str:
    lines = [
        _line(entry.row) | {"rank": entry.rank, "over_best": entry.over_best}
        for league in leagues
        for entry in league.entries
    ]
    lines += [_line(row) for row in rows if row.why_unranked]
    columns = list(dict.fromkeys([*COLUMNS, *(column for line in lines for column in line)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(line.get(column)) for column in columns] for line in lines)
    return text.getvalue()


def _line(row: Row) -> dict[str, Any]:
    times = {f"{case.name} mean_us": case.mean_us for case in row.benchmarks}
    own = {column: getattr(row, column, None) for column in COLUMNS}
    return own | {"unranked": row.why_unranked, "flags": labels.flags(row)} | times


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe marks it as text."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r") else value
    return round(value, 4) if isinstance(value, float) else value
