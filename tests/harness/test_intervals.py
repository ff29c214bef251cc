"""The statistics of `ab`, on simulated times, and who wins."""

from pathlib import Path

import numpy as np
import pytest

from eval.arms import Arm
from eval.heats import Side
from eval.standings import Standings


def simulate(rng, ratios, shapes=3, processes=3, process_noise=0.004):
    """Inputs differ much, processes a little, and one sample in twenty is interrupted."""

    def side(ratio, inputs):
        luck = rng.normal(1, process_noise, (processes, 1)) * rng.normal(1, 0.005, (processes, 10))
        return Side((100 * ratio * inputs * luck * rng.choice([1, 3], (processes, 10), p=[0.95, 0.05])).tolist())

    def heat(ratio):
        inputs = rng.uniform(0.8, 1.2, 10)
        return {f"B{shape}": (side(1, inputs), side(ratio, inputs)) for shape in range(1, shapes + 1)}

    return Standings([Arm(f"arm{n}", Path(), {}) for n in range(len(ratios) + 1)], list(map(heat, ratios)))


def test_identical_arms_rarely_differ_anywhere_even_when_processes_do():
    rng = np.random.default_rng(0)
    trials = [simulate(rng, [1, 1, 1], process_noise=0.05).intervals() for _ in range(200)]
    assert sum(any(i.verdict != "no clear difference" for i in trial) for trial in trials) <= 16


def test_three_percent_is_found_and_covered():
    rng = np.random.default_rng(1)
    found = [simulate(rng, [1.03, 0.97], processes=4) for _ in range(50)]
    for arm, ratio, verdict in ((1, 1.03, "slower"), (2, 0.97, "faster")):
        intervals = [standings.interval(arm, "geomean") for standings in found]
        assert sum(i.verdict == verdict and i.low < ratio < i.high for i in intervals) >= 45
        assert np.median([i.ratio for i in intervals]) == pytest.approx(ratio, abs=0.002)


def test_a_wrong_arm_never_wins_but_one_that_refuses_a_shape_may_win_another():
    standings = simulate(np.random.default_rng(2), [0.5, 0.8])
    wrong, refusing = standings.heats
    wrong["B3"] = wrong["B3"][0], Side(failure="wrong result", wrong=True)
    refusing["B1"] = refusing["B1"][0], Side(failure="crashed")
    assert [standings.best(case).name for case in standings.cases] == ["arm0", "arm2", "arm2"]
    assert [i.verdict for i in standings.intervals()] == ["failed"] * 5 + ["faster", "faster", "failed"]


def test_without_a_baseline_there_is_no_ratio_but_still_a_best_arm():
    standings = simulate(np.random.default_rng(3), [2, 1.5], shapes=1)
    standings.heats[0]["B1"] = Side(failure="crashed"), standings.heats[0]["B1"][1]
    assert {(i.verdict, i.ratio) for i in standings.intervals()} == {("not compared", None)}
    assert standings.best("B1").name == "arm2"
