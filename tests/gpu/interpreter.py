"""Triton's interpreter truncates to bf16, multiplies bf16 by way of fp16, and has no bf16 atomics. This mends those."""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _widen(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _narrow(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def add_bf16(patch):
    builder = interpreter.InterpreterBuilder
    convert, decode, atomic = (
        interpreter._convert_float,
        interpreter._mxfp_value_handle_to_float32,
        builder.create_atomic_rmw,
    )

    def convert_bf16(values, source, target, rounding):
        own = {(tl.float32, tl.bfloat16): _narrow, (tl.bfloat16, tl.float32): _widen}.get((source, target))
        return own(values) if own else convert(values, source, target, rounding)

    def decode_bf16(handle):
        return _widen(handle.data) if handle.dtype == tl.bfloat16 else decode(handle)

    def atomic_bf16(self, operation, pointers, values, mask, *rest):
        """Row by row, since two rows may be one token's."""
        if values.dtype != tl.bfloat16:
            return atomic(self, operation, pointers, values, mask, *rest)
        for addresses, row, wanted in zip(pointers.data, values.data, mask.data, strict=True):
            old = interpreter._interpreter.load(addresses, wanted, np.zeros_like(row), row.dtype)
            interpreter._interpreter.store(addresses, _narrow(_widen(old) + _widen(row)), wanted)
        return values

    patch.setattr(interpreter, "_convert_float", convert_bf16)
    patch.setattr(interpreter, "_mxfp_value_handle_to_float32", decode_bf16)
    patch.setattr(builder, "create_atomic_rmw", atomic_bf16)
