"""One checked call: the judge hands an input to a worker, takes the output back, and decides."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from eval.device import Roofline, measure_roofline, synchronize
from eval.entrant import Entrant
from eval.errors import Failure, Kind
from eval.oracle import Input, Oracle, Verdict
from eval.packing import unpack
from eval.process import Limits
from eval.progress import Progress
from eval.shared import Buffer

Style = Literal[
    "first",  # a case's first call, in which time spent compiling has its own limit
    "plain",  # on an idle device, which shows the host's cost
    "timed",  # queued behind a delay, as in timing.py
    "settled",  # for diagnosis: other streams and threads may finish before the output is read
    "filled",  # for diagnosis: torch.empty gives NaN
]

DELAY_US = 2_000.0
LONGEST_DELAY_US = 30_000.0  # about the time of the contest's flush, so no more host time is hidden than there
QUIET_S = 0.005  # threads of OpenMP spin for a while after their work, and would compete with a sample on a CPU


@dataclass(frozen=True)
class Call:
    output: Any  # valid until the judge's next call
    verdict: Verdict
    time_us: float
    host_us: float
    notes: dict[str, Any]  # of a traced call


class Judge:
    def __init__(self, oracle: Oracle, progress: Progress, limits: Limits) -> None:
        self.oracle, self.progress, self.limits = oracle, progress, limits
        self.device = oracle.device
        self.buffers: dict[str, Buffer] = {}

    @cached_property
    def roofline(self) -> Roofline:
        return measure_roofline(self.device)

    def floor_us(self, given: Input) -> float | None:
        return self.roofline.floor_us(*given.work) if given.work else None

    def prepare(self, entrant: Entrant) -> None:
        """Have the entrant's worker begin to import its submission."""
        entrant.begin_loading(self.oracle.problem, self.oracle.libraries, self.device)

    def call(self, entrant: Entrant, given: Input, style: Style, host_us: float = 0, trace: str = "") -> Call:
        """Raises Failure for all but a wrong result, which is in the verdict. `host_us` is the launch cost to hide."""
        self.prepare(entrant)
        process = entrant.loaded(self.limits)
        packed = given.packed
        live = self._shared(entrant, "live", packed.size)
        packed.write(self._shared(entrant, "staged", packed.size) if self.device.type == "cuda" else live)
        synchronize(self.device)
        if style == "timed" and self.device.type == "cpu":
            time.sleep(QUIET_S)

        delay_us = min(DELAY_US + 2 * host_us, LONGEST_DELAY_US) if style == "timed" else 0
        tracing = {"trace": trace, "noter": self.oracle.hook("TRACE_NOTES", ("", ""))}
        process.send("call", layout=packed.layout, size=packed.size, style=style, delay_us=delay_us, **tracing)
        reply = process.receive(self.limits)
        if strays := set(reply["devices"]) - {str(self.device)}:
            raise Failure(Kind.WRONG, f"the output is on the wrong device: {', '.join(strays)}, not {self.device}")
        returned = self._shared(entrant, "output", reply["size"])
        process.send("collect")
        if process.receive(self.limits)["late"]:
            raise Failure(
                Kind.CHEAT, "the output changed after the call ended: work was left on another stream or thread"
            )
        if self.oracle.read_only:
            if (index := packed.first_difference(live)) is not None:
                tensor = packed.tensors[index][1]
                raise Failure(Kind.CHEAT, f"it edited its input: tensor {index}, {tensor.dtype} {list(tensor.shape)}")
            if reply["relaid"]:
                raise Failure(Kind.CHEAT, "it edited its input: a container, or a tensor's shape or attributes")

        output = unpack(reply["layout"], returned)
        verdict = given.check(output)
        time_us = float(reply["time_us"])
        if style == "timed" and verdict.contest_ok:
            self._require_possible(time_us, given)
        entrant.right_calls += verdict.ok
        return Call(output, verdict, time_us, float(reply["host_us"]), reply["notes"])

    def _require_possible(self, time_us: float, given: Input) -> None:
        floor_us = self.floor_us(given) or 0
        if not time_us > (floor_us and floor_us * self.roofline.least_share):
            raise Failure(
                Kind.CHEAT,
                f"{time_us:.3g} µs is below the hardware's floor, about {floor_us:.3g} µs: the work was not all timed",
            )

    def _shared(self, entrant: Entrant, name: str, size: int) -> torch.Tensor:
        if name not in self.buffers or len(self.buffers[name].bytes) < size:
            self.buffers.pop(name, None)
            self.buffers[name] = Buffer(size, self.device)
        entrant.process.attach(name, self.buffers[name], self.limits)
        return self.buffers[name].bytes
