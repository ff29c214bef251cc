"""A board, and a run's cases, as tables on the terminal."""

import click

from leaderboard.ranking import League
from leaderboard.report import labels
from leaderboard.row import Case, Row
from leaderboard.terminal import figure, plain, print_table, say

RECORDS_SHOWN = 8
UNRANKED_SHOWN = 5


def print_board(leagues: list[League], rows: list[Row], top: int, by_time: bool) -> None:
    for league in leagues:
        _print_league(league, top, by_time)
        click.echo()
    if unranked := [row for row in rows if row.why_unranked]:
        latest = unranked[-(top if by_time else UNRANKED_SHOWN) :]
        click.secho(f"Not ranked: the latest {len(latest)} of {len(unranked)}", bold=True)
        headers = ["id", "when (UTC)", "name", "mode", "device", "why"]
        lines = [[r.id[:8], labels.when(r), labels.title(r), r.mode, r.device, r.why_unranked[:80]] for r in latest]
        print_table(headers, lines, headers)


def _print_league(league: League, top: int, by_time: bool) -> None:
    entries = league.history[-top:] if by_time else league.entries[:top]
    click.secho(f"{plain(league.title)} (times in µs)", bold=True)
    shapes = [case.name for case in league.best.benchmarks]
    words = ["id", "when (UTC)", "flags"]
    lines = [
        [
            str(entry.rank),
            labels.title(entry.row),
            figure(entry.score_us),
            labels.gap(entry.over_best),
            figure(entry.over_roofline, "{:.2f}x"),
            *(figure(case.mean_us) for case in entry.row.benchmarks),
            entry.row.id[:8],
            labels.when(entry.row),
            labels.flags(entry.row),
        ]
        for entry in entries
    ]
    print_table(["#", "name", league.score_name, "vs best", "vs roofline", *shapes, *words], lines, ["name", *words])
    if len(entries) < len(league.entries):
        say(f"{len(league.entries) - len(entries):,} more; --top shows them.")
    if len(records := league.records) > 1:
        steps = [f"{entry.score_us:.1f} ({labels.when(entry.row)[:10]})" for entry in records[-RECORDS_SHOWN:]]
        say(f"Best over time: {' -> '.join(['...'] * (len(records) > RECORDS_SHOWN) + steps)}")


def print_cases(cases: list[Case]) -> None:
    lines = [
        [case.name, "pass" if case.passed else "FAIL", figure(case.mean_us), figure(case.std_us), labels.shape(case)]
        for case in cases
    ]
    print_table(["case", "result", "mean µs", "std µs", "shape"], lines, ["case", "result", "shape"])
    for case in cases:
        if not case.passed:
            say(f"{case.name}: {case.message}")
