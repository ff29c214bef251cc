"""Time by stage, from a profiler's events: for one call in the harness, or for every Nth call in a running model."""

import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from mxmoe.stages import FUSED, STAGE_PREFIX, WATCHERS, counting_cycles

Event = dict[str, Any]


def stage_times(spans: Iterable[tuple[str, float, float]], **cycles: int) -> list[Event]:
    """One event for each stage among `spans`, the name, start and end in µs of kernels or marks.

    Kernels may overlap. `time_us` is what a stage adds after the earlier ones have ended, so the times add up;
    `busy_us` is how long it ran. A fused kernel's time is divided by its stages' `cycles`, if it counted them.
    """
    stages: dict[str, Event] = {}
    reached_us = -math.inf
    for name, start_us, end_us in sorted(spans, key=lambda span: span[1]):
        if name.startswith(STAGE_PREFIX):
            for stage, share in _shares(name.removeprefix(STAGE_PREFIX), cycles).items():
                event = stages.setdefault(stage, {"stage": stage, "time_us": 0.0, "busy_us": 0.0})
                event["time_us"] += share * max(0.0, end_us - max(start_us, reached_us))
                event["busy_us"] += share * (end_us - start_us)
            reached_us = max(reached_us, end_us)
    return list(stages.values())


def _shares(kernel: str, cycles: Mapping[str, int]) -> dict[str, float]:
    stages = FUSED.get(kernel, (kernel,))
    if kernel in FUSED and (total := sum(cycles.get(stage, 0) for stage in stages)):
        return {stage: cycles[stage] / total for stage in stages}
    return {"+".join(stages): 1.0}


@contextmanager
def profile_stages(sink: Callable[[Event], object] | str | os.PathLike[str], every: int = 100) -> Iterator[None]:
    """Within the block, time every `every`-th call of the layer, and give one event for each of its stages to `sink`.

    `sink` is a function, or a file to which events are appended as lines of JSON. A timed call waits for the device.
    Calls under another profiler or a CUDA graph's capture are counted but not timed, and replays are not seen.
    """
    if type(every) is not int or every < 1:
        raise ValueError(f"every must be a positive whole number, got {every!r}")
    calls, profiling = count(1), threading.Lock()

    def watch(forward: Callable[..., None], x: Tensor, *rest: Any) -> None:
        call = next(calls)
        if call % every or not _can_profile(x) or not profiling.acquire(blocking=False):
            return forward(x, *rest)
        try:
            for event in _profile(lambda: forward(x, *rest), x.device):
                emit({"call": call, "tokens": len(x), "device": str(x.device), **event})
        finally:
            profiling.release()

    with ExitStack() as stack:
        emit: Callable[[Event], object]
        if callable(sink):
            emit = sink
        else:
            file = stack.enter_context(open(sink, "a", encoding="utf-8", buffering=1))
            emit = lambda event: file.write(json.dumps(event) + "\n")  # noqa: E731
        WATCHERS.append(watch)
        stack.callback(WATCHERS.remove, watch)
        yield


def _can_profile(x: Tensor) -> bool:
    return not torch.autograd._profiler_enabled() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _profile(call: Callable[[], None], device: torch.device) -> list[Event]:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)  # earlier calls' kernels must not show up
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with counting_cycles(device) as cycles, torch.profiler.profile(activities=[activity], acc_events=True) as profiler:
        call()
        if on_gpu:
            torch.cuda.synchronize(device)
    spans = ((event.name, event.time_range.start, event.time_range.end) for event in profiler.events())
    return stage_times(spans, **cycles)
