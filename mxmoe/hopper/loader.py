"""The loading warpgroup: draws tickets, turns each into a task, and copies the task's inputs into the ring."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.product import repeated
from mxmoe.hopper.ptx import (
    any_thread,
    await_copies,
    await_previous_kernel,
    barrier_arrive_after_copies,
    cache_policy,
    copy_4,
    copy_16,
    copy_16_with_policy,
    draw_ticket,
    load_acquire,
    load_shared,
    advance,
    dont_unroll,
    load_shared_4,
    store_shared_4,
    prefetch_to_l2,
    store_shared,
    sync_threads,
    thread_index,
)
from mxmoe.hopper.ring import (
    CODES_AT,
    DOWN,
    ENTRIES,
    GATE_UP,
    HALF_BYTES,
    LOADER_BARRIER,
    LOADERS,
    Layer,
    await_empty,
    finished_counter,
    full_barrier,
    padded,
    place,
    stage_bytes,
    swizzle,
    task_address,
)
from mxmoe.hopper.schedule import divide, find_job, find_tile, make_plan
from mxmoe.hopper.trace import mark


class Weights(NamedTuple):
    """Where a thread's part of a stage's weights lies."""

    codes: gl.tensor
    scales: gl.tensor
    pitch: gl.tensor  # bytes to the codes 32 rows on
    last_128: gl.tensor  # bytes to those of the last 128 rows: the up rows, in a gate/up product
    policy: gl.tensor


class Filling(NamedTuple):
    """The ring, as the loader sees it."""

    base: gl.tensor
    number: gl.tensor  # of the next stage
    end: gl.tensor  # of the last one
    in_flight: gl.tensor  # stages not yet seen empty
    used: gl.tensor  # their bytes, with any that were skipped at the ring's end
    sizes: gl.tensor  # the same in KiB, a byte each, the newest lowest


@gluon.jit
def _claim(ring: Filling, size: gl.tensor, C: gl.constexpr) -> Filling:
    """Wait for room for one more stage."""
    base, number, end, in_flight, used, sizes = ring
    start = place(end, size, C)
    taken = size + gl.where(start == end, 0, C.ring_bytes - end)
    while (used + taken > C.ring_bytes) | (in_flight == C.most_stages):
        await_empty(base, number - in_flight, C)
        in_flight -= 1
        used -= ((sizes >> 8 * in_flight).to(gl.int32) & 255) << 10
    return Filling(base, number + 1, start + size, in_flight + 1, used + taken, sizes << 8 | taken >> 10)


@gluon.jit
def _signal_full(ring: Filling, C: gl.constexpr) -> None:
    barrier_arrive_after_copies(full_barrier(ring.base, ring.number - 1, C))


@gluon.jit
def _describe(task: gl.tensor, fields: gl.tuple, thread: gl.tensor) -> None:
    """Write a task's fields, in the order of their offsets, and wait until all of its description is written."""
    if thread == 0:
        for i in gl.static_range(0, len(fields), 4):
            store_shared_4(task + 4 * i, fields[i : i + 4])
    sync_threads(LOADER_BARRIER, LOADERS)


@gluon.jit
def _choose_variant(is_int8: gl.tensor, count: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The smallest variant of this route that holds `count` tokens: its index and its tokens."""
    SIZES: gl.constexpr = len(C.variants) // (1 + C.int8)
    packed = count * 0
    for i in gl.static_range(SIZES - 1, -1, -1):
        packed = gl.where(count <= C.variants[i].tokens, i << 8 | C.variants[i].tokens, packed)
    return (packed >> 8) + is_int8 * SIZES, packed & 255


@gluon.jit
def _copy_weights(to: gl.tensor, weights: Weights, is_long: gl.tensor) -> None:
    """One stage's scales and codes. Of every 1024 bytes, 64 threads take 16 each."""
    copy_16_with_policy(to, weights.scales, weights.policy)
    for i in gl.static_range(8):
        at = advance(weights.codes, weights.pitch, i % 4)
        if i >= 4:
            at = advance(advance(weights.codes, weights.last_128, 1), weights.pitch, i % 4)
        copy_16_with_policy(to + CODES_AT + i * 2048, at, weights.policy)
        copy_16_with_policy(to + CODES_AT + HALF_BYTES + i * 2048, at + 1024, weights.policy, is_long)


@gluon.jit
def _copy_tokens(to: gl.tensor, source: gl.tensor, offsets_at: gl.tensor, count: gl.tensor, C: gl.constexpr) -> None:
    """256 bytes of each token. Of every 32 tokens, 16 threads take four."""
    TILE: gl.constexpr = C.tile
    for first in gl.static_range(0, TILE, 32):
        if first == 0 or first < count:
            offsets = load_shared_4(offsets_at + first * 4)
            for i in gl.static_range(4):
                copy_16((to ^ i * 16) + (first + i) * 128, advance(source, offsets[i], 1), offsets[i] >= 0)


@gluon.jit
def _share(ticket: gl.tensor, base: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tensor:
    store_shared(base + C.plan_at + 32, ticket, thread == 0)
    sync_threads(LOADER_BARRIER, LOADERS)
    return load_shared(base + C.plan_at + 32)


@gluon.jit
def run_loader(layer: Layer, base: gl.tensor, C: gl.constexpr) -> None:
    thread = thread_index() & (LOADERS - 1)
    number, done = 0, 0
    ring = Filling(base, number, number, number, number, number.to(gl.int64))
    mark(layer, 4, base, thread == 0, C)
    await_previous_kernel()
    mark(layer, 7, base, thread == 0, C)
    ticket = draw_ticket(layer.counters, 0, thread == 0)
    end, tile_ends = make_plan(layer, base, C)
    ticket = _share(ticket, base, thread, C)

    while ticket < end:
        thread = thread_index() & (LOADERS - 1)  # read anew, so that nothing derived from it waits in registers
        mark(layer, 5, base, thread == 0, C)
        job = find_job(layer, base, ticket, C)
        is_down = job.is_down
        expert, first_row, count, read_once = find_tile(layer, tile_ends, base, job.tile, C)
        mine = (thread,) if C.tile <= LOADERS else (thread, thread + LOADERS)
        slots = [gl.load(layer.slot_of_row + first_row + done + token, done + token < count, -1) for token in mine]
        hidden, width, columns = padded(layer.hidden), padded(layer.width), (layer.width + 127) >> 7
        counter = finished_counter(layer, job.tile, C)
        finished = load_acquire(counter) if is_down else count * columns

        inputs, last_128 = gl.where(is_down, width, hidden), gl.where(is_down, 128, width)
        row = expert * gl.where(is_down, hidden, 2 * width) + job.block * gl.where(is_down, 256, 128)
        codes = advance(gl.where(is_down, layer.down, layer.gate_up), row, inputs >> 1)
        start = divide((inputs >> 8) * job.part, job.parts) * 256
        stop = gl.where(is_down, columns * 128, divide((inputs >> 8) * (job.part + 1), job.parts) * 256)
        policy = cache_policy(read_once)

        tokens = [divide(gl.maximum(slot, 0), layer.top_k) for slot in slots]
        is_int8, lowest, factors = 0, 0, tokens
        if C.int8 and not is_down:
            lowest = gl.load(layer.int8_bases + expert * columns + job.block)
            factors = [gl.load(layer.x_scale + token) for token in tokens]
            unfit = (lowest < 0) | (done > 0)
            for i in gl.static_range(len(slots)):
                unfit |= (factors[i] < 0) & (slots[i] >= 0)
            is_int8 = 1 - any_thread(unfit, LOADER_BARRIER, LOADERS).to(gl.int32)
            factors = [scale + lowest - 132 for scale in factors]
        if finished < count * columns:
            if C.prefetch_down:
                share = gl.minimum(job.blocks * inputs * 32, C.prefetch_down // 4)
                prefetch_to_l2(codes + (thread >> 5) * share, share, policy, thread & 31 == 0)
            while finished < count * columns:
                finished = load_acquire(counter)

        # A tile that is too large for bf16, and has to do without int8, takes several turns with the same ticket.
        size = gl.minimum(count - done, gl.where(is_down | (is_int8 != 0), C.tile, C.bf16_tile))
        variant, capacity = _choose_variant(is_int8, size, C)
        is_long = ((capacity <= C.long_to) | (is_int8 != 0)) & (stop & 128 == 0)
        halves, token_bytes = 1 + is_long.to(gl.int32), inputs << (1 - is_int8)
        task = task_address(base, number, C)
        for i in gl.static_range(len(slots)):
            entry, used = task + ENTRIES + mine[i] * 8, mine[i] < size
            source = gl.where(used, gl.where(is_down, first_row + mine[i], tokens[i]) * token_bytes, -1)
            store_shared(base + C.sources_at + mine[i] * 4, source, mine[i] < (C.tile + 31) // 32 * 32)
            target = (tokens[i] if C.atomic else slots[i]) * layer.hidden
            store_shared(entry, gl.where(used, target, -1), mine[i] < C.tile)
            store_shared(entry + 4, factors[i], used & (is_int8 != 0))
            copy_4(entry + 4, layer.weights + slots[i], used & is_down)
        steps, subtile = (stop - start) >> (6 + halves), done // C.bf16_tile
        _describe(
            task,
            (variant, size, steps, expert, job.block, job.blocks, first_row + done, job.tile, lowest, job.part, job.parts)
            + (job.split * C.subtiles + subtile, job.split * job.parts * C.partial_rows + done)
            + (gl.where(is_down, DOWN, GATE_UP - is_int8), halves, halves),
            thread,
        )
        mark(layer, 6, task, thread == 0, C)
        number, done = number + 1, gl.where(done + size == count, 0, done + size)

        scale_row = row + (thread >> 6) * last_128 + (thread & 48) * 2
        scales = advance(gl.where(is_down, layer.down_scales, layer.gate_up_scales), scale_row, inputs >> 5)
        codes, scales = codes + (((thread >> 6) * inputs + start) * 8 + (thread & 63) * 16), scales + ((thread & 15) * 16 + start)
        source = gl.where(is_down, layer.h.to(layer.x.dtype), gl.where(is_int8 != 0, layer.x_int8, layer.x))
        source += (start << (1 - is_int8)) + (thread & 15) * 16
        tokens_to = CODES_AT + halves * HALF_BYTES + (thread & 8) * capacity * 16 + (thread >> 4) * 512 + ((thread ^ thread >> 2 & 4) & 7) * 16
        stage_size, passes, last_128 = stage_bytes(halves, capacity, is_int8), halves - is_int8, last_128 * (inputs >> 1)
        step, left = 0, steps * job.blocks
        while left > 0:
            dont_unroll()
            left -= 1
            ticket = draw_ticket(layer.counters, ticket, (thread | left | done) == 0)
            ring = _claim(ring, stage_size, C)
            stage, first = base + ring.end - stage_size, step * halves
            # With the XOR last, no uniform register enters the address: ptxas 12.8 miscompiles that beside a policy.
            to = (stage + thread * 16) ^ swizzle(thread >> 4)
            _copy_weights(to, Weights(advance(codes, first, 1024), advance(scales, first >> 1, 256), inputs * 16, last_128, policy), is_long)
            for piece in range(passes):
                dont_unroll()
                at = advance(source, step * passes + piece, 256)
                _copy_tokens(stage + tokens_to + piece * capacity * 256, at, base + C.sources_at + (thread >> 4) * 16, size, C)
            _signal_full(ring, C)
            step += 1
            if step == steps:
                step, codes, scales = 0, advance(codes, inputs, 128), advance(scales, inputs, 8)
        mark(layer, 8, base, thread == 0, C)
        ticket = _share(ticket, base, thread, C)

    _describe(task_address(base, number, C), repeated(gl.to_tensor(-1), 4), thread)
    _signal_full(_claim(ring, 1024, C), C)
    await_copies()
