"""Timing one call, inside the worker.

On a GPU the worker queues, in this order:

    delay | inputs arrive | 512 MB write | START | the call | END | glimpse of the output

The delay lets the host queue the call's launches ahead, as the contest's 62.5 GiB flush does, and the write leaves L2
cold. Until they arrive the inputs are zero, so work on another stream that does not wait for START computes rubbish.
The glimpse is compared later with the finished output, which shows work that END did not wait for.
"""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns, sleep
from typing import Any

import torch
from torch import Tensor

from eval.packing import Packed, pack, same_bytes, span

FLUSH_BYTES = 512 << 20
CYCLES_PER_US = 2000  # near enough for a delay
GLIMPSE_BYTES = 1 << 16
GLIMPSE_US = 20  # a glimpse that took longer than this may have let another thread finish the work
SETTLE_S = 0.5


@dataclass(frozen=True)
class Timed:
    output: Packed
    time_us: float
    host_us: float
    glimpse: list[Tensor]

    def changed_since(self) -> bool:
        return not all(map(same_bytes, self.glimpse, _glimpse(self.output)))


def _glimpse(output: Packed) -> list[Tensor]:
    spans = (span(tensor) for _, tensor in output.tensors)
    return [raw[:: len(raw) // GLIMPSE_BYTES | 1].clone() for raw in spans]


class WallClock:
    def wait(self) -> None:
        """Return when the device is idle."""

    def queue(self, live: Tensor, staged: Tensor, delay_us: float) -> None:
        """Get ready for a call that reads its inputs from `live`."""

    def mark(self, index: int) -> Any:
        return perf_counter_ns()

    def between_us(self, first: Any, second: Any) -> float:
        return (second - first) / 1e3

    def time(self, call: Callable[[], Any], settle: bool = False) -> Timed:
        """With `settle`, other streams and threads get time to finish before the output is looked at."""
        gc.disable()
        try:
            start = self.mark(0)
            began_ns = perf_counter_ns()
            result = call()
            host_ns = perf_counter_ns() - began_ns
            end = self.mark(1)
        finally:
            gc.enable()
        other_threads = threading.active_count() > 1
        if settle:
            sleep(SETTLE_S)
            self.wait()
        output = pack(result)
        glimpse = _glimpse(output)
        after = self.mark(2)
        self.wait()
        time_us, extra_us = self.between_us(start, end), self.between_us(end, after)
        counted_us = extra_us if other_threads and extra_us > GLIMPSE_US else 0
        return Timed(output, time_us + counted_us, host_ns / 1e3, glimpse)


class DeviceClock(WallClock):
    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        self.device = device
        self.stream = torch.cuda.current_stream()
        self.events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        self.flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=device)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def queue(self, live: Tensor, staged: Tensor, delay_us: float) -> None:
        if delay_us:
            live.view(torch.int64).zero_()
            self.wait()
            torch.cuda._sleep(int(delay_us * CYCLES_PER_US))
        live.copy_(staged)
        self.flush.fill_(1)
        if not delay_us:
            self.wait()

    def mark(self, index: int) -> Any:
        self.events[index].record(self.stream)
        if index == 1:
            torch.cuda.set_stream(self.stream)  # the submission may have left another one current
        return self.events[index]

    def between_us(self, first: Any, second: Any) -> float:
        return first.elapsed_time(second) * 1e3


def clock_for(device: torch.device) -> WallClock:
    return DeviceClock(device) if device.type == "cuda" else WallClock()
