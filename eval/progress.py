"""What a run is doing, on stderr: one changing line on a terminal, and a line now and then in a log."""

import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

REDRAW_S = 0.1
LOG_EVERY_S = 10


class Progress:
    def __init__(self) -> None:
        self.console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
        self.live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self.subject = self.activity = ""
        self.shown_at = time.monotonic()

    def doing(self, activity: str) -> None:
        self.activity = activity
        self._show(activity)

    def waiting(self, what: str, spent_s: float, limit_s: float) -> None:
        if spent_s >= 1:
            self._show(f"{self.activity}: {what}, {spent_s:.0f} s of at most {limit_s:g}")

    def say(self, line: str) -> None:
        self.console.print(line)
        self.shown_at = time.monotonic()

    def relay(self, printed: str) -> None:
        """Show what a submission printed, marked so that it cannot pass for the harness's own words."""
        if printed:
            self.say("\n".join(f"| {line}" for line in printed.replace("\x1b", "^[").splitlines()))

    def clear(self) -> None:
        self.live.stop()

    def _show(self, line: str) -> None:
        line = self.subject + line
        quiet_s = time.monotonic() - self.shown_at
        if not self.console.is_interactive:
            if quiet_s >= LOG_EVERY_S:
                self.say(line)
        elif quiet_s >= REDRAW_S:
            self.live.start()
            self.live.update(Text(line, no_wrap=True, overflow="ellipsis"), refresh=True)
            self.shown_at = time.monotonic()
