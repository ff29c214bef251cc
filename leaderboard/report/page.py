"""A board as one web page with no script and no outside resource. This module lays out; page.html draws and escapes."""

import math
from dataclasses import dataclass
from pathlib import Path

import jinja2

from leaderboard.ranking import Entry, League
from leaderboard.report import labels
from leaderboard.row import GEOMEAN, Interval, Row
from leaderboard.terminal import figure

BARS = 3  # entries drawn for each shape
BAR_LIMIT = 4  # times the best score; a slower entry would shrink the other bars to nothing
DOTS = 400  # about how many runs are drawn over time, besides the records
EXPERIMENTS = 8


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto 0 to 100."""

    low: float
    high: float

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2) if self.high > self.low else 50.0

    @property
    def ticks(self) -> list[float]:
        """Three to seven round values."""
        span = self.high - self.low
        power = 10 ** math.floor(math.log10(span / 3))
        step = next(power * factor for factor in (5, 2, 1) if power * factor <= span / 2.999)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


@dataclass(frozen=True)
class Progress:
    """Scores over time: a dot for each run, and a staircase through the records."""

    dots: list[Entry]
    records: list[Entry]
    x: Axis
    y: Axis

    @classmethod
    def of(cls, league: League) -> "Progress":
        history, records = league.history, league.records
        dots = list({entry.rank: entry for entry in history[:: 1 + len(history) // DOTS] + records[-DOTS:]}.values())
        times = Axis(history[0].row.time.timestamp(), history[-1].row.time.timestamp())
        highest_us = max(league.best.roofline_us or 0, *(entry.score_us for entry in dots))
        return cls(dots, records[-DOTS:], times, Axis(0, 1.1 * highest_us))

    def point(self, entry: Entry) -> tuple[float, float]:
        return self.x(entry.row.time.timestamp()), round(100 - self.y(entry.score_us), 2)

    @property
    def staircase(self) -> str:
        (x, y), *later = map(self.point, self.records)
        return f"M{x} {y}" + "".join(f"H{x}V{y}" for x, y in later) + "H100"


@dataclass(frozen=True)
class Experiment:
    """One A/B run: each arm's intervals, the geomean's first, on one axis of change in time."""

    row: Row
    arms: dict[tuple[str, str], list[Interval]]
    axis: Axis

    @classmethod
    def of(cls, row: Row) -> "Experiment":
        arms: dict[tuple[str, str], list[Interval]] = {}
        for interval in sorted(row.intervals, key=lambda interval: interval.case != GEOMEAN):
            arms.setdefault((interval.arm, interval.baseline), []).append(interval)
        ratios = [1.0, *(ratio for i in row.intervals for ratio in (i.ratio, i.low, i.high) if ratio)]
        margin = max(0.01, 0.08 * (max(ratios) - min(ratios)))
        return cls(row, arms, Axis(min(ratios) - 1 - margin, max(ratios) - 1 + margin))


def _bars(league: League) -> tuple[list[Entry], Axis]:
    drawn = [entry for entry in league.entries[:BARS] if entry.over_best <= BAR_LIMIT]
    cases = [case for entry in drawn for case in entry.row.benchmarks]
    return drawn, Axis(0, max((time or 0 for case in cases for time in (case.mean_us, case.roofline_us)), default=0))


def render_page(leagues: list[League], rows: list[Row], top: int) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = figure
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    latest_first = rows[::-1]
    # The boards in use come first; figures taken from elsewhere last.
    leagues = sorted(leagues, key=lambda league: (league.best.origin == "published", -len(league.entries)))
    return template.render(
        leagues=[(league, *_bars(league), Progress.of(league)) for league in leagues],
        experiments=[Experiment.of(row) for row in [row for row in latest_first if row.intervals][:EXPERIMENTS]],
        unranked=[row for row in latest_first if row.why_unranked and not row.intervals][:top],
        count=len(rows),
        top=top,
        labels=labels,
    )
