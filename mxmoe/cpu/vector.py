"""Explicit vector code for Numba.

A function marked `@emitted` runs at compile time. Its arguments are `Value`s, whose operators append LLVM instructions
to the Numba function that calls it. LLVM splits a vector of any length into the registers of the machine at hand.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        instruction = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        return self.wrap(instruction(self.ir, self.like(other).ir))

    return apply


@dataclass(frozen=True)
class Value:
    """A scalar or a vector of signed integers or fp32. An address is an int64."""

    builder: ir.IRBuilder
    ir: ir.Value

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")

    def __divmod__(self, other: Value) -> tuple[Value, Value]:
        return self.wrap(self.builder.udiv(self.ir, other.ir)), self.wrap(self.builder.urem(self.ir, other.ir))

    def __lt__(self, other: Value | float) -> Value:
        compare = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return self.wrap(compare("<", self.ir, self.like(other).ir))

    def __gt__(self, other: Value | float) -> Value:
        return self.like(other) < self

    @property
    def lanes(self) -> int:
        return getattr(self.ir.type, "count", 1)

    @property
    def element(self) -> ir.Type:
        return getattr(self.ir.type, "element", self.ir.type)

    def wrap(self, value: ir.Value) -> Value:
        return Value(self.builder, value)

    def constant(self, element: ir.Type, values: Sequence[float]) -> Value:
        return self.wrap(ir.Constant(vector(element, len(values)), list(values) if len(values) > 1 else values[0]))

    def like(self, other: Value | float) -> Value:
        """A number or a scalar, repeated to this value's length."""
        if not isinstance(other, Value):
            return self.constant(self.element, [other] * self.lanes)
        return other if other.lanes == self.lanes else other.repeat(self.lanes)

    def repeat(self, lanes: int) -> Value:
        single = self.builder.bitcast(self.ir, ir.VectorType(self.element, 1))
        return self.wrap(single).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """The given lanes of this vector followed by `second`."""
        return self.wrap(self.builder.shuffle_vector(self.ir, (second or self).ir, self.constant(I32, lanes).ir))

    def view(self, element: ir.Type) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return self.wrap(self.builder.bitcast(self.ir, vector(element, lanes)))

    def to(self, element: ir.Type) -> Value:
        """Integers as fp32, or at another width."""
        convert = "sitofp" if element == F32 else "sext" if _bits(element) > _bits(self.element) else "trunc"
        return self.wrap(getattr(self.builder, convert)(self.ir, vector(element, self.lanes)))

    def equals(self, number: int) -> Value:
        return self.wrap(self.builder.icmp_signed("==", self.ir, self.like(number).ir))

    def where(self, condition: Value, otherwise: Value | float) -> Value:
        return self.wrap(self.builder.select(condition.ir, self.ir, self.like(otherwise).ir))

    def at_most(self, bound: Value | float) -> Value:
        """A NaN stays, here and in `at_least`."""
        return self.like(bound).where(self > bound, self)

    def at_least(self, bound: Value | float) -> Value:
        return self.like(bound).where(self < bound, self)

    def multiply_add(self, factor: Value | float, addend: Value | float) -> Value:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.ir.type, self.like(factor), self.like(addend))

    def reduce(self, operation: str) -> Value:
        """The "add" or "smax" of int32 lanes."""
        return self.call(f"llvm.vector.reduce.{operation}.v{self.lanes}i32", I32)

    def call(self, name: str, result: ir.Type, *others: Value) -> Value:
        """An LLVM intrinsic, with this value as its first argument."""
        arguments = [value.ir for value in (self, *others)]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.wrap(self.builder.call(function, arguments))

    def assemble(self, instruction: str, *others: Value) -> None:
        """One instruction that may touch any memory. $0 is a register with this value, and $1 one with the next."""
        binding.initialize_native_asmparser()
        arguments = [value.ir for value in (self, *others)] if "$0" in instruction else []
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        self.builder.asm(signature, instruction, "r," * len(arguments) + "~{memory}", arguments, side_effect=True)

    def allocate(self, size: int) -> Value:
        """The address of `size` bytes of the stack, on a cache line."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(I8, size))
        memory.align = 64
        return self.wrap(self.builder.ptrtoint(memory, I64))

    def pointer(self, target: ir.Type, offset: int = 0) -> ir.Value:
        """In a hot loop, pass a constant `offset` here: added to the address, LLVM may spend a register on each sum."""
        start = self.builder.inttoptr(self.ir, I8.as_pointer())
        return self.builder.bitcast(self.builder.gep(start, [I64(offset)]), target.as_pointer())

    def load(self, element: ir.Type, lanes: int = 1, offset: int = 0) -> Value:
        return self.wrap(self.builder.load(self.pointer(vector(element, lanes), offset), align=1))

    def store(self, value: Value, offset: int = 0) -> None:
        self.builder.store(value.ir, self.pointer(value.ir.type, offset), align=1)

    def prefetch(self, offset: int = 0) -> None:
        read, keep, data = (self.constant(I32, [flag]) for flag in (0, 3, 1))
        self.wrap(self.pointer(I8, offset)).call("llvm.prefetch.p0", ir.VoidType(), read, keep, data)


def _bits(element: ir.Type) -> int:
    return 32 if element == F32 else element.width


@contextmanager
def loop(count: Value) -> Iterator[Value]:
    """Repeat the block's instructions at run time, for each index below `count`."""
    with cgutils.for_range(count.builder, count.ir) as state:
        yield count.wrap(state.index)


def when(condition: Value) -> AbstractContextManager[Any]:
    """Run the block's instructions only if `condition` holds at run time."""
    return condition.builder.if_then(condition.ir)


def branch(condition: Value) -> Iterator[bool]:
    """Yields True, then False: a `for` body emits each side of a run-time branch, knowing which one it is in."""
    with condition.builder.if_else(condition.ir) as sides:
        for taken, side in zip((True, False), sides, strict=True):
            with side:
                yield taken


def emitted(emit: Callable[..., Value | None]) -> Any:
    """Make `emit` callable from Numba. A named tuple arrives with `Value`s for fields; a result must be an int64."""
    returns = inspect.signature(emit).return_annotation not in (None, "None")

    def unpack(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
        if not hasattr(kind, "types"):
            return Value(builder, value)
        fields = [unpack(builder, field, builder.extract_value(value, index)) for index, field in enumerate(kind)]
        return kind.instance_class(*fields) if hasattr(kind, "fields") else fields

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        result = emit(*unpack(builder, signature.args[0], values[0]))
        return context.get_dummy_value() if result is None else result.ir

    def declare(typing_context: Any, *arguments: Any) -> Any:
        return (types.int64 if returns else types.none)(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(declare)
