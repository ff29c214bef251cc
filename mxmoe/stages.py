"""What the layer offers to profilers: marks on its stages, and a place to watch its calls from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

STAGE_PREFIX = "mxmoe_"  # GPU kernels are named like the marks

# While this is not empty, its last entry is called in place of a backend, with the backend as its first argument.
WATCHERS: list[Callable[..., None]] = []

_UNMARKED = nullcontext()


def stage(name: str) -> AbstractContextManager[Any]:
    """Mark host code as a stage. It does nothing unless a torch profiler is running."""
    return torch.profiler.record_function(STAGE_PREFIX + name) if torch.autograd._profiler_enabled() else _UNMARKED
