"""The device in use: its name, its memory, and its measured roofline."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
import torch

from eval.errors import ConfigError

LIBRARIES = ("triton", "triton-rocm", "pytorch-triton-rocm", "numba", "amd-aiter", "mxmoe")


def choose_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", (name or ("cuda" if gpus else "cpu")).lower())
    if not match:
        raise ConfigError(f"--device must be cpu, cuda or cuda:N (on ROCm too), not {name!r}")
    if match[0] == "cpu":
        return torch.device("cpu")
    if (index := int(match[1] or 0)) >= gpus:
        raise ConfigError(f"--device {name}: torch {torch.__version__} sees {gpus} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    """On a CPU the number of threads is part of the name, since times with different numbers do not compete."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: *(.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    threads = torch.get_num_threads()
    return f"{model[1].strip() if model else platform.machine()}, {threads} thread{'s' * (threads > 1)}"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": torch.__version__}
    found |= {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return {name: str(version) for name, version in found.items()}


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    available = psutil.virtual_memory().available
    return min(available, int(limit)) if limit.isdigit() else available


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass(frozen=True)
class Roofline:
    gb_per_s: float  # of reads
    tflop_per_s: float  # in the narrowest type that the device multiplies
    least_share: float  # a time below this share of the floor cannot be real

    def floor_us(self, moved_bytes: int, flops: int) -> float:
        return max(moved_bytes / self.gb_per_s / 1e3, flops / self.tflop_per_s / 1e6)


def measure_roofline(device: torch.device) -> Roofline:
    on_gpu = device.type == "cuda"
    words = torch.ones((1 << 30 if on_gpu else 1 << 28) // 4, device=device)
    gb_per_s = words.nbytes / _best_s(words.sum, device) / 1e9
    del words
    size = 8192 if on_gpu else 512
    product, narrower = _product(size, device)
    tflop_per_s = narrower * 2 * size**3 / _best_s(product, device) / 1e12
    # A CPU's caches may hold the whole input, and a submission may use more threads than torch does.
    return Roofline(
        gb_per_s, tflop_per_s, 0.6 if on_gpu else 0.05 * torch.get_num_threads() / (psutil.cpu_count() or 1)
    )


def _product(size: int, device: torch.device) -> tuple[Callable[[], object], int]:
    """A square matrix product that torch can run, and how many times faster the device's narrowest type is."""
    a = torch.randn(size, size, device=device)
    if device.type == "cpu":
        return lambda: a @ a, 4  # int8
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or (major, minor) < (8, 9):
        a = a.half()
        return lambda: a @ a, 4 if torch.version.hip and (major, minor) >= (9, 5) else 2  # fp4; fp8 or int8
    a, one = a.to(torch.float8_e4m3fn), torch.ones((), device=device)
    return lambda: torch._scaled_mm(a, a.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True), 1 + (major >= 10)


def _best_s(work: Callable[[], object], device: torch.device) -> float:
    # A GPU needs several launches to hide their cost. A CPU needs many short tries, for one that nothing interrupts.
    repeats, tries = (8, 5) if device.type == "cuda" else (1, 20)
    times = []
    for _ in range(tries):
        synchronize(device)
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize(device)
        times.append((time.perf_counter() - began) / repeats)
    return min(times)
