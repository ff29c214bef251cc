"""The end of a gate/up product: from sums in registers to h in global memory.

The sums pass through the product's last stage, 32 tokens at a time, so that one short loop serves any tile. There a
warp takes a pair of tokens, and a lane takes columns 0, 1, 4, 5 or 2, 3, 6, 7 of eight: 16 sums, in the order
(gate or up, a, b, token) for column 4 * a + b.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.gpu.arithmetic import nearest_fp4, power_of_two, scale_byte, scale_value, swiglu
from mxmoe.hopper.product import added, repeated
from mxmoe.hopper.ptx import (
    byte_permute,
    dont_unroll,
    exchange,
    load_global_4,
    load_shared,
    load_shared_4,
    max_u16x2,
    pack_bf16x2,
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
                    store_shared_4(at + (token - start) // 2 * PAIR_BYTES + up * 1024, sums[up][token // 2 : token // 2 + 4])
    sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)


@gluon.jit
def _write_h(layer: Layer, sums: gl.tuple, task: gl.tensor, token: gl.tensor, lane: gl.tensor, C: gl.constexpr) -> None:
    first = load_shared(task + BLOCK_INDEX) * 128
    if C.gate_up_bias:
        column = first + (lane >> 1) * 8 + (lane & 1) * 2
        biases = layer.gate_up_bias + load_shared(task + EXPERT) * 2 * layer.width + column
        each = ()
        for i in gl.static_range(8):
            each += repeated(gl.load(biases + i // 4 * layer.width + i // 2 % 2 * 4 + i % 2, column < layer.width, 0.0), 2)
        sums = added(sums, each)
    pairs = ()  # the two tokens' values of a column, in bf16
    for i in gl.static_range(0, 8, 2):
        h = [swiglu(sums[j], sums[j + 8], layer.alpha, layer.limit, layer.up_offset, C.plain_swiglu) for j in (i, i + 1)]
        pairs += (pack_bf16x2(h[0], h[1]),)
    if C.quantise:
        sizes = [pair & 0x7FFF7FFF for pair in pairs]
        largest = max_u16x2(max_u16x2(sizes[0], sizes[1]), max_u16x2(sizes[2], sizes[3]))
        for step in gl.static_range(3):
            largest = max_u16x2(largest, exchange(largest, 1 << step))
    width, count = padded(layer.width), load_shared(task + COUNT)
    at = layer.h + ((load_shared(task + FIRST_ROW) + token) * width + first + (lane >> 1 & 3) * 32 + (lane & 1) * 16 + (lane >> 3) * 2)
    for t in gl.static_range(2):
        values = [as_float(_high_half(pair, t)) for pair in pairs]
        if C.quantise:
            scale = scale_byte(_high_half(largest, t), C.carry)
            values = [nearest_fp4(value, scale, C.ties_away) * scale_value(scale) for value in values]
        for b in gl.static_range(2):
            words = values[b].to(gl.int32, bitcast=True), values[b + 2].to(gl.int32, bitcast=True)
            store_global(at + t * width + b * 8, byte_permute(words[0], words[1], 0x7632), token + t < count)


@gluon.jit
def _high_half(pair: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    return pair & -0x10000 if WHICH else pair << 16


@gluon.jit
def _partial_sums(layer: Layer, task: gl.tensor, part: gl.tensor, token: gl.tensor, lane: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return layer.partials + ((load_shared(task + PARTIAL) + part * C.partial_rows + token) * 256 + lane * 4)


@gluon.jit
def finish_staged(layer: Layer, stage: gl.tensor, task: gl.tensor, first: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> None:
    """Turn staged sums into h or, if they are one part of a split product, leave them in global memory."""
    lane = thread & 31
    for start in range(first, gl.minimum(first + 32, load_shared(task + COUNT)), 16):
        dont_unroll()
        token = start + (thread >> 5) * 2
        words = ()
        for i in gl.static_range(4):
            words += load_shared_4(stage + ((token - first) >> 1) * PAIR_BYTES + i * 512 + lane * 16)
        sums = [as_float(word) for word in words]
        if C.int8 and load_shared(task + KIND) == GATE_UP_INT8:
            entries = load_shared_4(task + ENTRIES + token * 8)
            sums = ()
            for i in gl.static_range(16):
                sums += (words[i].to(gl.float32) * power_of_two(entries[i % 2 * 2 + 1]),)
        if load_shared(task + PARTS) == 1:
            _write_h(layer, sums, task, token, lane, C)
        else:
            at = _partial_sums(layer, task, load_shared(task + PART), token, lane, C)
            for i in gl.static_range(4):
                store_global_4(at + i * 128, sums[4 * i : 4 * i + 4])


@gluon.jit
def meet_other_parts(layer: Layer, task: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The last part to arrive adds up all parts' sums, in a fixed order, and writes h. Returns whether this one did."""
    parts, lane = load_shared(task + PARTS), thread & 31
    is_last = gl.atomic_add(layer.counters + 1 + load_shared(task + MEETING), 1, sem="acq_rel") == parts - 1
    for start in range(0, gl.where(is_last, load_shared(task + COUNT), 0), 16):
        dont_unroll()
        token = start + (thread >> 5) * 2
        sums, at = repeated(gl.to_tensor(0.0), 16), _partial_sums(layer, task, 0, token, lane, C)
        for first in range(0, parts, 4):
            dont_unroll()
            for part in gl.static_range(4):
                words = ()
                for i in gl.static_range(4):
                    words += load_global_4(at + (first + part) * (C.partial_rows * 256) + i * 128, first + part < parts)
                sums = added(sums, [as_float(word) for word in words])
        _write_h(layer, sums, task, token, lane, C)
    sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    return is_last
