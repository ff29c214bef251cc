"""Launching a Triton or Gluon kernel at little host cost, and compiling it with no GPU."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class Kernel:
    """A jit function with its constants, which are its last parameters, and its compiler options.

    Triton's own launch inspects every argument on every call. This one compiles once, so each instance must always get
    tensors of the same dtypes, on one device and on 16-byte boundaries. No integer's value causes a compilation.
    """

    def __init__(self, function: Any, constants: dict[str, Any], **options: Any) -> None:
        self.function, self.options = function, options
        self.constants = {name: constants[name] for name in function.arg_names[-len(constants) :]}
        self._values = tuple(self.constants.values())
        self._compiled: Any = None

    def compile(self, arguments: tuple[Any, ...], target: Any = None) -> Any:
        """Compile for `target`, by default the current GPU."""
        types = [
            _POINTER_TYPES[value.dtype] if isinstance(value, Tensor) else "fp32" if isinstance(value, float) else "i32"
            for value in arguments
        ]
        signature = dict(zip(self.function.arg_names, types + ["constexpr"] * len(self.constants), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind[0] == "*"}
        source = triton.compiler.ASTSource
        if self.function.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as source  # type: ignore[no-redef]
        return triton.compile(source(self.function, signature, self.constants, aligned), target, self.options)

    def __call__(self, programs: int, arguments: tuple[Any, ...]) -> None:
        if self._compiled is None:
            if triton.knobs.runtime.interpret:
                self.function[(programs,)](*arguments, **self.constants)
                return
            self._compiled = self.compile(arguments)
        self._compiled[programs, 1, 1](*arguments, *self._values)


@triton.jit
def region(scratch: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A pointer to one of the regions that `carve` laid out."""
    return (scratch + start.to(tl.int64) * 256).to(tl.pointer_type(DTYPE))


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    arguments: tuple[Any, ...]
