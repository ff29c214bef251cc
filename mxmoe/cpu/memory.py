"""Raw memory for Numba code. Addresses compile faster than arrays, and pass through a C callback."""

from collections.abc import Callable
from typing import Any, cast

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mxmoe.cpu.job import each_record
from mxmoe.cpu.vector import I8, I64, Value, emitted


def _declare_array(typing_context: Any, address: Any, element: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(element.instance_type)(types.int64, element), generate


array_at = cast(Callable[[int, Any], Any], intrinsic(_declare_array))  # a pointer, indexed like an array of that type


@emitted
def clear(address: Value, size: Value) -> None:
    cgutils.memset(address.builder, address.pointer(I8), size.ir, 0)


@emitted
def copy_record(job: Any, source: Value, target: Value) -> None:
    for kind in each_record(job):
        target.store(source.load(I64, kind.value // 8))


@emitted
def fetch_add(address: Value, amount: Value) -> Value:
    return address.wrap(address.builder.atomic_rmw("add", address.pointer(I64), amount.ir, "monotonic"))
