"""Send a bundle once, and follow its job to the end."""

import time
from dataclasses import dataclass
from typing import Any

from leaderboard.bundling.bundle import Bundle
from leaderboard.remote.client import Client, NoAnswer, Refused, Unreachable
from leaderboard.remote.outcome import Outcome
from leaderboard.remote.receipt import Receipt
from leaderboard.terminal import say

FINAL_STATUSES = ("succeeded", "failed", "timed_out", "hacked")
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 5.0
PATIENCE_S = 3600  # the server ends a job after 30 minutes, but it may queue first
FAILED_POLLS = 12  # in a row
UNSURE = "It was not sent again. Check `popcorn submissions list`; --again sends it regardless."


@dataclass
class Job:
    client: Client
    bundle: Bundle
    mode: str
    receipt: Receipt

    def run(self, wait_for_quota: bool) -> Outcome:
        """The receipt stays open: the caller closes it once the outcome is stored."""
        if self.receipt.is_open:
            say("This file was sent before and its outcome never arrived, so it is not sent again.", err=True)
        while not self.receipt.is_open:
            self.receipt.open()
            try:
                if self.mode == "profile":
                    return self._follow_events()
                self.receipt.accept(self.client.submit(*self._upload))
            except Refused as refusal:
                self.receipt.close()
                if refusal.wait_s is None:
                    raise
                if not wait_for_quota:
                    raise Refused(f"{refusal.message}\nNothing was submitted. --wait waits and then sends.") from None
                say(f"{refusal.message}\nWaiting {refusal.wait_s} s.", err=True)
                time.sleep(refusal.wait_s + FIRST_PAUSE_S)
            except NoAnswer as error:
                say(f"{error.message}\nLooking for the upload in your history.", err=True)
        return self._poll(self._find() if self.receipt.number is None else self.receipt.number)

    @property
    def _upload(self) -> tuple[str, str, str, str, str]:
        return self.bundle.leaderboard, self.bundle.gpu, self.mode, self.receipt.file_name, self.bundle.text

    def _follow_events(self) -> Outcome:
        start = time.monotonic()
        for kind, payload in self.client.events(*self._upload):
            if kind == "result":
                return Outcome.from_event(payload)
            say(f"Profiling ({time.monotonic() - start:.0f} s)", err=True)
        raise NoAnswer("the connection closed before the result")

    def _find(self) -> int:
        for attempt in range(3):
            time.sleep(attempt * 4 * FIRST_PAUSE_S)
            try:
                number = self.client.find_submission(self.bundle.leaderboard, self.receipt.file_name)
            except (Refused, NoAnswer):
                continue
            if number is not None:
                self.receipt.accept(number)
                return number
        raise NoAnswer(f"cannot tell whether the server received {self.receipt.file_name}. {UNSURE}")

    def _poll(self, number: int) -> Outcome:
        start, pause_s = time.monotonic(), FIRST_PAUSE_S
        failures = seen_done = 0
        shown, shown_at = "", start
        while failures < FAILED_POLLS and time.monotonic() - start < PATIENCE_S:
            try:
                reply = self.client.submission(number)
            except (NoAnswer, Refused) as error:
                if isinstance(error, Refused) and not isinstance(error, Unreachable) and error.wait_s is None:
                    raise Refused(f"cannot follow submission {number}: {error.message}\n{UNSURE}") from None
                failures, state = failures + 1, f"{error.message}; asking again"
            else:
                status = (reply.get("job") or {}).get("status")
                failures, seen_done = 0, seen_done + bool(reply.get("done"))
                # `done` turns true just before the last status is stored, and a profile's job has no status at all.
                if status in FINAL_STATUSES or seen_done > (5 if status else 0):
                    return Outcome.from_submission(number, reply)
                state = _progress(status, reply)
            if state != shown or time.monotonic() - shown_at > 30:
                shown, shown_at = state, time.monotonic()
                say(f"Submission {number}: {state} ({shown_at - start:.0f} s)", err=True)
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.5, LONGEST_PAUSE_S)
        raise NoAnswer(f"no outcome yet for submission {number}. The same command follows it without sending it again.")


def _progress(status: str | None, reply: dict[str, Any]) -> str:
    finished = len(reply.get("runs") or [])
    return f"{status or 'waiting'}, runs finished: {finished}" if finished else status or "waiting"
