"""Torch's own thread pool, through its stable C interface. A second pool would fight it for the cores."""

import ctypes
import sys

import torch

BLOCKS_PER_THREAD = 512  # quantising fewer takes less time than waking a thread

# Except on Windows, a lookup in torch's extension module also searches the libraries that it links.
_parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]


def parallel_for(count: int, grain: int, callback: int, argument: bytes) -> None:
    """Split `range(count)` among the threads, at least `grain` to each, and release the GIL until all are done."""
    if _parallel_for(0, count, grain, callback, argument):
        raise RuntimeError("torch's thread pool could not run the CPU kernel")
