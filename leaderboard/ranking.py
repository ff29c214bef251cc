"""Which rows compete with each other, and in what order."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from leaderboard.row import RANKINGS, Row
from leaderboard.store import read_board


@dataclass(frozen=True, slots=True)
class Entry:
    """A ranked row."""

    rank: int
    row: Row
    score_us: float
    over_best: float  # its score over the league's best

    @property
    def over_roofline(self) -> float | None:
        roofline_us = self.row.roofline_us
        return self.score_us / roofline_us if roofline_us else None


@dataclass(frozen=True)
class League:
    """Rows that did the same work on the same kind of device, fastest first."""

    entries: list[Entry]

    @property
    def best(self) -> Row:
        return self.entries[0].row

    @property
    def title(self) -> str:
        row = self.best
        rounding = "" if row.rounding in ("", "contest") else f", {row.rounding} rounding"
        return f"{row.problem}, suite {row.suite}, {row.mode} mode{rounding}, on {row.device}"

    @property
    def score_name(self) -> str:
        return RANKINGS[self.best.ranking_by]

    @property
    def history(self) -> list[Entry]:
        """Every entry, oldest first."""
        return sorted(self.entries, key=lambda entry: entry.row.time)

    @property
    def records(self) -> list[Entry]:
        """The entries that were the fastest when they ran, oldest first."""
        records: list[Entry] = []
        for entry in self.history:
            if not records or entry.score_us < records[-1].score_us:
                records.append(entry)
        return records


def league_key(row: Row) -> tuple[str, ...]:
    """A suite's name is not enough: its file may have been edited between two runs."""
    shapes = repr([sorted(case.spec.items()) for case in row.benchmarks])
    return row.problem, row.suite, row.mode, row.device, row.ranking_by, row.rounding, shapes


def rank(rows: Iterable[Row]) -> list[League]:
    """The leagues of the rows that take a rank. Of two equal scores the earlier row leads."""
    groups: dict[tuple[str, ...], list[tuple[float, Row]]] = {}
    for row in rows:
        if not row.why_unranked and (score_us := row.score_us):
            groups.setdefault(league_key(row), []).append((score_us, row))
    leagues = []
    for _, scored in sorted(groups.items()):
        scored.sort(key=lambda pair: (pair[0], pair[1].time))
        best_us = scored[0][0]
        entries = [Entry(n, row, us, us / best_us) for n, (us, row) in enumerate(scored, start=1)]
        leagues.append(League(entries))
    return leagues


def standing(board: Path, row: Row) -> str:
    """One sentence on where `row` ranks on the board, whether or not it is stored yet."""
    if row.why_unranked:
        return f"Not ranked: {row.why_unranked}."
    key = league_key(row)
    rivals = [r for r in read_board(board).rows if r.id != row.id and league_key(r) == key]
    (league,) = rank([*rivals, row])
    entry = next(entry for entry in league.entries if entry.row is row)
    place = f"Rank {entry.rank} of {len(league.entries)} for {league.title}"
    if len(league.entries) == 1:
        return f"{place}."
    other = league.entries[1 if entry.rank == 1 else 0]
    gap = f"{abs(entry.score_us / other.score_us - 1):.1%}"
    side = "ahead of" if entry.rank == 1 else "behind"
    return f"{place}: {gap} {side} {other.row.name} ({other.row.id}, {other.score_us:.1f} µs)."
