"""The layer's stages, as a profiler sees them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_OFF = nullcontext()


def stage(name: str) -> AbstractContextManager[Any]:
    """Mark host code as a stage. It does nothing unless a torch profiler is running."""
    return torch.profiler.record_function(f"mxmoe_{name}") if torch.autograd._profiler_enabled() else _OFF
