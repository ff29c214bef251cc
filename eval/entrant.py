"""A submission with its flags, and the worker that runs it. A worker that dies is replaced. Needs no torch."""

import ast
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from eval.entry import FLAG_PREFIX
from eval.errors import ConfigError, Failure, SubmissionError
from eval.problem import Problem
from eval.process import Limits, Process
from eval.progress import Progress
from leaderboard.errors import BoardError
from leaderboard.sources import Sources, gather

if TYPE_CHECKING:
    import torch


def require_python(submission: Path) -> None:
    """Refuse a missing or unparsable file before any process starts."""
    try:
        ast.parse(submission.read_bytes(), str(submission))
    except OSError as error:
        raise ConfigError(f"cannot read the submission {submission}: {error.strerror}") from None
    except SyntaxError as error:
        text = f"\n    {error.text.strip():.200}" if error.text else ""
        raise SubmissionError(
            f"{submission}, line {error.lineno or 1}: {type(error).__name__}: {error.msg}{text}"
        ) from None
    except ValueError as error:
        raise SubmissionError(f"{submission} is not Python source: {error}") from None


def was_edited(submission: Path, sources: Sources) -> bool:
    """Whether the code is no longer what `sources` holds, so that a worker may have imported something else."""
    try:
        return gather(submission).hash != sources.hash
    except BoardError:
        return True


class Entrant:
    def __init__(self, submission: Path, flags: Mapping[str, str], progress: Progress) -> None:
        self.submission, self.flags, self.progress = submission.resolve(), flags, progress
        self.flags_read: set[str] = set()
        self.has_loaded = False
        self.tried_afresh = False
        self.earlier_busy_s = 0.0
        self._start()

    def _start(self) -> None:
        self.process = Process(self.flags, self.progress)
        self.process.flags_read = self.flags_read
        self.state = "started"
        self.right_calls = 0

    def begin_loading(self, problem: Problem, libraries: set[str], device: "torch.device") -> None:
        if self.process.stopped:
            self.earlier_busy_s = self.busy_s
            self._start()
        if self.state == "started":
            self.process.send("load", submission=self.submission, problem=problem, libraries=libraries, device=device)
            self.state = "loading"

    def loaded(self, limits: Limits) -> Process:
        """The worker, once it has imported the submission."""
        if self.state == "loading":
            try:
                self.process.receive(limits, compiling=True)
            except Failure as failure:
                self.process.stop()
                raise Failure(failure.kind, f"on import, {failure.detail}") from None
            self.state, self.has_loaded = "loaded", True
        return self.process

    @property
    def busy_s(self) -> float:
        """The time that the judge has waited for requests that were answered."""
        return self.earlier_busy_s + self.process.busy_s

    @property
    def unread_flags(self) -> list[str]:
        return sorted(flag for flag in {*os.environ, *self.flags} - self.flags_read if flag.startswith(FLAG_PREFIX))

    def stop(self) -> None:
        self.process.stop()
