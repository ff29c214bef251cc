"""From the times of two arms to a ratio and its interval.

Samples within a process are not independent: each process has its own addresses, code placement and luck. So every
process is reduced to one number, and Student's t is taken over those.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

ALPHA = 0.05
TRIM = 0.3  # of a process's samples at each end, so that an interrupt does not widen the interval

Times = Sequence[Sequence[float]]  # for each process, its time on each input


@dataclass(frozen=True)
class Ratio:
    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "faster" if self.high < 1 else "slower" if self.low > 1 else "no clear difference"


def compare(shapes: Sequence[tuple[Times, Times]], intervals: int) -> Ratio:
    """The second arm's time over the first's, in geometric mean over `shapes`.

    The interval is widened (Bonferroni) so that all of an experiment's `intervals` hold together 95 times in 100.
    """
    levels = []
    for both in shapes:
        logs = np.log(both)  # [arm, process, input]
        logs -= np.median(logs, axis=(0, 1))  # an input, or a moment, that is slow for every process
        levels.append(stats.trim_mean(logs, TRIM, axis=2))
    first, second = np.mean(levels, axis=0)
    processes = len(first)
    error = math.sqrt((first.var(ddof=1) + second.var(ddof=1)) / processes)
    half = stats.t.isf(ALPHA / intervals / 2, 2 * processes - 2) * error
    middle = second.mean() - first.mean()
    return Ratio(math.exp(middle), math.exp(middle - half), math.exp(middle + half))
