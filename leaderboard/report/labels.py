"""How every report words a row's name, flags, gap and time."""

from datetime import timezone

from leaderboard.row import Case, Row

ORIGIN_NOTES = {"published": "published, not measured", "remote": "timed by KernelBot"}


def title(row: Row) -> str:
    return f"{row.name} ({ORIGIN_NOTES[row.origin]})" if row.origin in ORIGIN_NOTES else row.name


def flags(row: Row) -> str:
    return " ".join(f"{name}={value}" for name, value in row.flags.items())


def gap(over_best: float) -> str:
    return f"{over_best - 1:+.1%}" if over_best < 3 else f"{over_best:.1f}x"


def when(row: Row) -> str:
    return f"{row.time.astimezone(timezone.utc):%Y-%m-%d %H:%M}"


def shape(case: Case) -> str:
    return ", ".join(f"{key} {value}" for key, value in case.spec.items() if key != "seed")
