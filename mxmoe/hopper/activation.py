"""The end of a gate/up product: from sums in registers to h in global memory.

The sums pass through the product's last stage, 32 tokens at a time, so that one short loop serves any tile. There a
warp takes a pair of tokens, and a lane takes columns 0, 1, 4, 5 or 2, 3, 6, 7 of eight: 16 sums, in the order
(gate or up, a, b, token) for column 4 * a + b.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.gpu.arithmetic import nearest_fp4, power_of_two, scale_byte, scale_value, swiglu
from mxmoe.hopper.product import added, repeated
from mxmoe.hopper.ptx import (
    advance,
    dont_unroll,
    exchange,
    load_global_4,
    load_shared,
    load_shared_4,
    max_u16x2,
    pack_bf16x2,
    pin,
    store_global,
    store_global_4,
    store_shared_4,
    sync_threads,
)
from mxmoe.hopper.ring import (
    BLOCK_INDEX,
    COUNT,
    ENTRIES,
    EXPERT,
    FIRST_ROW,
    GATE_UP_INT8,
    KIND,
    MEETING,
    MULTIPLIER_BARRIER,
    MULTIPLIERS,
    PART,
    PARTIAL,
    PARTS,
    Layer,
    padded,
)

PAIR_BYTES = gl.constexpr(2080)  # in shared memory: 2048 of sums, and 32 against bank conflicts


class Target(NamedTuple):
    """What a thread needs to know of a task to finish it."""

    task: gl.tensor
    count: gl.tensor
    parts: gl.tensor
    is_int8: gl.tensor
    h: gl.tensor  # the offset of its first column in the first token's row
    partial: gl.tensor  # and of its sums among part 0's


@gluon.jit
def as_float(word: gl.tensor) -> gl.tensor:
    return word.to(gl.float32, bitcast=True)


@gluon.jit
def stage_sums(sums: gl.tuple, stage: gl.tensor, first: gl.tensor, thread: gl.tensor) -> None:
    """Put the sums of up to 32 tokens, from `first` on, into shared memory."""
    TOKENS: gl.constexpr = 2 * len(sums[0])
    at = stage + (thread & 3) * PAIR_BYTES + (thread & 8) * 64 + (thread >> 4) * 32 + (thread & 4) * 4
    sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    for start in gl.static_range(0, TOKENS, 32):
        if first == start:
            for token in gl.static_range(start, min(start + 32, TOKENS), 8):
                for up in gl.static_range(2):
                    store_shared_4(
                        at + (token - start) // 2 * PAIR_BYTES + up * 1024, sums[up][token // 2 : token // 2 + 4]
                    )
    sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)


@gluon.jit
def h_target(layer: Layer, task: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> Target:
    lane, first = thread & 31, load_shared(task + BLOCK_INDEX) * 128
    column = (lane >> 1 & 3) * 32 + (lane & 1) * 16 + (lane >> 3) * 2
    return Target(
        task,
        load_shared(task + COUNT),
        load_shared(task + PARTS),
        load_shared(task + KIND) == GATE_UP_INT8 if C.int8 else gl.to_tensor(False),
        load_shared(task + FIRST_ROW) * padded(layer.width) + first + column,
        load_shared(task + PARTIAL) * 256 + lane * 4,
    )


@gluon.jit
def _biases(layer: Layer, task: gl.tensor, lane: gl.tensor) -> gl.tuple:
    column = load_shared(task + BLOCK_INDEX) * 128 + (lane >> 1) * 8 + (lane & 1) * 2
    at = layer.gate_up_bias + load_shared(task + EXPERT) * 2 * layer.width + column
    biases = ()
    for i in gl.static_range(8):
        biases += repeated(gl.load(at + i // 4 * layer.width + i // 2 % 2 * 4 + i % 2, column < layer.width, 0.0), 2)
    return biases


@gluon.jit
def _as_fp32_bits(pair: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    return pair & -0x10000 if WHICH else pair << 16


@gluon.jit
def _write_h(layer: Layer, sums: gl.tuple, target: Target, token: gl.tensor, lane: gl.tensor, C: gl.constexpr) -> None:
    if C.gate_up_bias:
        sums = added(sums, _biases(layer, target.task, lane))
    pairs: gl.tuple = ()  # for each of the lane's four columns, the two tokens' h in bf16
    for i in gl.static_range(0, 8, 2):
        h = [
            swiglu(sums[j], sums[j + 8], layer.alpha, layer.limit, layer.up_offset, C.plain_swiglu) for j in (i, i + 1)
        ]
        pairs += (pack_bf16x2(h[0], h[1]),)
    if C.quantise:
        sizes = [pair & 0x7FFF7FFF for pair in pairs]
        largest = max_u16x2(max_u16x2(sizes[0], sizes[1]), max_u16x2(sizes[2], sizes[3]))
        for step in gl.static_range(3):
            largest = max_u16x2(largest, exchange(largest, 1 << step))
    for t in gl.static_range(2):
        values = [as_float(_as_fp32_bits(pair, t)) for pair in pairs]
        if C.quantise:
            scale = scale_byte(_as_fp32_bits(largest, t), C.carry)
            values = [nearest_fp4(value, scale, C.ties_away) * scale_value(scale) for value in values]
        words = pin([pack_bf16x2(values[b], values[b + 2]) for b in (0, 1)])
        at = advance(layer.h, target.h + (token + t) * padded(layer.width), 2)
        store_global(at, words[0], token + t < target.count)
        store_global(at + 16, words[1], token + t < target.count)


@gluon.jit
def finish_staged(
    layer: Layer, stage: gl.tensor, target: Target, first: gl.tensor, thread: gl.tensor, C: gl.constexpr
) -> None:
    """Turn staged sums into h or, if they are one part of a split product, leave them in global memory."""
    lane = thread & 31
    for start in range(first, gl.minimum(first + 32, gl.maximum(target.count, 1)), 16):
        dont_unroll()
        token = start + (thread >> 5) * 2
        words: gl.tuple = ()
        for i in gl.static_range(4):
            words += load_shared_4(stage + ((token - first) >> 1) * PAIR_BYTES + i * 512 + lane * 16)
        sums: gl.tuple = [as_float(word) for word in words]
        if C.int8 and target.is_int8:
            entries = load_shared_4(target.task + ENTRIES + token * 8)
            sums = ()
            for i in gl.static_range(16):
                sums += (words[i].to(gl.float32) * power_of_two(entries[i % 2 * 2 + 1]),)
        if target.parts == 1:
            _write_h(layer, sums, target, token, lane, C)
        else:
            at = layer.partials + (target.partial + (load_shared(target.task + PART) * C.partial_rows + token) * 256)
            for i in gl.static_range(4):
                store_global_4(at + i * 128, sums[4 * i : 4 * i + 4], token < target.count)


@gluon.jit
def meet_other_parts(layer: Layer, task: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The last part to arrive adds up all parts' sums, in a fixed order, and writes h. Returns whether this one did."""
    target = h_target(layer, task, thread, C)
    is_real = target.count > 0  # a rehearsal has no tokens, and goes once through each loop
    earlier = gl.atomic_add(layer.counters + 1 + load_shared(task + MEETING), 1, is_real, sem="acq_rel")
    is_last = is_real & (earlier == target.parts - 1)
    for start in range(0, gl.where(is_last, target.count, gl.where(is_real, 0, 1)), 16):
        dont_unroll()
        token = start + (thread >> 5) * 2
        sums = repeated(gl.to_tensor(0.0), 16)
        for first in range(0, target.parts, 4):
            dont_unroll()
            for part in gl.static_range(4):
                at = layer.partials + (target.partial + ((first + part) * C.partial_rows + token) * 256)
                words: gl.tuple = ()
                for i in gl.static_range(4):
                    words += load_global_4(at + i * 128, (first + part < target.parts) & (token < target.count))
                sums = added(sums, [as_float(word) for word in words])
        _write_h(layer, sums, target, token, thread & 31, C)
    sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    return is_last
