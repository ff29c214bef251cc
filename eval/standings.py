"""What an experiment's heats say: each arm's intervals, the best arm for each shape, and the table of both."""

import statistics
import textwrap
from dataclasses import asdict, dataclass
from functools import partial

from eval.arms import Arm
from eval.heats import Heat, Side
from eval.intervals import compare
from eval.table import figure, grid
from leaderboard.row import GEOMEAN, Interval

FAILED = "failed"
NO_BASELINE = "not compared"


@dataclass(frozen=True)
class Standings:
    arms: list[Arm]
    heats: list[Heat]  # of the arms after the first

    @property
    def cases(self) -> list[str]:
        return list(self.heats[0])

    def sides(self, arm: int, case: str) -> list[Side]:
        return [self.heats[arm - 1][case][1]] if arm else [heat[case][0] for heat in self.heats]

    def failure(self, arm: int, case: str) -> str:
        return next((side.failure for side in self.sides(arm, case) if side.failure), "")

    def is_out(self, arm: int, case: str) -> bool:
        """A crash costs an arm that shape. A wrong result costs it every shape."""
        wrong = any(side.wrong for name in self.cases for side in self.sides(arm, name))
        return wrong or any(self.failure(arm, name) for name in self._covered(case))

    def mean_us(self, arm: int, case: str) -> float | None:
        if self.is_out(arm, case):
            return None
        return statistics.geometric_mean(
            statistics.fmean(time for side in self.sides(arm, name) for times in side.times_us for time in times)
            for name in self._covered(case)
        )

    def interval(self, arm: int, case: str) -> Interval:
        interval = partial(Interval, baseline=self.arms[0].name, arm=self.arms[arm].name, case=case)
        if self.is_out(arm, case) or self.is_out(0, case):
            return interval(verdict=FAILED if self.is_out(arm, case) else NO_BASELINE)
        pairs = (self.heats[arm - 1][name] for name in self._covered(case))
        count = len(self.heats) * (len(self.cases) + (len(self.cases) > 1))  # one shape is its own geomean
        ratio = compare([(first.times_us, second.times_us) for first, second in pairs], count)
        return interval(verdict=ratio.verdict, **asdict(ratio))

    def intervals(self) -> list[Interval]:
        return [self.interval(arm, case) for arm in range(1, len(self.arms)) for case in (*self.cases, GEOMEAN)]

    def best(self, case: str) -> Arm | None:
        """The quickest arm that passed: by its ratio within its heat, or failing a baseline, by its time."""

        def cost(arm: int) -> float:
            if self.is_out(0, case):
                return self.mean_us(arm, case) or 0
            return (self.interval(arm, case).ratio or 0) if arm else 1

        passed = [arm for arm in range(len(self.arms)) if not self.is_out(arm, case)]
        return self.arms[min(passed, key=cost)] if passed else None

    def _covered(self, case: str) -> list[str]:
        return self.cases if case == GEOMEAN else [case]

    def table(self) -> str:
        lines = []
        for case in (*self.cases, GEOMEAN):
            for index, arm in enumerate(self.arms):
                line = {"case": "" if index else case, "arm": arm.name, "mean µs": figure(self.mean_us(index, case))}
                line |= {"ratio": "", "95% interval": "", "verdict": FAILED if self.is_out(0, case) else "baseline"}
                if index:
                    found = self.interval(index, case)
                    span = f"{found.low:.3f} to {found.high:.3f}" if found.ratio else ""
                    line |= {"ratio": figure(found.ratio, ".3f"), "95% interval": span, "verdict": found.verdict}
                lines.append(line)
        return grid(lines, text_columns=2)

    def failures(self, arm: int) -> dict[str, list[str]]:
        """The cases that an arm failed, by message."""
        cases: dict[str, list[str]] = {}
        for case in self.cases:
            if message := self.failure(arm, case):
                cases.setdefault(textwrap.indent(message, "    ").lstrip(), []).append(case)
        return cases
