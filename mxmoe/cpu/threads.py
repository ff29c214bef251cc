"""Torch's own thread pool, through its stable C interface. A second pool would fight it for the cores."""

import ctypes
import sys
from pathlib import Path

import torch

_LIBRARY = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}.get(sys.platform, "libtorch_cpu.so")
_parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]


def parallel_for(count: int, grain: int, callback: int, argument: bytes) -> None:
    """Split `range(count)` among the threads, at least `grain` to each, and release the GIL until all are done."""
    if _parallel_for(0, count, grain, callback, argument):
        raise RuntimeError("torch's thread pool could not run the CPU kernel")
