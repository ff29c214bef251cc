"""What differs between instruction sets: the vector width, decoding a code, and the integer dot product.

Twice an E2M1 value is an integer in -12..12. x86 multiplies unsigned by signed bytes, so a code decodes to that integer
plus `WEIGHT_BIAS`, and each dot product starts from a correction that is stored with the activations.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from numba.core.registry import cpu_target

from mxmoe.cpu.vector import I8, I16, I32, Value, vector
from mxmoe.formats import MAGNITUDES

WEIGHT_BIAS = 12
_TABLE = [WEIGHT_BIAS + int(2 * sign * size) for sign in (1, -1) for size in MAGNITUDES]
_LOOKUPS = {64: "llvm.x86.avx512.pshuf.b.512", 32: "llvm.x86.avx2.pshuf.b", 16: "llvm.aarch64.neon.tbl1.v16i8"}


class Isa(NamedTuple):
    name: str
    features: frozenset[str]
    lanes: int  # int32 lanes of a register: each holds one output
    registers_at_once: int  # how many registers of outputs stay decoded at once; each takes 8 registers
    decode: Callable[[Value], Value]  # bytes in 0..15 to biased weights
    # To each int32 lane, add the products of its 4 weight bytes and 4 activation bytes, for up to 8 such pairs of
    # vectors. The integer says how many pairs can be summed in 16 bits.
    dot: Callable[[Value, Sequence[Value], Sequence[Value], int], Value]


def _decode_by_table(codes: Value) -> Value:
    return codes.constant(I8, _TABLE * (codes.lanes // 16)).call(_LOOKUPS[codes.lanes], codes.ir.type, codes)


def _decode_by_arithmetic(codes: Value) -> Value:
    index = codes & 7
    size = index + (index - 4).at_least(0) + index.like(2).where(index > 6, 0)
    bias = codes.like(WEIGHT_BIAS)
    return (bias - size).where(codes > 7, bias + size)


def _dot_vnni(total: Value, weights: Sequence[Value], activations: Sequence[Value], _: int) -> Value:
    for weight, activation in zip(weights, activations, strict=True):
        # Newer LLVMs declare the operands as bytes, and upgrade this form when they parse it.
        total = total.call("llvm.x86.avx512.vpdpbusd.512", total.ir.type, weight.view(I32), activation.view(I32))
    return total


def _dot_neon(total: Value, weights: Sequence[Value], activations: Sequence[Value], _: int) -> Value:
    for weight, activation in zip(weights, activations, strict=True):
        total = total.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.ir.type, weight, activation)
    return total


def _sums_in_16_bits(products: Sequence[Value], at_once: int) -> list[Value]:
    return [reduce(add, products[first : first + at_once]) for first in range(0, len(products), at_once)]


def _dot_avx2(total: Value, weights: Sequence[Value], activations: Sequence[Value], at_once: int) -> Value:
    pairs = zip(weights, activations, strict=True)
    products = [weight.call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), activation) for weight, activation in pairs]
    for part in _sums_in_16_bits(products, at_once):
        total += part.call("llvm.x86.avx2.pmadd.wd", total.ir.type, part.like(1))
    return total


def _dot_portable(total: Value, weights: Sequence[Value], activations: Sequence[Value], at_once: int) -> Value:
    products = [weight.to(I16) * activation.to(I16) for weight, activation in zip(weights, activations, strict=True)]
    for part in _sums_in_16_bits(products, 2 * at_once):  # a lane holds one product here, and two on AVX2
        wide = part.to(I32)
        for _ in range(2):
            wide = wide.pick(range(0, wide.lanes, 2)) + wide.pick(range(1, wide.lanes, 2))
        total += wide
    return total


_AVX512 = frozenset({"+avx2", "+avx512bw", "+avx512vnni"})
ISAS = (
    Isa("amx", _AVX512 | {"+amx-tile", "+amx-bf16"}, 16, 2, _decode_by_table, _dot_vnni),
    Isa("avx512_vnni", _AVX512, 16, 2, _decode_by_table, _dot_vnni),
    Isa("avx2", frozenset({"+avx2"}), 8, 1, _decode_by_table, _dot_avx2),
    Isa("neon", frozenset({"+dotprod"}), 4, 2, _decode_by_table, _dot_neon),
    Isa("portable", frozenset(), 4, 1, _decode_by_arithmetic, _dot_portable),
)


def best_isa(features: str) -> Isa:
    """For LLVM's list of features, such as "+avx2,-avx512f"."""
    usable = (isa for isa in ISAS if isa.features.issubset(features.split(",")))
    # A process must ask the system for the matrix unit, and only Linux 5.16 and later grant it.
    return next(isa for isa in usable if isa.name != "amx" or torch.cpu._init_amx())


# Numba's target is this machine, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another.
ISA = best_isa(cpu_target.target_context.codegen().magic_tuple()[2])
