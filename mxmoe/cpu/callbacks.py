"""Numba functions that torch's thread pool calls: compiling them, and passing them a named tuple of arguments."""

import hashlib
import struct
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import cfunc, types
from numba.extending import intrinsic, register_jitable

from mxmoe.cpu.isa import ISA

Arguments = TypeVar("Arguments", bound=tuple[float, ...])

_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

helper = register_jitable(_nrt=False, error_model="numpy")


def callback(function: Callable[[int, int, int], None]) -> Any:
    """Compile a function of (first index, end index, address of its arguments), or load it from Numba's cache."""
    # That cache notices edits to the function's own file alone, and tells functions apart by name.
    function.__qualname__ += f"_{ISA.name}_{_SOURCES.hexdigest()[:12]}"
    compiler = partial(cfunc, types.void(types.int64, types.int64, types.int64), error_model="numpy")
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # how Numba says that it has no folder to write to
        compiled = compiler()(function)
        warnings.warn(
            "every process compiles mxmoe's CPU kernel: set NUMBA_CACHE_DIR to a writable folder", stacklevel=1
        )
        return compiled


def passing(kind: type[Arguments]) -> tuple[Callable[..., bytes], Callable[[int], Arguments]]:
    """For a named tuple of ints and floats: a function that packs its fields, and one for Numba that loads them."""
    floats = [field is float for field in kind.__annotations__.values()]
    numba_kind = types.BaseTuple.from_types([types.float32 if is_float else types.int64 for is_float in floats], kind)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], context.get_value_type(numba_kind).as_pointer()), align=1)

    def declare(typing_context: Any, address: Any) -> Any:
        return numba_kind(types.int64), generate

    pack = struct.Struct("".join("f" if is_float else "q" for is_float in floats)).pack
    return pack, cast(Callable[[int], Arguments], intrinsic(declare))
