"""Everything before the first product, in one launch of three kinds of program.

One for each expert sorts, and asks L2 for the first weights that will be needed.
On the int8 route, one for each 128 columns of each expert's h reads those weights' scales.
The others each take a piece of a token: quantise it, write it in the decoders' order, and zero its part of the result.

Doubled, FP4 values are integers up to 12, so int8 holds them exactly under four neighbouring scales. Bounds on those
scales keep the product of a token's and a row's, and the sums times that, well inside fp32's normal range.
"""

import triton
import triton.language as tl

from mxmoe.gpu.arithmetic import magnitude_bits, nearest_fp4, power_of_two, scale_byte, scale_value
from mxmoe.gpu.launch import region
from mxmoe.gpu.sort import sort_expert
from mxmoe.hopper.cycles import QUANTISE_STAGE, SORT_STAGE, add_cycles, clock

LOWEST_TOP = tl.constexpr(80)
HIGHEST_TOP = tl.constexpr(170)


@triton.jit
def _widen(most: tl.tensor, least: tl.tensor, pairs: tl.tensor) -> tl.tuple:
    """Track the largest high byte of two 16-bit lanes, and the least but one, so that 0 wraps to 255."""
    text: tl.constexpr = "{ .reg .b32 less; max.u16x2 $0, $2, $4; add.u16x2 less, $4, $5; min.u16x2 $1, $3, less; }"
    operands = [most, least, pairs, 0xFF00FF00 - 2**32]
    return tl.inline_asm_elementwise(text, "=r,=r,r,r,r,r", operands, (tl.int32, tl.int32), True, 1)


@triton.jit
def _int8_base(scales: tl.tensor, hidden_pad: tl.tensor, width_pad: tl.tensor) -> tl.tensor:
    """The lowest of four scales that cover 128 gate rows from `scales` on and their up rows, or -1.

    Scale byte 0, which padding and zero blocks have, does not count: such weights are below 2^-124, and become zero.
    """
    words, lanes = scales.to(tl.pointer_type(tl.int32)), tl.arange(0, 1024)
    most, least = tl.zeros([1024], tl.int32), tl.full([1024], -1, tl.int32)
    for first in range(0, hidden_pad, 4096):
        for i in tl.static_range(8):
            at = first + i // 2 * 1024 + lanes
            pairs = tl.load(
                words + i % 2 * width_pad * hidden_pad // 128 + at, at < hidden_pad, 0, eviction_policy="evict_first"
            )
            most, least = _widen(most, least, pairs)
            most, least = _widen(most, least, pairs << 8)
    top = tl.max(tl.maximum(most >> 8 & 255, most >> 24 & 255))
    bottom = tl.min(tl.minimum(least >> 8 & 255, least >> 24 & 255)) + 1
    return tl.where((top - bottom <= 3) & (top >= LOWEST_TOP) & (top <= HIGHEST_TOP), top - 3, -1)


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
    gate_up_scales: tl.tensor,
    cycles: tl.tensor,
    scratch: tl.tensor,
    x_at: tl.tensor,
    x_int8_at: tl.tensor,
    x_scale_at: tl.tensor,
    int8_bases_at: tl.tensor,
    slot_of_row_at: tl.tensor,
    offsets_at: tl.tensor,
    counters_at: tl.tensor,
    counter_count: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    hidden_blocks: tl.tensor,
    columns: tl.tensor,
    first_early: tl.tensor,
    early_bytes: tl.tensor,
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
    first_token = experts + experts * columns if INT8 else experts
    if program < experts:
        slot_of_row, offsets = region(scratch, slot_of_row_at, tl.int32), region(scratch, offsets_at, tl.int32)
        rows = sort_expert(program, ids, slots, slot_of_row, offsets, 2048)
        counters = region(scratch, counters_at, tl.int32)
        for first in range(program * 256, counter_count, experts * 256):
            tl.store(counters + first + tl.arange(0, 256), 0, first + tl.arange(0, 256) < counter_count)
        if (rows > 0) & (program >= first_early):
            weights = gate_up + program.to(tl.int64) * width_pad * hidden_pad
            _prefetch(weights, hidden_pad * 8, width_pad // 8, early_bytes)
    elif INT8 and program < first_token:
        expert, block = (program - experts) // columns, (program - experts) % columns
        row = expert.to(tl.int64) * 2 * width_pad + block * 128
        base = _int8_base(gate_up_scales + row * (hidden_pad // 32), hidden_pad, width_pad)
        tl.store(region(scratch, int8_bases_at, tl.int32) + program - experts, base)
    else:
        pieces = tl.cdiv(hidden_pad, PIECE)
        token = ((program - first_token) // pieces).to(tl.int64)
        inputs = (program - first_token) % pieces * PIECE + tl.arange(0, PIECE)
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
                exact = (bottom >= top - 3) & (top >= LOWEST_TOP) & (top <= HIGHEST_TOP)
                total = (total * power_of_two(258 - top)).to(tl.int32)
                tl.store(region(scratch, x_scale_at, tl.int32) + token, tl.where(exact, total * 256 + top, 0))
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
