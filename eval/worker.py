"""The process that runs a submission. It sees inputs, but never a seed, an expected result or a verdict.

Requests arrive pickled, as (method, arguments). Replies go back as JSON, which cannot run code in the judge.
"""

import faulthandler
import json
import os
import signal
import sys
import traceback
import warnings
from bdb import BdbQuit
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eval import ROOT
from eval.entry import load_kernel
from eval.errors import Failure, Kind, SubmissionError
from eval.guards import Patches, record_flag_reads, reporting_compilation
from eval.packing import Layout, NotPlain, pack, poison, unpack
from eval.problem import Problem, make_importable
from eval.shared import Ticket
from eval.timing import Timed, clock_for
from eval.trace import CALL_MARK

Reply = dict[str, Any]
Noter = tuple[str, str]  # the hook `TRACE_NOTES`
MESSAGE_CHARACTERS = 6000


class Server:
    def __init__(self, channel: Connection) -> None:
        self.channel = channel
        self.buffers: dict[str, Tensor] = {}
        self.last: Timed | None = None
        self.flags_read = record_flag_reads()

    def serve(self) -> None:
        while True:
            method, arguments = self.channel.recv()
            try:
                reply = getattr(self, method)(**arguments)
            except Failure as failure:
                reply = {"failure": failure.kind.name, "detail": failure.detail}
            except BaseException as error:
                reply = {"failure": Kind.CRASH.name, "detail": _describe(error), "intact": self._is_intact(error)}
            for output in (sys.__stdout__, sys.__stderr__):
                with suppress(ValueError, OSError, AttributeError):  # the submission may have closed it
                    output.flush()  # type: ignore[union-attr]
            self._send(reply | {"flags_read": sorted(self.flags_read)})

    def _send(self, message: Reply) -> None:
        self.channel.send_bytes(json.dumps(message).encode())

    def _is_intact(self, error: BaseException) -> bool:
        """Whether this process can take another case: a GPU fault, for one, spoils it for good."""
        with suppress(Exception):
            self.clock.wait()
            return not isinstance(error, MemoryError | torch.OutOfMemoryError)
        return False

    def load(self, submission: Path, problem: Problem, libraries: set[str], device: torch.device) -> Reply:
        self.clock = clock_for(device)
        self.patches = Patches(submission, libraries)
        make_importable(problem, lambda module: self.patches.watch_module("the reference or its checker", module))
        with reporting_compilation(lambda now: self._send({"compiling": now})):
            self.kernel = load_kernel(submission, problem)
        return {}

    def attach(self, name: str, ticket: Ticket) -> Reply:
        descriptor = None if ticket.cuda else recv_handle(self.channel)
        self.buffers.pop(name, None)
        self.buffers[name] = ticket.redeem(descriptor)
        if descriptor is not None:
            os.close(descriptor)
        return {}

    def call(self, layout: Layout, size: int, style: str, delay_us: float, trace: str, noter: Noter) -> Reply:
        """Run the submission once. The styles are described at `judge.Style`."""
        live = self.buffers["live"][:size]
        staged = self.buffers.get("staged", live)[:size]
        data = unpack(layout, live, staged)

        def run() -> Any:
            return self.kernel(data)

        def run_marked() -> Any:
            with torch.profiler.record_function(CALL_MARK):
                return run()

        notes: dict[str, Any] = {}
        with ExitStack() as stack:
            if style == "first":
                stack.enter_context(reporting_compilation(lambda now: self._send({"compiling": now})))
            if style == "filled":  # in this mode torch.empty gives NaN
                stack.callback(torch._C._set_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
                torch._C._set_deterministic_algorithms(True, warn_only=True)
            if trace:
                if noting := getattr(sys.modules.get(noter[0]), noter[1], None):
                    notes = stack.enter_context(noting(live.device))
                profiler = torch.profiler.profile(profile_memory=True)
                stack.callback(profiler.export_chrome_trace, trace)
                stack.enter_context(profiler)
            self.clock.queue(live, staged, delay_us)
            try:
                self.last = self.clock.time(run_marked if trace else run, settle=style == "settled")
            except NotPlain as error:
                raise Failure(Kind.WRONG, f"the output must be plain tensors, but holds {error}") from None
            finally:  # a patch explains more than the exception that it may have caused
                if patch := self.patches.rebound() or (style != "timed" and self.patches.planted()):
                    raise Failure(Kind.CHEAT, patch)
        output = self.last.output
        return {
            "layout": output.layout,
            "size": output.size,
            "devices": sorted({str(tensor.device) for _, tensor in output.tensors}),
            "time_us": self.last.time_us,
            "host_us": self.last.host_us,
            "relaid": _relaid(data, layout),
            "notes": notes,
        }

    def collect(self) -> Reply:
        """Hand over the last output, and spoil it, so that no later call finds a right answer in recycled memory."""
        assert self.last is not None
        last, self.last = self.last, None
        last.output.write(self.buffers["output"])
        late = last.changed_since()
        live = self.buffers["live"]
        with torch.inference_mode():
            for _, tensor in last.output.tensors:
                if not 0 <= tensor.data_ptr() - live.data_ptr() < len(live):
                    poison(tensor)
        self.clock.wait()
        return {"late": late}


def _relaid(data: Any, layout: Layout) -> bool:
    """Whether the call changed its input's containers, shapes or attributes. The judge looks at the bytes."""
    try:
        return json.dumps(pack(data).layout) != json.dumps(layout)
    except NotPlain:
        return True


def _describe(error: BaseException) -> str:
    """The cause in a line, and the traceback without the harness's own frames."""
    if isinstance(error, SubmissionError):
        return error.message
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if Path(frame.filename).parent != ROOT / "eval"]
    text = "".join(report.format()).rstrip()
    if len(text) > MESSAGE_CHARACTERS:
        text = f"{text[: MESSAGE_CHARACTERS // 2]}\n...\n{text[-MESSAGE_CHARACTERS // 2 :]}"
    if isinstance(error, SystemExit):
        cause = f"it called exit({error.code!r})"
    elif isinstance(error, BdbQuit):
        cause = "it reached a breakpoint, which needs --in-process"
    elif isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        cause = "it ran out of memory"
    elif isinstance(error, RuntimeError) and any(mark in str(error) for mark in ("CUDA error", "HIP error", "[CUDA]")):
        cause = "a GPU fault"
    else:
        cause = f"it raised {type(error).__name__}"
    return f"{cause}\n{text}"


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints a line whenever it starts and stops
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # each trace has a profiler of its own
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the judge asks where a call hangs
    with suppress(OSError):  # if memory runs out, Linux should kill this process and not the judge
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(EOFError, ConnectionError):
        Server(Connection(descriptor)).serve()
