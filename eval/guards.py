"""What a worker watches while it runs a submission: patched code, flags that are read, and compilers at work.

No verdict rests on the first. The judge checks results in a process that the submission never enters; a patch is
reported because it would corrupt the contest's own evaluator, and so that the failure names its cause.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from eval.entry import FLAG_PREFIX

COMPILERS = (
    "/triton/compiler/", "/triton/runtime/autotuner", "/triton/runtime/build", "/numba/core/", "/cpp_extension.py",
    "/_inductor/compile_fx", "/_dynamo/convert_frame", "/aiter/jit/core.py", "/cutlass_dsl/", "/helion/autotuner/",
    "/cupy/cuda/compiler", "/flydsl/compiler/", "/tilelang/engine/",
)  # fmt: skip
LOOK_EVERY_S = 0.1


class Patches:
    def __init__(self, submission: Path, libraries: Iterable[str]) -> None:
        self.submission, self.libraries = submission, set(libraries)
        self.bindings: list[tuple[str, Any, dict[str, Any]]] = []
        self.watch("the timer", time)
        self.watch("the timer", torch.cuda, ("Event", "synchronize", "_sleep", "set_stream"))
        self.watch("the timer", torch.cuda.Event)
        for module in [module for name, module in sys.modules.items() if name.startswith("eval.")]:
            self.watch_module("the harness and its timer", module)

    def watch(self, role: str, owner: Any, names: Iterable[str] | None = None) -> None:
        """Remember the functions, classes and numbers that `owner` holds now."""
        held = vars(owner)
        kept = {name: held[name] for name in names or held if callable(held[name]) or type(held[name]) is float}
        self.bindings.append((role, owner, kept))

    def watch_module(self, role: str, module: ModuleType) -> None:
        for owner in _namespaces(module):
            self.watch(role, owner)

    def rebound(self) -> str:
        """The first watched name that has changed, or nothing. Quick enough for every call."""
        for role, owner, kept in self.bindings:
            held = vars(owner)
            for name, value in kept.items():
                if held.get(name) is not value:
                    return f"it patched {role} ({owner.__name__}.{name})"
        return ""

    def planted(self) -> str:
        """The first function of the submission's own that sits in a library which the reference uses too."""
        for name, module in list(sys.modules.items()):
            # Private modules, such as torch._dynamo, keep a user's functions for honest reasons.
            if name.partition(".")[0] in self.libraries and "._" not in name and isinstance(module, ModuleType):
                for owner in _namespaces(module):
                    for key, value in list(vars(owner).items()):
                        if type(value) is FunctionType and self._is_own(value):
                            return f"it patched a library that it shares with the reference ({owner.__name__}.{key})"
        return ""

    def _is_own(self, function: FunctionType) -> bool:
        """Whether the submission or a plain module beside it defines `function`."""
        folder, _, name = function.__code__.co_filename.rpartition(os.sep)
        return folder == str(self.submission.parent) and name not in ("task.py", "reference.py")


def _namespaces(module: ModuleType) -> list[Any]:
    """The module, and the classes that it defines."""
    classes = (value for value in list(vars(module).values()) if issubclass(type(value), type))
    return [module, *(value for value in classes if vars(value).get("__module__") == module.__name__)]


def record_flag_reads() -> set[str]:
    """A set that from now on gains each SUBMISSION_* variable that is read, except by libraries copying them all."""
    read: set[str] = set()
    environ: Any = type(os.environ)
    plain_read = environ.__getitem__
    bystanders = {*sys.stdlib_module_names, "torch", "triton", "numba", "numpy"} - {"os", "collections"}

    def noting_read(self: Any, key: Any) -> Any:
        if isinstance(key, str) and key.startswith(FLAG_PREFIX):
            callers = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in _stack(sys._getframe(1)))
            if next((name for name in callers if name not in ("os", "collections")), "") not in bystanders:
                read.add(key)
        return plain_read(self, key)

    environ.__getitem__ = noting_read
    return read


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@contextmanager
def reporting_compilation(report: Callable[[bool], None]) -> Iterator[None]:
    """Call `report` whenever this thread enters or leaves a known compiler, or the import of an installed library."""
    watched, done = threading.get_ident(), threading.Event()

    def is_compiler(frame: FrameType) -> bool:
        path, function = frame.f_code.co_filename, frame.f_code.co_name
        if function == "<module>":
            return "-packages/" in path or "/aiter/" in path
        # aiter's JIT wrapper stays on the stack of every call, so only its build counts.
        return any(part in path for part in COMPILERS) and ("/aiter/" not in path or "build" in function)

    def look() -> None:
        report(was := False)
        while not done.wait(LOOK_EVERY_S):
            if (now := any(map(is_compiler, _stack(sys._current_frames().get(watched))))) != was:
                report(was := now)

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
