"""The two multiplying warpgroups: take tasks from the loader, multiply, and finish each product.

The code that runs is kept short, and both products share it: with a cold L2, 4 KB of it takes a microsecond to fetch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.activation import as_float, leave_sums, meet_other_parts
from mxmoe.hopper.cycles import COMBINE_STAGE, DOWN_STAGE, GATE_UP_STAGE, add_cycles, clock
from mxmoe.hopper.h_int8 import convert_tile
from mxmoe.hopper.h_rows import write_h
from mxmoe.hopper.product import added, multiply_block, reader, release
from mxmoe.hopper.ptx import (
    add_release,
    advance,
    any_lane,
    any_thread,
    dont_unroll,
    draw_ticket,
    load_global_4,
    load_shared,
    load_shared_4,
    pack_bf16x2,
    poll,
    signal_threads,
    store_global_2,
    store_shared,
    sync_lanes,
    sync_threads,
    thread_index,
    warpgroup,
)
from mxmoe.hopper.ring import (
    BARE_BYTES,
    BLOCK_COUNT,
    BLOCK_INDEX,
    COUNT,
    DOWN,
    EXPERT,
    GATE_UP_INT8,
    INT8_BASE,
    KIND,
    LAP_START,
    MULTIPLIER_BARRIER,
    MULTIPLIERS,
    PART,
    PARTS,
    TILE,
    TURN_BARRIERS,
    VARIANT,
    Layer,
    await_count,
    await_full,
    finished_counter,
    int8_factors,
    own_entries,
    spare_of,
    stage_bytes,
    task_address,
)

TURNS_FROM = gl.constexpr(16)  # tokens


@gluon.jit
def _end_lap(layer: Layer, base: gl.tensor, task: gl.tensor, stage: gl.tensor, C: gl.constexpr) -> None:
    """For a profile, count the time since the last lap, waits included."""
    if C.counting and load_shared(task + TILE) >= 0:
        now = clock()
        add_cycles(layer.cycles, stage, now - load_shared(base + C.plan_at + LAP_START))
        store_shared(base + C.plan_at + LAP_START, now, thread_index() == 0)


@gluon.jit
def _add_to_result(
    layer: Layer, sums: gl.tuple, task: gl.tensor, block: gl.tensor, V: gl.constexpr, C: gl.constexpr
) -> None:
    """The end of a down product: bias, routing weight, and four columns of each token straight from registers."""
    TOKENS: gl.constexpr = V.tokens
    thread = thread_index()
    column = block * 256 + (thread & -4)
    # The way to L2 limits this part. The warpgroups take turns at it, so that each multiplies while the other adds.
    if TOKENS >= TURNS_FROM:
        sync_threads(TURN_BARRIERS + (thread >> 7), MULTIPLIERS)
    if any_lane(column < layer.hidden):
        out = gl.where(load_shared(task + TILE) < 0, layer.nowhere, layer.out) + column
        if C.down_bias:
            at = layer.down_bias + load_shared(task + EXPERT) * layer.hidden + column
            bias = load_global_4(at, load_shared(task + PART) == 0)
        if V.int8:
            lowest, first_rows = load_shared(task + INT8_BASE), load_shared(task + COUNT) - (thread & 3) * 2
        for c in gl.static_range(TOKENS // 8):
            if c % 3 == 2:
                sync_lanes()  # or ptxas starts on all tokens at once, and runs out of registers
            entries = load_shared_4(own_entries(task, 8 * c, thread))
            if V.int8:
                factors = int8_factors(task, 8 * c, thread, lowest, C)
            for t in gl.static_range(2):
                y = [sums[row // 2][4 * c + row % 2 * 2 + t] for row in (0, 1, 2, 3)]
                if V.int8:
                    y = [value.to(gl.float32) * factors[t] for value in y]
                if C.down_bias:
                    has_bias = 8 * c + t < first_rows if V.int8 else True
                    y = added(y, [as_float(gl.where(has_bias, word, 0)) for word in bias])
                y = [value * as_float(entries[2 * t + 1]) for value in y]
                words = pack_bf16x2(y[0], y[1]), pack_bf16x2(y[2], y[3])
                exists = True if 8 * c < V.surely else entries[2 * t] >= 0  # a condition costs a branch
                store_global_2(advance(out, entries[2 * t], 2), words, exists, C.atomic)
    if TOKENS >= TURNS_FROM:
        signal_threads(TURN_BARRIERS + 1 - (thread >> 7), MULTIPLIERS)


@gluon.jit
def _run_task(layer: Layer, ring: gl.tuple, task: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """Returns the ring, and the address of a gate/up product's last stage."""
    thread, staged = thread_index(), 0
    is_down = load_shared(task + KIND) == DOWN if V.down and V.gate_up else gl.to_tensor(V.down)
    read, block, more = reader(task, thread, is_down, V), 0, True
    while more:
        dont_unroll()
        sums, ring = multiply_block(ring, task, read, thread, is_down, V, C)
        if V.down and is_down:
            _end_lap(layer, ring[0], task, DOWN_STAGE, C)
            _add_to_result(layer, sums, task, load_shared(task + BLOCK_INDEX) + block, V, C)
            _end_lap(layer, ring[0], task, COMBINE_STAGE, C)
        elif V.gate_up:
            staged = ring[0] + ring[2] - stage_bytes(V.halves, V.tokens, V.int8)
            leave_sums(layer, sums, task, staged, thread_index(), V, C)
        block += 1
        more = is_down & (block < load_shared(task + BLOCK_COUNT))
    return ring, staged


@gluon.jit
def _run_variant(
    layer: Layer,
    ring: gl.tuple,
    task: gl.tensor,
    variant: gl.tensor,
    LOW: gl.constexpr,
    HIGH: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Find the task's code by bisection."""
    MIDDLE: gl.constexpr = (LOW + HIGH) // 2
    if len(C.variants) == LOW:
        result = (ring[0], ring[1] + 1, ring[2] + BARE_BYTES), ring[0]
    elif HIGH - LOW == 1:
        V: gl.constexpr = C.variants[LOW]
        result = _run_task(layer, ring, task, V, C)
    elif variant < MIDDLE:
        result = _run_variant(layer, ring, task, variant, LOW, MIDDLE, C)
    else:
        result = _run_variant(layer, ring, task, variant, MIDDLE, HIGH, C)
    return result


@gluon.jit
def _end_gate_up(
    layer: Layer, base: gl.tensor, task: gl.tensor, staged: gl.tensor, stage: gl.tensor, C: gl.constexpr
) -> None:
    """Write h. Add the tokens to the tile's counter and, with its last columns, 2^16 times its rows in int8."""
    thread, last = thread_index(), (layer.width - 1) >> 7
    sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    has_h = load_shared(task + PARTS) == 1
    if not has_h:
        has_h = meet_other_parts(layer, task, staged, thread, C)
    counter, count = finished_counter(layer, load_shared(task + TILE), C), load_shared(task + COUNT)
    if C.int8_down:  # Asked now, so that the answer is there when h is written.
        counts = has_h & (count > 0) & (load_shared(task + KIND) == GATE_UP_INT8) & (thread == 0)
        counts &= spare_of(base, C) > 0
        place = draw_ticket(counter + 1 + thread, -1, counts)
    if has_h:
        write_h(layer, base, task, staged, thread, C)
    release(base, stage, thread, True, C)
    if C.int8_down:
        is_last = any_thread(place == last, MULTIPLIER_BARRIER, MULTIPLIERS)
        if any_lane(is_last):  # the vote tells ptxas that a warp agrees
            await_count(counter, poll(counter), count * last)
            count += convert_tile(layer, base, task, C) << 16
    else:
        sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    add_release(counter, count, has_h & (thread == MULTIPLIERS - 1))


@gluon.jit
def run_multipliers(layer: Layer, base: gl.tensor, C: gl.constexpr) -> None:
    if warpgroup() == 1:
        signal_threads(TURN_BARRIERS, MULTIPLIERS)
    number, stage, offset = 0, 0, 0
    await_full(base, stage, C)
    variant = load_shared(task_address(base, number, C) + VARIANT)
    while variant >= 0:
        task = task_address(base, number, C)
        ring, staged = _run_variant(layer, (base, stage, offset), task, variant, 0, len(C.variants) + 1, C)
        number, stage, offset = number + 1, ring[1], ring[2]
        if load_shared(task + KIND) != DOWN:
            _end_gate_up(layer, base, task, staged, stage - 1, C)
            _end_lap(layer, base, task, GATE_UP_STAGE, C)
        await_full(base, stage, C)
        variant = load_shared(task_address(base, number, C) + VARIANT)
    if warpgroup() == 0:
        sync_threads(TURN_BARRIERS, MULTIPLIERS)
