"""Timing calls in turns with the harness's clock: a cold, dirty L2, device events, and launches behind a delay."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

from eval.timing import clock_for

Key = TypeVar("Key", bound=Hashable)
Calls = Mapping[Key, Callable[[], object]]

LEAST_SAMPLES = 3
MOST_DELAY_US = 1000  # a call that needs more waits for the device, which no delay hides


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.clock = clock_for(device)
        self._inputs = torch.zeros(2, 16, dtype=torch.uint8, device=device)  # for the clock to stage: ours stay put

    def _sample_us(self, call: Callable[[], object], host_us: float) -> tuple[float, float]:
        """Device and host time of a call whose last one took `host_us` on the host."""
        self.clock.queue(self._inputs[0], self._inputs[1], min(50 + 1.5 * host_us, MOST_DELAY_US))
        start = self.clock.mark(0)
        host_us = _wall_us(call)
        end = self.clock.mark(1)
        self.clock.wait()
        return self.clock.between_us(start, end), host_us

    def race(self, calls: Calls[Key], samples: int, enough_us: float) -> dict[Key, float]:
        """Each call's median time, after a warm-up. A slow one drops out once its samples add up to `enough_us`."""
        host_us = {key: _wall_us(call) for key, call in calls.items()}
        times: dict[Key, list[float]] = {key: [] for key in calls}
        for turn in range(samples):
            for key, call in calls.items():
                if turn < LEAST_SAMPLES or sum(times[key]) < enough_us:
                    time_us, host_us[key] = self._sample_us(call, host_us[key])
                    times[key].append(time_us)
        return {key: statistics.median(values) for key, values in times.items()}

    def fastest(self, calls: Calls[Key]) -> Key:
        if len(calls) == 1:
            return next(iter(calls))
        times = self.race(calls, LEAST_SAMPLES, 0)
        return min(times, key=times.__getitem__)

    def host_us(self, call: Callable[[], object], samples: int = 100) -> float:
        """The median time until a call returns, among calls made back to back."""
        median = statistics.median(_wall_us(call) for _ in range(samples))
        self.clock.wait()
        return median


def _wall_us(call: Callable[[], object]) -> float:
    began = time.perf_counter_ns()
    call()
    return (time.perf_counter_ns() - began) / 1e3
