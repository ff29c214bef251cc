"""Everything before the first product, in one launch of two kinds of program.

One for each expert sorts, and asks L2 for the first weights that will be needed.
The others each take a piece of a token: quantise it, write it in the decoders' order, and zero its part of the result.
"""

import triton
import triton.language as tl

from mxmoe.gpu.arithmetic import magnitude_bits, nearest_fp4, power_of_two, scale_byte, scale_value
from mxmoe.gpu.launch import region
from mxmoe.gpu.sort import sort_expert
from mxmoe.hopper.cycles import QUANTISE_STAGE, SORT_STAGE, add_cycles, clock
from mxmoe.hopper.window import fits_int8

EARLY_BYTES = tl.constexpr(2048)  # of every 16 rows of the first products, which L2 gets while the memory is idle


@triton.jit
def _most_least_and_sum(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor) -> tl.tuple:
    return tl.maximum(a, d), tl.minimum(b, e), c + f


@triton.jit
def _prefetch(start: tl.tensor, pitch: tl.tensor, count: tl.tensor, size: tl.tensor) -> None:
    """Ask L2 for `count` runs of `size` bytes. A warp issues its lanes' one by one, so neighbours go to other warps."""
    text: tl.constexpr = """{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;
        @$3 cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], $2, policy; }"""
    for first in range(0, count, 256):
        piece = first + tl.arange(0, 256)
        piece = first + (piece & 31) * 8 + (piece >> 5 & 7)
        operands = [(start + piece * pitch).to(tl.int64), size, piece < count]
        tl.inline_asm_elementwise(text, "=r,l,r,b", operands, tl.int32, False, 1)


@triton.jit
def mxmoe_prepare(
    x: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    gate_up: tl.tensor,
    cycles: tl.tensor,
    scratch: tl.tensor,
    x_at: tl.tensor,
    x_int8_at: tl.tensor,
    x_scale_at: tl.tensor,
    slot_of_row_at: tl.tensor,
    offsets_at: tl.tensor,
    counters_at: tl.tensor,
    counter_count: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    hidden_blocks: tl.tensor,
    columns: tl.tensor,
    first_early: tl.tensor,
    PIECE: tl.constexpr,
    QUANTISE: tl.constexpr,
    CARRY: tl.constexpr,
    TIES_AWAY: tl.constexpr,
    INT8: tl.constexpr,
    ZERO_OUT: tl.constexpr,
    COUNTING: tl.constexpr,
) -> None:
    tl.extra.cuda.gdc_launch_dependents()
    program, began = tl.program_id(0), clock() if COUNTING else 0
    hidden, hidden_pad, width_pad = hidden_blocks * 32, tl.cdiv(hidden_blocks, 8) * 256, tl.cdiv(columns, 2) * 256
    if program < experts:
        slot_of_row, offsets = region(scratch, slot_of_row_at, tl.int32), region(scratch, offsets_at, tl.int32)
        rows = sort_expert(program, ids, slots, slot_of_row, offsets, 256)
        counters = region(scratch, counters_at, tl.int32)
        for first in range(program * 256, counter_count, experts * 256):
            tl.store(counters + first + tl.arange(0, 256), 0, first + tl.arange(0, 256) < counter_count)
        if (rows > 0) & (program >= first_early):
            weights = gate_up + program.to(tl.int64) * width_pad * hidden_pad
            _prefetch(weights, hidden_pad * 8, width_pad // 8, EARLY_BYTES)
    else:
        pieces = tl.cdiv(hidden_pad, PIECE)
        token = ((program - experts) // pieces).to(tl.int64)
        inputs = (program - experts) % pieces * PIECE + tl.arange(0, PIECE)
        values = tl.load(x + token * hidden + inputs, inputs < hidden, 0.0, eviction_policy="evict_first")
        values = values.to(tl.float32).reshape(PIECE // 32, 32)
        to, inside = token * hidden_pad + inputs, inputs < hidden_pad
        if QUANTISE:
            largest = tl.max(magnitude_bits(values), 1)
            scales = scale_byte(largest, CARRY)
            steps = nearest_fp4(values, scales[:, None], TIES_AWAY)
            values = steps * scale_value(scales)[:, None]
            if INT8:
                blocks = tl.where(largest == 0, -1, scales), tl.where(largest == 0, 255, scales), tl.sum(values, 1)
                top, bottom, total = tl.reduce(blocks, 0, _most_least_and_sum)
                top = tl.where(top < 0, 127, top)
                exact, total = fits_int8(top, bottom), (total * power_of_two(258 - top)).to(tl.int32)
                tl.store(region(scratch, x_scale_at, tl.int32) + token, tl.where(exact, total * 512 + top, 0))
                # Adding 1.5 * 2^23 leaves a whole number in the low bits.
                whole = steps * power_of_two(tl.maximum(scales - top, -4) + 131)[:, None] + 12582912.0
                whole = whole.to(tl.int32, bitcast=True).to(tl.int8).reshape(PIECE // 128, 4, 4, 2, 4)
                tl.store(region(scratch, x_int8_at, tl.int8) + to, whole.permute(0, 2, 3, 1, 4).reshape(PIECE), inside)
        ordered = values.to(tl.bfloat16).reshape(PIECE // 128, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(PIECE)
        tl.store(region(scratch, x_at, tl.bfloat16) + to, ordered, inside)
        if ZERO_OUT:
            tl.debug_barrier()  # `out` may be `x`
            tl.store(out + token * hidden + inputs, 0.0, inputs < hidden)
    if COUNTING:
        add_cycles(cycles, tl.where(program < experts, SORT_STAGE, QUANTISE_STAGE), clock() - began)
