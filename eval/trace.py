"""What one call did, read from torch's Chrome trace of it. On a CPU, its outermost operators count as its kernels."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

CALL_MARK = "custom_kernel"
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
DRIVER_CALLS = ("cuda_runtime", "cuda_driver")

Span = tuple[str, float, float]  # a name, and a start and an end in µs from the start of the call's first kernel


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: int
    time_us: float


@dataclass(frozen=True)
class Trace:
    spans: list[Span]  # in order of their start
    operators: dict[str, int]
    host_syncs: dict[str, int]
    peak_bytes: int  # of torch's allocations during the call

    @property
    def kernels(self) -> list[Kernel]:
        times = defaultdict(list)
        for name, start_us, end_us in self.spans:
            times[name].append(end_us - start_us)
        return sorted((Kernel(name, len(us), sum(us)) for name, us in times.items()), key=lambda k: -k.time_us)

    @property
    def gaps_us(self) -> list[float]:
        """The times between kernels in which none runs."""
        reached = accumulate((end_us for _, _, end_us in self.spans), max)
        return [span[1] - end_us for span, end_us in zip(self.spans[1:], reached, strict=False) if span[1] > end_us]


def read_trace(path: Path, on_gpu: bool) -> Trace:
    events = [event for event in json.loads(path.read_bytes())["traceEvents"] if "cat" in event and "ts" in event]
    events.sort(key=lambda event: (event["ts"], -event.get("dur", 0)))
    call = next(event for event in events if (event["cat"], event["name"]) == ("user_annotation", CALL_MARK))

    def is_inside(event: dict[str, Any]) -> bool:
        return event is not call and call["ts"] <= event["ts"] <= call["ts"] + call["dur"]

    inside = list(filter(is_inside, events))
    if on_gpu:  # the device runs later than the host asks, so the harness's own work is told apart by who launched it
        ours = {_launch(event) for event in events if event["cat"] in DRIVER_CALLS and not is_inside(event)}
        work = [event for event in events if event["cat"] in DEVICE_WORK and _launch(event) not in ours]
    else:
        work = _outermost([event for event in inside if event["cat"] in ("cpu_op", "user_annotation")])
    operators = Counter(event["name"] for event in inside if event["cat"] == "cpu_op")
    host_syncs = {"aten::item": operators["aten::item"]}
    if on_gpu:
        host_syncs["device-to-host copies"] = sum("DtoH" in event["name"] for event in work)
        host_syncs["waits"] = sum(e["cat"] in DRIVER_CALLS and "Synchronize" in e["name"] for e in inside)
    memory = [event["args"] for event in inside if event["name"] == "[memory]"]
    changes = [change["Bytes"] for change in memory if bool(change["Device Type"]) == on_gpu]
    spans = [(e["name"], e["ts"] - work[0]["ts"], e["ts"] - work[0]["ts"] + e["dur"]) for e in work]
    return Trace(spans, dict(operators), host_syncs, max(accumulate(changes, initial=0)))


def _launch(event: dict[str, Any]) -> int | None:
    return event.get("args", {}).get("correlation")


def _outermost(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = []
    reached: dict[Any, float] = defaultdict(lambda: -math.inf)
    for event in events:
        if event["ts"] >= reached[event["tid"]]:
            kept.append(event)
            reached[event["tid"]] = event["ts"] + event["dur"]
    return kept
