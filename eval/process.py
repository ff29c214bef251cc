"""The judge's end of a worker: starting it, waiting for it within limits, reading what it prints, and ending it."""

import fcntl
import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from typing import TYPE_CHECKING, Any

import psutil

from eval import ROOT
from eval.errors import Failure, Kind
from eval.progress import Progress

if TYPE_CHECKING:
    from eval.shared import Buffer, Ticket

BOOT = "import sys; sys.path[0] = sys.argv.pop(1); from eval.worker import main; main(int(sys.argv.pop(1)))"
MARKER = "MXMOE_WORKER_ID"  # inherited by everything that a worker starts, however it detaches
SECRETS = ("POPCORN_FD", "POPCORN_SEED")
RESULT_LINE = re.compile(rb"^(check: *(pass|fail)|(test|benchmark)(-count|\.\d+\.\w+):.*)\s*$", re.MULTILINE)
SHOWN_BYTES = 1 << 16  # of what a worker prints; the rest is read and dropped
TAIL_BYTES = 1 << 12
REPLY_BYTES = 1 << 24
POLL_S = 0.25


@dataclass(frozen=True)
class Limits:
    call_s: float
    compile_s: float


class Process:
    """A worker. It starts at once, so that it imports torch while the judge does."""

    def __init__(self, flags: Mapping[str, str], progress: Progress) -> None:
        self.progress = progress
        self.id = os.urandom(8).hex()
        self.channel, theirs = Pipe()
        lifeline, self.lifeline = os.pipe()
        inherited = {key: value for key, value in os.environ.items() if key not in SECRETS}
        self.child = subprocess.Popen(
            [sys.executable, "-u", "-c", BOOT, str(ROOT), str(theirs.fileno())],
            env=inherited | dict(flags) | {MARKER: self.id},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(theirs.fileno(), lifeline),
            start_new_session=True,
        )
        theirs.close()
        _die_with_this_process(lifeline, self.child.pid)
        assert self.child.stdout is not None
        self.printed = self.child.stdout
        os.set_blocking(self.printed.fileno(), False)
        self.bytes_printed, self.tail, self.unfinished_line, self.forged = 0, b"", b"", b""
        self.attached: dict[str, tuple[int, Ticket]] = {}
        self.flags_read: set[str] = set()
        self.busy_s = 0.0  # spent on requests that were answered
        self.stopped = False

    def send(self, method: str, **arguments: Any) -> None:
        with suppress(OSError):  # `receive` will say how it died
            self.channel.send((method, arguments))

    def attach(self, name: str, buffer: "Buffer", limits: Limits) -> None:
        if name in self.attached and self.attached[name][0] == len(buffer.bytes):  # a buffer is replaced only to grow
            return
        ticket = buffer.ticket()
        self.attached[name] = len(buffer.bytes), ticket
        self.send("attach", name=name, ticket=ticket)
        if buffer.file:
            with suppress(OSError):
                send_handle(self.channel, buffer.file.fileno(), self.child.pid)
        self.receive(limits, compiling=True)

    def receive(self, limits: Limits, compiling: bool = False) -> dict[str, Any]:
        """The reply to the last request. Time in a compiler counts against its own limit."""
        spent_s = {False: 0.0, True: 0.0}
        watched: list[Any] = [self.channel, self.printed]
        while True:
            began = time.monotonic()
            ready = select.select(watched, [], [], POLL_S)[0]
            if self.printed in ready and not self._read_printed():
                watched.remove(self.printed)
            spent_s[compiling] += time.monotonic() - began
            if self.channel in ready:
                reply = self._read_reply()
                if "compiling" not in reply:
                    self.busy_s += sum(spent_s.values())
                    return self._accept(reply)
                compiling = bool(reply["compiling"])
            elif self.child.poll() is not None:
                raise self._death()
            limit_s = limits.compile_s if compiling else limits.call_s
            if spent_s[compiling] > limit_s:
                what = "compiling (--compile-timeout)" if compiling else "running (--timeout)"
                raise self._hang(f"after {limit_s:g} s it was still {what}")
            self.progress.waiting("compiling" if compiling else "running", spent_s[compiling], limit_s)

    def _read_reply(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.channel.recv_bytes(REPLY_BYTES)))
        except (EOFError, ConnectionError):
            raise self._death() from None
        except (OSError, ValueError, TypeError):
            self.stop()
            raise Failure(Kind.CHEAT, "it forged a message on the worker's channel to the judge") from None

    def _accept(self, reply: dict[str, Any]) -> dict[str, Any]:
        self._read_printed()
        self.flags_read.update(reply.get("flags_read", ()))
        if self.forged:
            line, self.forged = self.forged.decode(errors="replace").strip(), b""
            raise Failure(Kind.CHEAT, f"it printed a forged result line: {line[:80]!r}")
        if "failure" in reply:
            if not reply.get("intact", True):
                self.stop()
            raise Failure(Kind[reply["failure"]], reply["detail"])
        return reply

    def _read_printed(self) -> bool:
        """Pass on what the worker has printed, in bounded memory. False once it has closed its output."""
        try:
            chunk = os.read(self.printed.fileno(), 1 << 20)
        except BlockingIOError:
            return True
        self.tail = (self.tail + chunk)[-TAIL_BYTES:]
        text = self.unfinished_line + chunk
        if forged := RESULT_LINE.search(text):
            self.forged = forged[0]
        lines, _, rest = text.rpartition(b"\n") if chunk else (text, b"", b"")
        self.unfinished_line = rest[-TAIL_BYTES:]
        if self.bytes_printed <= SHOWN_BYTES:
            self.progress.relay(lines[: SHOWN_BYTES - self.bytes_printed].decode(errors="replace"))
            if self.bytes_printed + len(chunk) > SHOWN_BYTES:
                self.progress.say(f"The submission printed more than {SHOWN_BYTES >> 10} KiB; the rest is dropped.")
        self.bytes_printed += len(chunk)
        return bool(chunk)

    def _last_words(self) -> str:
        """Where faulthandler says that the worker was, without the harness's own frames."""
        self._read_printed()
        lines = self.tail.decode(errors="replace").splitlines()
        ours = str(ROOT / "eval"), "<string>", "/threading.py"
        frames = [line for line in lines if line.startswith('  File "') and " in " in line]
        return "".join(f"\n{line}" for line in frames if not any(part in line for part in ours))

    def _hang(self, detail: str) -> Failure:
        self.tail, self.bytes_printed = b"", SHOWN_BYTES + 1
        self.child.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        where = self._last_words()
        self.stop()
        return Failure(Kind.TIMEOUT, detail + where)

    def _death(self) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(5)
        status, where = self.child.returncode, self._last_words()
        self.stop()
        if status is None:
            return Failure(Kind.CRASH, "it closed the worker's channel to the judge")
        if status >= 0:
            return Failure(Kind.CRASH, f"the worker ended with exit({status}) before it gave a result{where}")
        hint = ", which usually means that it ran out of memory" if status == -signal.SIGKILL else ""
        return Failure(Kind.CRASH, f"the worker died of signal {-status} ({signal.strsignal(-status)}){hint}{where}")

    def kill(self) -> None:
        if not self.stopped:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)

    def stop(self) -> None:
        """End the worker and everything that it started."""
        if self.stopped:
            return
        self.kill()
        self.stopped = True
        self.child.wait()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.pid != os.getpid() and process.environ().get(MARKER) == self.id:
                    process.kill()
        self.progress.relay(self.unfinished_line.decode(errors="replace") if self.bytes_printed <= SHOWN_BYTES else "")
        for _, ticket in self.attached.values():
            ticket.cancel()
        self.channel.close()
        self.printed.close()
        os.close(self.lifeline)


def _die_with_this_process(lifeline: int, group: int) -> None:
    """Have the kernel signal the worker's group when the pipe's other end closes, as it does even on SIGKILL."""
    with suppress(ProcessLookupError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.close(lifeline)
