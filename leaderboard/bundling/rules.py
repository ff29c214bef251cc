"""What a KernelBot server refuses, checked here so that a slip costs none of the hourly quota."""

import importlib.util
import json
import subprocess
import sys
import zlib
from collections.abc import Iterable

from leaderboard.errors import BoardError
from leaderboard.imports import Module

REFUSED_LETTERS = "stream"
MAX_BYTES = 1_000_000
# AMD jobs travel compressed, in base64, with the problem's files, as a GitHub workflow input of about 64 KB.
LIKELY_MAX_COMPRESSED_BYTES = 36_000


def enforce(text: str, modules: Iterable[Module]) -> None:
    """Raise if the server would refuse `text`, naming each offending line where the user wrote it."""
    if (size := len(text.encode())) > MAX_BYTES:
        raise BoardError(f"the bundle has {size:,} bytes, and the server takes at most {MAX_BYTES:,}")
    offending = dict.fromkeys(line.strip() for line in text.split("\n") if REFUSED_LETTERS in line.lower())
    if not offending:
        return
    places = [
        f"{module.label}, line {number}: {line.strip()[:160]}"
        for module in modules
        for number, line in enumerate(module.text.split("\n"), start=1)
        if REFUSED_LETTERS in line.lower()
    ]
    listed = "\n  ".join((places or list(offending))[:20])
    raise BoardError(
        f'the server refuses any file with the letters "{REFUSED_LETTERS}", comments included:\n  {listed}'
    )


def size_warning(text: str) -> str | None:
    size = len(zlib.compress(text.encode()))
    if size <= LIKELY_MAX_COMPRESSED_BYTES:
        return None
    return f"the bundle compresses to {size:,} bytes, which may be too much for a runner that starts through GitHub"


def guard_objection(text: str) -> str | None:
    """Why KernelGuard, the server's cheat detector, would flag `text`. It needs the `kernelguard` package."""
    command = [sys.executable, "-m", "kernelguard", "--api-mode"]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    if done.returncode:
        raise BoardError(f"kernelguard failed: {done.stderr.decode(errors='replace')[-500:]}")
    verdict = json.loads(done.stdout.splitlines()[-1])
    if not verdict["should_filter"]:
        return None
    findings = (f"{match['pattern']} ({match['evidence']})" for match in verdict["matched_patterns"])
    return f"KernelGuard would flag this file: {'; '.join(findings)}"


def has_guard() -> bool:
    return importlib.util.find_spec("kernelguard") is not None
