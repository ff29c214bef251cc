"""From bf16 rows of h in shared memory to global memory: quantised if need be, and in the decoder's order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.gpu.arithmetic import scale_byte, scale_value
from mxmoe.hopper.activation import ROW_BYTES
from mxmoe.hopper.ptx import (
    byte_permute,
    clamp_bf16x2,
    dont_unroll,
    exchange,
    load_shared,
    load_shared_4,
    max_bf16x2,
    max_u16x2,
    multiply_add_bf16x2,
    multiply_bf16x2,
    store_global_4,
    store_shared,
    sync_lanes,
)
from mxmoe.hopper.ring import BLOCK_INDEX, COUNT, FIRST_ROW, Layer, h_pitch, swizzled_place

# Pairs of bf16.
ONES = gl.constexpr(0x3F803F80)
SIXES = gl.constexpr(0x40C040C0)
MAGIC = gl.constexpr(0x42C042C0)  # 96, whose last bit is worth a half
MINUS_MAGIC = gl.constexpr(0xC2C0C2C0 - 2**32)


@gluon.jit
def _nearest_fp4_pair(pair: gl.tensor, scale: gl.tensor, TIES_AWAY: gl.constexpr) -> gl.tensor:
    """`nearest_fp4`, step for step, on two bf16 at once."""
    pair = multiply_bf16x2(pair, (254 - scale) * 0x800080)
    power = max_bf16x2(pair & 0x7F807F80, ONES)
    pair = multiply_add_bf16x2(power, MAGIC, pair | 0x10001 if TIES_AWAY else pair)
    return clamp_bf16x2(multiply_add_bf16x2(power, MINUS_MAGIC, pair), SIXES)


@gluon.jit
def quantised(pairs: gl.tuple, CARRY: gl.constexpr, TIES_AWAY: gl.constexpr) -> gl.tuple:
    """The values that half a block of bf16 pairs has in MXFP4. The next lane or the one before has the other half."""
    largest = gl.to_tensor(0)
    for i in gl.static_range(len(pairs)):
        largest = max_u16x2(largest, pairs[i] & 0x7FFF7FFF)
    largest = max_u16x2(largest, exchange(largest, 1))
    scale = scale_byte(gl.maximum(largest << 16, largest & -0x10000), CARRY)
    factor = byte_permute(scale_value(scale).to(gl.int32, bitcast=True), 0, 0x3232)
    return [multiply_bf16x2(_nearest_fp4_pair(pair, scale, TIES_AWAY), factor) for pair in pairs]


@gluon.jit
def write_h(
    layer: Layer, base: gl.tensor, task: gl.tensor, stage: gl.tensor, thread: gl.tensor, C: gl.constexpr
) -> None:
    """From the stage to global memory. Of every 32 tokens, 8 threads take one."""
    count, pitch = load_shared(task + COUNT), h_pitch(base, C)
    start = load_shared(task + BLOCK_INDEX) * 2 * pitch + load_shared(task + FIRST_ROW) * 128
    start += swizzled_place(thread)
    for first in range(0, gl.maximum(count, 1), 32):
        dont_unroll()
        token = first + (thread >> 3)
        row = stage + token * ROW_BYTES
        pairs = load_shared_4(row + (thread & 7) * 32) + load_shared_4(row + (thread & 7) * 32 + 16)
        if C.quantise:
            pairs = quantised(pairs, C.carry, C.ties_away)
        # The row is put in order where it is: the way to L2 is slow for stores of less than a whole line.
        sync_lanes()
        for i in gl.static_range(8):
            pair = byte_permute(
                pairs[i // 4 * 4 + i // 2 % 2], pairs[i // 4 * 4 + i // 2 % 2 + 2], 0x5410 + i % 2 * 0x2222
            )
            store_shared(row + (thread & 1) * 128 + (thread & 6) * 2 + i * 16, pair, True)
        sync_lanes()
        for i in gl.static_range(2):
            words = load_shared_4(row + (thread & 7) * 16 + i * 128)
            store_global_4(layer.h + (start + i * pitch + first * 128), words, token < count)
