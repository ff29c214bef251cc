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
    max_s16x2,
    max_u16x2,
    multiply_add_bf16x2,
    multiply_bf16x2,
    store_global_2,
    store_global_4,
    store_shared,
    sync_lanes,
)
from mxmoe.hopper.ring import BLOCK_INDEX, COUNT, FIRST_ROW, TILE, Layer, h_pitch, h_row, spare_of, swizzled_place

# Pairs of bf16.
ONES = gl.constexpr(0x3F803F80)
TWOS = gl.constexpr(0x40004000)
LOW_BYTE_64 = gl.constexpr(0x43404340)  # 192, whose last bit is worth one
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
    """Half a block of bf16 pairs in MXFP4: values, FP4 values and scale. A neighbouring lane has the other half."""
    largest = gl.to_tensor(0)
    for i in gl.static_range(len(pairs)):
        largest = max_u16x2(largest, pairs[i] & 0x7FFF7FFF)
    largest = max_u16x2(largest, exchange(largest, 1))
    scale = scale_byte(gl.maximum(largest << 16, largest & -0x10000), CARRY)
    factor = byte_permute(scale_value(scale).to(gl.int32, bitcast=True), 0, 0x3232)
    steps = [_nearest_fp4_pair(pair, scale, TIES_AWAY) for pair in pairs]
    return [multiply_bf16x2(pair, factor) for pair in steps], steps, scale


@gluon.jit
def _write_ordered(
    words: gl.tuple, row: gl.tensor, to: gl.tensor, pitch: gl.tensor, thread: gl.tensor, when: gl.tensor
) -> None:
    """The row is put in order in shared memory: the way to L2 is slow for stores of less than a whole line."""
    sync_lanes()
    for i in gl.static_range(len(words)):
        store_shared(row + (thread & 1) * 16 * len(words) + (thread & 6) * 2 + i * 16, words[i], True)
    sync_lanes()
    for i in gl.static_range(len(words) // 4):
        store_global_4(to + i * pitch, load_shared_4(row + (thread & 7) * 16 + i * 128), when)


@gluon.jit
def _scales_and_extremes(pairs: gl.tuple, scale: gl.tensor, thread: gl.tensor) -> gl.tuple:
    """A token's two words of `layer.h_scales`, from its eight lanes."""
    positive, negative, scales = gl.to_tensor(0), gl.to_tensor(0x80008000 - 2**32), scale << (thread & 6) * 4
    for i in gl.static_range(len(pairs)):
        positive, negative = max_s16x2(positive, pairs[i]), max_u16x2(negative, pairs[i])
    extremes = max_u16x2(byte_permute(positive, negative, 0x5410), byte_permute(positive, negative, 0x7632))
    for i in gl.static_range(3):
        extremes = max_u16x2(extremes, exchange(extremes, 1 << i))
        if i > 0:
            scales |= exchange(scales, 1 << i)
    return scales, extremes


@gluon.jit
def write_h(
    layer: Layer, base: gl.tensor, task: gl.tensor, stage: gl.tensor, thread: gl.tensor, C: gl.constexpr
) -> None:
    """From the stage to global memory. Of every 32 tokens, 8 threads take one."""
    count, pitch = load_shared(task + COUNT), h_pitch(base, C)
    first_row = h_row(base, load_shared(task + FIRST_ROW), load_shared(task + TILE), C)
    column = load_shared(task + BLOCK_INDEX) * pitch
    for first in range(0, gl.maximum(count, 1), 32):
        dont_unroll()
        token, at = first + (thread >> 3), column + (first_row + first) * 128 + swizzled_place(thread)
        row = stage + token * ROW_BYTES
        pairs = load_shared_4(row + (thread & 7) * 32) + load_shared_4(row + (thread & 7) * 32 + 16)
        if C.quantise:
            pairs, steps, scale = quantised(pairs, C.carry, C.ties_away)
        words: gl.tuple = ()
        for i in gl.static_range(8):
            both = pairs[i // 4 * 4 + i // 2 % 2], pairs[i // 4 * 4 + i // 2 % 2 + 2]
            words += (byte_permute(*both, 0x5410 + i % 2 * 0x2222),)
        _write_ordered(words, row, layer.h + (at + column), pitch, thread, token < count)
        if C.int8_down and spare_of(base, C) > 0:
            # For `h_int8`: twice the FP4 values, as signed digits to the base 256, so that one product scales four.
            low_bytes = [multiply_add_bf16x2(pair, TWOS, LOW_BYTE_64) for pair in steps]
            fours = [byte_permute(low_bytes[i], low_bytes[i + 1], 0x6420) - 0x40404040 for i in (0, 2, 4, 6)]
            _write_ordered(fours, row, layer.h_int8 + at, pitch, thread, token < count)
            ends = _scales_and_extremes(pairs, scale, thread)
            store_global_2(layer.h_scales + (at >> 7) * 2, ends, (token < count) & (thread & 7 == 0), False)
