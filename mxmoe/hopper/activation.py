"""The end of a gate/up product: from sums in registers to rows of h in shared memory.

The SwiGLU runs on the sums where they are, and leaves bf16 rows in the product's last stage. From there `h_rows`
takes them, in one short loop that serves any tile.

For every eight tokens a thread has eight sums, in the order (gate or up, column, token), of two columns and two tokens.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.gpu.arithmetic import swiglu
from mxmoe.hopper.product import added, repeated
from mxmoe.hopper.ptx import (
    dont_unroll,
    load_global_4,
    load_shared,
    pack_bf16x2,
    store_global_4,
    store_shared,
    sync_threads,
    to_float_here,
)
from mxmoe.hopper.ring import (
    BLOCK_INDEX,
    COUNT,
    EXPERT,
    GATE_UP_INT8,
    INT8_BASE,
    KIND,
    MEETING,
    MULTIPLIER_BARRIER,
    MULTIPLIERS,
    PART,
    PARTIAL,
    PARTS,
    Layer,
    int8_factors,
)

ROW_BYTES = gl.constexpr(272)  # in shared memory: 128 columns, and 16 bytes against bank conflicts


@gluon.jit
def as_float(word: gl.tensor) -> gl.tensor:
    return word.to(gl.float32, bitcast=True)


@gluon.jit
def _biases(layer: Layer, task: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tuple:
    biases = ()
    if C.gate_up_bias:
        column = load_shared(task + BLOCK_INDEX) * 128 + (thread >> 2) * 2
        at = layer.gate_up_bias + load_shared(task + EXPERT) * 2 * layer.width + column
        for i in gl.static_range(4):
            biases += repeated(gl.load(at + i // 2 * layer.width + i % 2, column < layer.width, 0.0), 2)
    return biases


@gluon.jit
def _eight_sums(sums: gl.tuple, TOKEN: gl.constexpr) -> gl.tuple:
    return sums[0][TOKEN // 2 : TOKEN // 2 + 4] + sums[1][TOKEN // 2 : TOKEN // 2 + 4]


@gluon.jit
def _scaled(sums: gl.tuple, task: gl.tensor, token: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Sums of int8 products, given as floats from this token on, times their tokens' factors."""
    lowest = load_shared(task + INT8_BASE)
    scaled: gl.tuple = ()
    for first in gl.static_range(0, len(sums), 8):
        factors = int8_factors(task, token + first, thread, lowest, C)
        for i in gl.static_range(8):
            scaled += (sums[first + i] * factors[i % 2],)
    return scaled


@gluon.constexpr_function
def _step(tokens: int) -> int:
    return max(step for step in (8, 16, 24, 32, 40) if tokens % step == 0)


@gluon.jit
def _some_sums(sums: gl.tuple, first: gl.tensor, LOW: gl.constexpr, HIGH: gl.constexpr, STEP: gl.constexpr) -> gl.tuple:
    """As floats, the sums of STEP tokens from `first` on, which is a multiple of STEP from LOW up to HIGH."""
    MIDDLE: gl.constexpr = (LOW + HIGH) // (2 * STEP) * STEP
    if HIGH - LOW == STEP:
        some: gl.tuple = ()
        for token in gl.static_range(LOW, HIGH, 8):
            some += _eight_sums(sums, token)
        result = [to_float_here(value, LOW) for value in some]
    elif first < MIDDLE:
        result = _some_sums(sums, first, LOW, MIDDLE, STEP)
    else:
        result = _some_sums(sums, first, MIDDLE, HIGH, STEP)
    return result


@gluon.jit
def _stage_h(layer: Layer, sums: gl.tuple, biases: gl.tuple, at: gl.tensor, C: gl.constexpr) -> None:
    for first in gl.static_range(0, len(sums), 8):
        eight = added(sums[first : first + 8], biases) if C.gate_up_bias else sums[first : first + 8]
        for t in gl.static_range(2):
            h = [
                swiglu(eight[i], eight[i + 4], layer.alpha, layer.limit, layer.up_offset, C.plain_swiglu)
                for i in (t, t + 2)
            ]
            store_shared(at + (first + t) * ROW_BYTES, pack_bf16x2(h[0], h[1]), True)


@gluon.jit
def _staged_at(stage: gl.tensor, thread: gl.tensor) -> gl.tensor:
    return stage + (thread & 3) * 2 * ROW_BYTES + (thread & -4)


@gluon.jit
def _partial_at(layer: Layer, task: gl.tensor, thread: gl.tensor) -> gl.tensor:
    """Where part 0 leaves the thread's first four sums."""
    return layer.partials + (load_shared(task + PARTIAL) * 256 + thread * 4)


@gluon.jit
def leave_sums(
    layer: Layer, sums: gl.tuple, task: gl.tensor, stage: gl.tensor, thread: gl.tensor, V: gl.constexpr, C: gl.constexpr
) -> None:
    """Turn sums into staged h or, if they are one part of a split product, leave them in global memory."""
    TOKENS: gl.constexpr = 2 * len(sums[0])
    if load_shared(task + PARTS) == 1:
        biases, at = _biases(layer, task, thread, C), _staged_at(stage, thread)
        sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
        # A loop, since fetching this code for all tokens would take longer than running it.
        STEP: gl.constexpr = _step(TOKENS)
        for first in range(0, TOKENS, STEP):
            if TOKENS > STEP:
                dont_unroll()
            some = _some_sums(sums, first, 0, TOKENS, STEP)
            _stage_h(
                layer, _scaled(some, task, first, thread, C) if V.int8 else some, biases, at + first * ROW_BYTES, C
            )
    else:
        to = _partial_at(layer, task, thread) + load_shared(task + PART) * C.partial_rows * 256
        for token in gl.static_range(0, TOKENS, 8):
            store_global_4(to + token * 256, _eight_sums(sums, token)[:4])
            store_global_4(to + token * 256 + 1024, _eight_sums(sums, token)[4:])


@gluon.jit
def meet_other_parts(layer: Layer, task: gl.tensor, stage: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The last part to arrive adds up all parts' sums, in a fixed order, and stages h. Returns whether this one did."""
    count, parts, partial = load_shared(task + COUNT), load_shared(task + PARTS), _partial_at(layer, task, thread)
    is_real = count > 0  # a rehearsal has no tokens, and goes once through each loop
    biases = _biases(layer, task, thread, C)
    earlier = gl.atomic_add(layer.counters + 1 + load_shared(task + MEETING), 1, is_real, sem="acq_rel")
    is_last = not is_real or earlier == parts - 1
    for token in range(0, gl.where(is_last, gl.maximum(count, 1), 0), 16):
        dont_unroll()
        sums, whole = repeated(gl.to_tensor(0.0), 16), repeated(gl.to_tensor(0), 16)
        for first in range(0, parts, 4):
            dont_unroll()
            for part in gl.static_range(4):
                at = partial + ((first + part) * C.partial_rows + token) * 256
                words: gl.tuple = ()
                for i in gl.static_range(4):
                    exists = (first + part < parts) & (token + i // 2 * 8 + (thread & 3) * 2 < count)
                    words += load_global_4(at + i * 1024, exists)
                sums, whole = added(sums, [as_float(word) for word in words]), added(whole, words)
        if C.int8 and load_shared(task + KIND) == GATE_UP_INT8:
            sums = _scaled([value.to(gl.float32) for value in whole], task, token, thread, C)
        _stage_h(layer, sums, biases, _staged_at(stage, thread) + token * ROW_BYTES, C)
    sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    return is_last
