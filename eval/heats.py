"""A heat: one arm against the baseline, each in fresh processes, their calls interleaved on the same inputs.

An experiment is one heat for each arm but the first. So its memory does not grow with its arms, and a finished heat
can be kept when the experiment is interrupted.
"""

import random
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from eval.entrant import Entrant
from eval.errors import Failure, Kind
from eval.suite import Case

if TYPE_CHECKING:
    from eval.judge import Judge
    from eval.sampling import Result


@dataclass
class Side:
    """What one arm showed on one case."""

    times_us: list[list[float]] = field(default_factory=list)  # for each process, on each input; empty after a failure
    failure: str = ""
    wrong: bool = False  # as against refusing the shape or crashing on it


Heat = dict[str, tuple[Side, Side]]  # for each case: the baseline, and the arm
Teams = tuple[list[Entrant], list[Entrant]]


def run_heat(judge: "Judge", teams: Teams, cases: list[Case], seed: int, samples: int | None) -> Heat:
    for entrant in teams[0] + teams[1]:
        judge.prepare(entrant)
    heat: Heat = {}
    unloadable: dict[int, Failure] = {}
    for case in cases:
        results = _run_case(judge, teams, case, seed, samples, unloadable)
        heat[case.name] = _side(results[0]), _side(results[1])
    return heat


def _run_case(
    judge: "Judge", teams: Teams, case: Case, seed: int, samples: int | None, unloadable: dict[int, Failure]
) -> list[list["Result"]]:
    from eval.sampling import ENOUGH_S, MOST_SAMPLES, RANKED_SAMPLES, Result, fresh_seeds, published_input

    results = [[Result(case, unloadable.get(side)) for _ in team] for side, team in enumerate(teams)]
    runners = [(side, *pair) for side, team in enumerate(teams) for pair in zip(team, results[side], strict=True)]

    def is_out(side: int) -> bool:
        return any(result.failure for result in results[side])

    given = published_input(judge, case)
    random.shuffle(runners)
    for side, entrant, result in runners:
        if not is_out(side):
            result.warm_up(judge, entrant, given)
            if result.failure and not entrant.has_loaded:
                unloadable[side] = result.failure
    began = time.monotonic()
    for taken, input_seed in enumerate(fresh_seeds(seed, case)):
        # Stopping must not depend on the times, or the intervals would not hold.
        in_a_hurry = time.monotonic() - began > ENOUGH_S
        if taken >= (samples or (RANKED_SAMPLES if in_a_hurry else MOST_SAMPLES)) or (is_out(0) and is_out(1)):
            break
        judge.progress.doing(f"{case.name}: input {taken + 1}")
        del given
        given = judge.oracle.generate(case, input_seed)
        random.shuffle(runners)
        for side, entrant, result in runners:
            if not is_out(side):
                result.call(judge, entrant, given, "timed")
    return results


def _side(results: list["Result"]) -> Side:
    if failure := next((result.failure for result in results if result.failure), None):
        return Side(failure=str(failure), wrong=failure.kind not in (Kind.CRASH, Kind.TIMEOUT))
    return Side([result.times_us for result in results])
