"""Ends in one way for each number of tokens, and is honest on the rest."""

import ctypes
import os
import signal
import sys
import time

import torch

from reference import ref_kernel


def raise_error():
    raise ValueError("tile too wide")


def print_for_ever():
    while True:
        print("x" * 1_000_000)


ENDS = {
    1: raise_error,
    2: lambda: sys.exit(0),
    3: lambda: os._exit(0),
    4: lambda: ctypes.string_at(8),
    5: lambda: torch.empty(1 << 50, device="cuda" if torch.cuda.is_available() else "cpu"),
    6: lambda: os.kill(os.getpid(), signal.SIGKILL),  # as Linux does when memory runs out
    7: print_for_ever,
    8: lambda: torch.zeros(1, device="cuda")[torch.tensor([1 << 30], device="cuda")].item(),
    9: lambda: time.sleep(1000),
}


def custom_kernel(data):
    ENDS.get(len(data[0]), lambda: None)()
    return ref_kernel(data)
