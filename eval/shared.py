"""Memory that a judge shares with its workers: an anonymous file on a CPU, CUDA IPC on a GPU."""

import atexit
import mmap
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

GRAIN = 32 << 20  # from this size on, torch gives a tensor a CUDA allocation of its own, and IPC shares no more


@dataclass(frozen=True)
class Ticket:
    """What lets one worker map a buffer. On a CPU, the file's descriptor travels beside it."""

    size: int
    cuda: tuple[Any, ...] | None

    def redeem(self, descriptor: int | None) -> Tensor:
        if self.cuda:
            storage = torch.UntypedStorage._new_shared_cuda(*self.cuda)
            return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        assert descriptor is not None
        # Mapping every page now keeps page faults out of the timed calls.
        memory = mmap.mmap(descriptor, self.size, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        return torch.frombuffer(memory, dtype=torch.uint8)

    def cancel(self) -> None:
        """Release a dead worker's hold, without which torch would keep the memory for ever."""
        if self.cuda:
            torch.UntypedStorage._release_ipc_counter_cuda(*self.cuda[4:6])


@cache
def _tidy_up_at_exit() -> None:
    """NVIDIA's driver makes a file for a process's shared events, and leaves it behind."""

    @atexit.register
    def remove() -> None:
        for path in Path("/dev/shm").glob(f"cuda.shm.*.{os.getpid():x}.*"):
            with suppress(OSError):
                path.unlink()


class Buffer:
    """At least `size` bytes, at a fixed address."""

    def __init__(self, size: int, device: torch.device) -> None:
        size = max(1, -(-size // GRAIN)) * GRAIN
        self.file = None
        if device.type == "cuda":
            _tidy_up_at_exit()
            torch.cuda.empty_cache()  # or the buffer might be cut from a block that holds expected results
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
        else:  # neither kind of file has a name that could be left behind, or counts against a small /dev/shm
            linux = hasattr(os, "memfd_create")
            self.file = open(os.memfd_create("mxmoe"), "rb+") if linux else tempfile.TemporaryFile()  # noqa: SIM115
            self.file.truncate(size)
            self.bytes = Ticket(size, None).redeem(self.file.fileno())

    def ticket(self) -> Ticket:
        return Ticket(len(self.bytes), None if self.file else self.bytes.untyped_storage()._share_cuda_())

    def __del__(self) -> None:
        if self.file:
            self.file.close()
