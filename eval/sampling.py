"""One case from start to end: its checked calls, its fresh inputs, and the statistics of its times."""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from eval.diagnosis import explain
from eval.entrant import Entrant
from eval.errors import Failure, Kind
from eval.judge import Call, Judge, Style
from eval.oracle import Input
from eval.suite import Case
from leaderboard import row

SEED_LIMIT = 1 << 20  # some problems add their seed to their data
RANKED_SAMPLES = 10  # the fewest that rank
MOST_SAMPLES = 100
ENOUGH_S = 2.0  # past RANKED_SAMPLES, sampling ends at this time,
ENOUGH_ERROR = 0.002  # or at this standard error of the mean


def fresh_seeds(run_seed: int, case: Case) -> Iterator[int]:
    """Distinct seeds that depend only on the run's seed and the case's spec, so that one case can be replayed."""
    rng = random.Random(f"{run_seed} {sorted(case.spec.items())}")
    used = {case.spec.get("seed")}
    while len(used) < SEED_LIMIT:
        if (seed := rng.randrange(SEED_LIMIT)) not in used:
            used.add(seed)
            yield seed


@dataclass
class Result:
    """What one entrant has shown on one case."""

    case: Case
    failure: Failure | None = None
    note: str = ""  # what the problem's check said of a result that it passed
    error: float | None = None
    strict_ok: bool = True
    fresh_inputs: int = 0
    times_us: list[float] = field(default_factory=list)
    hosts_us: list[float] = field(default_factory=list)
    plain_host_us: float = 0
    floors_us: list[float] = field(default_factory=list)
    work: list[tuple[int, int]] = field(default_factory=list)

    @property
    def contest_ok(self) -> bool:
        """Whether it has failed nothing but our stricter rule."""
        return self.failure is None or self.failure.kind == Kind.STRICT

    def call(self, judge: Judge, entrant: Entrant, given: Input, style: Style, trace: str = "") -> Call | None:
        """Make a call and record it. None if the case has failed, now or before."""
        if not self.contest_ok:
            return None
        try:
            # A profiler slows the host down by an unknown amount.
            call = judge.call(entrant, given, style, float("inf") if trace else self.plain_host_us, trace)
        except Failure as failure:
            self.failure = Failure(failure.kind, failure.detail)  # its traceback would keep the input in memory
            return None
        verdict = call.verdict
        self.strict_ok &= verdict.strict_ok
        if verdict.error is not None:
            self.error = max(self.error or 0, verdict.error)
        if verdict.ok:
            self.note = verdict.message
        elif not (verdict.contest_ok and self.failure):
            cause = explain(judge, entrant, given, call, style)
            detail = f"{verdict.message:.2000} (input seed {given.seed})" + f"\n{cause}" * bool(cause)
            self.failure = Failure(Kind.STRICT if verdict.contest_ok else Kind.WRONG, detail)
        if style == "plain":
            self.plain_host_us = call.host_us
        elif style == "timed" and not trace:
            self.times_us.append(call.time_us)
            self.hosts_us.append(call.host_us)
            if given.work:
                self.work.append(given.work)
                self.floors_us.append(judge.roofline.floor_us(*given.work))
        return call if self.contest_ok else None

    def warm_up(self, judge: Judge, entrant: Entrant, given: Input) -> None:
        self.call(judge, entrant, given, "first")
        self.call(judge, entrant, given, "plain")

    def record(self) -> row.Case:
        """The case as a row holds it. Times of a wrong result are left out."""
        message = str(self.failure or self.note)
        case = row.Case(
            name=self.case.name, spec=self.case.spec, passed=not self.failure, message=message, error=self.error
        )
        if self.times_us and self.contest_ok:
            case.samples, case.mean_us = len(self.times_us), statistics.fmean(self.times_us)
            case.std_us = statistics.stdev(self.times_us) if case.samples > 1 else None
            case.best_us, case.worst_us = min(self.times_us), max(self.times_us)
            # A call that waits for the device waits for the delay too, which the plain call does not have.
            case.host_us = min(statistics.median(self.hosts_us), self.plain_host_us)
            if self.work:
                moved_bytes, flops = map(statistics.fmean, zip(*self.work, strict=True))
                case.gb_per_s, case.tflop_per_s = moved_bytes / case.mean_us / 1e3, flops / case.mean_us / 1e6
                case.roofline_us = statistics.fmean(self.floors_us)
        return case


def published_input(judge: Judge, case: Case) -> Input:
    judge.progress.doing(f"{case.name}: generating the input")
    given = judge.oracle.generate(case, case.spec.get("seed", 0))
    judge.progress.doing(f"{case.name}: first call")
    return given


def check_case(judge: Judge, entrant: Entrant, case: Case, run_seed: int, inputs: int) -> Result:
    """Check the input of the case's own seed, then `inputs - 1` fresh ones."""
    result = Result(case)
    result.call(judge, entrant, published_input(judge, case), "first")
    seeds = fresh_seeds(run_seed, case)
    while result.fresh_inputs < inputs - 1 and not result.failure:
        result.fresh_inputs += 1
        judge.progress.doing(f"{case.name}: input {result.fresh_inputs + 1} of {inputs}")
        result.call(judge, entrant, judge.oracle.generate(case, next(seeds)), "first")
    return result


def time_case(judge: Judge, entrant: Entrant, case: Case, run_seed: int, samples: int | None) -> Result:
    """Warm up on the case's own seed, then time each sample on a fresh input. By default, as many as it takes."""
    result = Result(case)
    result.warm_up(judge, entrant, published_input(judge, case))
    seeds, began = fresh_seeds(run_seed, case), time.monotonic()
    while result.contest_ok and not _has_enough(result.times_us, samples, time.monotonic() - began):
        result.fresh_inputs += 1
        judge.progress.doing(f"{case.name}: sample {result.fresh_inputs}" + f" of {samples}" * bool(samples))
        result.call(judge, entrant, judge.oracle.generate(case, next(seeds)), "timed")
    return result


def _has_enough(times_us: list[float], samples: int | None, spent_s: float) -> bool:
    if samples or len(times_us) < RANKED_SAMPLES:
        return len(times_us) >= (samples or RANKED_SAMPLES)
    error = statistics.stdev(times_us) / len(times_us) ** 0.5 / statistics.fmean(times_us)
    return len(times_us) >= MOST_SAMPLES or spent_s > ENOUGH_S or error < ENOUGH_ERROR
