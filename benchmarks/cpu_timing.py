"""What the CPU benchmarks share: timing in turns, one-token routing that defeats the cache, and a plain memory read."""

import struct
import time
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from numba import cfunc, int64, void
from torch import Tensor

from mxmoe.cpu.isa import ISA
from mxmoe.cpu.memory import array_at
from mxmoe.cpu.threads import parallel_for
from mxmoe.cpu.vector import I32, Value, emitted, loop

Calls = Sequence[Callable[[], object]]
FLUSH_BYTES = 1 << 28
READ_BYTES = 256  # from each half of a thread's share at a time


def best_times_s(contenders: dict[str, Calls], seconds: float, least_rounds: int = 3) -> dict[str, float]:
    """Contenders take turns at making all their calls. For each, the time per call in its best turn.

    Other memory is read before each turn, or the L3 cache would hand one contender's weights on to the next.
    """
    flush = plain_read(torch.ones(FLUSH_BYTES, dtype=torch.uint8))
    best = dict.fromkeys(contenders, float("inf"))
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < least_rounds or time.perf_counter() < deadline:
        for name, calls in contenders.items():
            flush()
            start = time.perf_counter()
            for call in calls:
                call()
            best[name] = min(best[name], (time.perf_counter() - start) / len(calls))
        rounds += 1
    return best


def disjoint_ids(experts: int, slots: int) -> list[Tensor]:
    """Routing [1, k] for a series of single tokens that reads no expert twice."""
    order = torch.randperm(experts, generator=torch.Generator().manual_seed(0))
    return list(order[: experts // slots * slots].view(-1, 1, slots).int())


def expert_bytes(hidden: int, width: int) -> int:
    return 3 * hidden * width * 17 // 32


@emitted
def _read(start: Value, steps: Value, sink: Value) -> None:
    with loop(steps) as step:
        offsets = range(0, READ_BYTES, 4 * ISA.lanes)
        halves = start + step * READ_BYTES, start + (steps + step) * READ_BYTES
        sink.store(reduce(or_, [(half + offset).load(I32, ISA.lanes) for half in halves for offset in offsets]))


def _read_share(first: int, end: int, arguments: int) -> None:
    addresses = array_at(arguments, int64)
    _read(addresses[0] + first * 2 * READ_BYTES, end - first, addresses[1] + (first & -64))


_READ_SHARE: Any = cfunc(void(int64, int64, int64))(_read_share)


def plain_read(tensor: Tensor) -> Callable[[], None]:
    """Load every byte on all threads, in the fastest pattern that we found: two sequential reads a thread."""
    steps = tensor.nbytes // (2 * READ_BYTES)
    sinks = torch.empty(steps + 64, dtype=torch.uint8)  # each thread stores to one line, so that the loads are kept
    return lambda: parallel_for(steps, 1, _READ_SHARE.address, struct.pack("2q", tensor.data_ptr(), sinks.data_ptr()))


def describe_machine() -> str:
    return f"{get_host_cpu_name()} CPU, {ISA.name} kernel, torch {torch.__version__}"
