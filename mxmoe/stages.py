"""What the layer offers to profilers: marks on its stages, cycle counts, and a place to watch its calls from."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

STAGE_PREFIX = "mxmoe_"  # GPU kernels are named like the marks

# While this is not empty, its last entry is called in place of a backend, with the backend as its first argument.
WATCHERS: list[Callable[..., None]] = []

# Kernels that do the work of several stages. While `CYCLES` is set, Hopper's add to its entry for each.
FUSED = {"prepare": ("sort", "quantise"), "experts": ("gate_up", "down", "combine")}
COUNTED = [name for stages in FUSED.values() for name in stages]
CYCLES: ContextVar[Tensor | None] = ContextVar("cycles", default=None)

_UNMARKED = nullcontext()


def stage(name: str) -> AbstractContextManager[Any]:
    """Mark host code as a stage. It does nothing unless a torch profiler is running."""
    return torch.profiler.record_function(STAGE_PREFIX + name) if torch.autograd._profiler_enabled() else _UNMARKED


@contextmanager
def counting_cycles(device: torch.device) -> Iterator[dict[str, int]]:
    """After the block, what it yields has the cycles that fused kernels' blocks spent on each stage."""
    counted: dict[str, int] = {}
    cycles = torch.zeros(len(COUNTED), dtype=torch.int64, device=device)
    token = CYCLES.set(cycles)
    try:
        yield counted
    finally:
        CYCLES.reset(token)
    counted.update(zip(COUNTED, cycles.tolist(), strict=True))
