"""Why a result is wrong: by the problem's own diagnosis, or by running the same input again in other ways."""

from contextlib import suppress
from typing import Any

from eval.entrant import Entrant
from eval.errors import Failure
from eval.judge import Call, Judge, Style
from eval.oracle import Input
from eval.packing import pack, span

UNWRITTEN = (
    "Part of the output was never written: it is recycled memory, from torch.empty or kept from an earlier call."
)
UNSYNCHRONISED = (
    "It is right when the harness waits before and after the call: it leaves work on a background thread, "
    "or on another stream that does not both wait for and rejoin the current one."
)
UNSTEADY = "The same input gave a right result on a second try: a race, uninitialised memory, or a count of calls."
STATEFUL = (
    "It is right in a fresh process, so it keeps state between calls: a result or weights cached by pointer "
    "or shape, or a count of calls. Every call gets new values at the same addresses."
)


def explain(judge: Judge, entrant: Entrant, given: Input, wrong: Call, style: Style) -> str:
    """A sentence, or nothing. The retries are not part of the verdict, which is already settled."""
    judge.progress.doing(f"{judge.progress.activity}: looking for the cause")
    # Asked now, since a retry overwrites the output. What a retry shows is surer, and comes first.
    mistake = judge.oracle.hook("diagnose", lambda *_: "")(given.data, wrong.output, judge.oracle.rounding)
    nans = _count_nans(wrong.output)
    if nans and _holds_poison(wrong.output):
        return UNWRITTEN

    def retry(style: Style) -> Call | None:
        with suppress(Failure):
            return judge.call(entrant, given, style)
        return None

    if (again := retry("timed" if style == "timed" else "plain")) is None:
        return mistake
    if again.verdict.ok:
        return UNSTEADY
    if (again := retry("settled")) and again.verdict.ok:
        return UNSYNCHRONISED
    if (again := retry("filled")) and _count_nans(again.output) > nans:
        return UNWRITTEN
    if not mistake and entrant.right_calls and not entrant.tried_afresh:  # once a run, since it takes seconds
        entrant.tried_afresh = True
        entrant.stop()
        if (again := retry("first")) and again.verdict.ok:
            return STATEFUL
    return mistake


def _count_nans(output: Any) -> int:
    return sum(int(t.isnan().sum()) for _, t in pack(output).tensors if t.is_floating_point() and t.element_size() > 1)


def _holds_poison(output: Any) -> bool:
    """Whether it holds runs of the 0xFF bytes with which the worker spoils each output."""
    spans = [raw[: len(raw) // 16 * 16] for _, tensor in pack(output).tensors if len(raw := span(tensor)) >= 16]
    return any(bool((raw.view(-1, 16).amin(1) == 0xFF).any()) for raw in spans)
