"""The loader's inner loop: copy a task's weights and tokens into the ring, stage by stage."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import (
    advance,
    barrier_arrive_after_copies,
    copy_16,
    copy_16_with_policy,
    copy_run,
    dont_unroll,
    draw_ticket,
    load_shared,
    uniform,
)
from mxmoe.hopper.ring import (
    CODES_AT,
    HALF_BYTES,
    STAGES,
    await_empty,
    await_full,
    full_barrier,
    place,
    stage_bytes,
    swizzle,
    swizzled_place,
)

TOGETHER = gl.constexpr(5)  # addresses of tokens that are in registers at once


class Filling(NamedTuple):
    """The ring, as the loader sees it."""

    base: gl.tensor
    number: gl.tensor  # of the next stage
    end: gl.tensor  # of the last one
    in_flight: gl.tensor  # stages not yet seen empty
    used: gl.tensor  # their bytes, with any that were skipped at the ring's end
    sizes: gl.tensor  # the same in KiB, a byte each, the newest lowest


class Copies(NamedTuple):
    """What a task's stages hold. Addresses are those of its first input."""

    codes: gl.tensor
    scales: gl.tensor
    inputs: gl.tensor  # of a row, with padding
    last_128: gl.tensor  # rows from the first 128 of a block to the last: gate to up, in a gate/up product
    rows: gl.tuple  # that are not padding, from the start of each of those two
    policy: gl.tensor
    activations: gl.tensor  # for x, shared memory holds each token's offset from here, at `C.sources_at`
    h_pitch: gl.tensor  # 0 for x
    count: gl.tensor
    capacity: gl.tensor  # the variant's tokens
    is_int8: gl.tensor
    stage_halves: gl.tensor
    halves: gl.tensor  # of a block of outputs
    blocks: gl.tensor


@gluon.jit
def claim(ring: Filling, size: gl.tensor, C: gl.constexpr) -> Filling:
    """Wait for room for one more stage."""
    base, number, end, in_flight, used, sizes = ring
    start = place(end, size, C)
    taken = size + gl.where(start == end, 0, C.ring_bytes - end)
    while (used + taken > C.ring_bytes) | (in_flight == STAGES):
        await_empty(base, number - in_flight, C)
        in_flight -= 1
        used -= ((sizes >> 8 * in_flight).to(gl.int32) & 255) << 10
    # While the first stages are few at a time, the earliest arrive sooner, and so does the code that uses them.
    if (number < C.slow_start) & (in_flight >= 2):
        await_full(base, number - 2, C)
    return Filling(base, number + 1, start + size, in_flight + 1, used + taken, sizes << 8 | taken >> 10)


@gluon.jit
def signal_full(ring: Filling, C: gl.constexpr) -> None:
    """The barrier completes once the copies have landed, so wgmma may read them with no further fence."""
    barrier_arrive_after_copies(full_barrier(ring.base, ring.number - 1, C))


@gluon.jit
def _copy_codes(to: gl.tensor, thread: gl.tensor, codes: gl.tensor, policy: gl.tensor, padding: gl.tensor) -> None:
    """Of a half's 1024 bytes for 16 rows, 8 threads take 128 each."""
    for i in gl.static_range(8):
        copy_16_with_policy(
            ((to + (thread >> 3) * 1024) ^ (thread & 7) * 16 ^ swizzle(i // 2)) + i * 128,
            codes + i * 128,
            policy,
            padding,
        )


@gluon.jit
def _copy_tokens(to: gl.tensor, start: gl.tensor, offsets: gl.tuple, count: gl.tensor, capacity: gl.tensor) -> None:
    """256 bytes of every 16th token, of which 8 threads take 32 each."""
    sources = [start + offset.to(gl.uint32) for offset in offsets]
    for side in gl.static_range(2):
        for i in gl.static_range(len(sources)):
            copy_16(to + side * capacity * 128 + i * 2048, sources[i] + side * 128, i * 16 < count)


@gluon.jit
def _gather_tokens(to: gl.tensor, start: gl.tensor, offsets: gl.tuple, thread: gl.tensor, what: Copies) -> None:
    to, count = to + swizzled_place(thread), what.count - (thread >> 3)
    _copy_tokens(to, start, offsets[: min(TOGETHER, len(offsets))], count, what.capacity)
    if len(offsets) > TOGETHER and what.count > TOGETHER * 16:
        _copy_tokens(to + TOGETHER * 2048, start, offsets[TOGETHER:], count - TOGETHER * 16, what.capacity)


@gluon.jit
def fill_stages(ring: Filling, what: Copies, tickets: gl.tuple, thread: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """`tickets` is their counter, the present one, and whether to draw the next, which hides behind the last stage.

    A copy holds its address registers until it leaves a queue, and ptxas reuses them at once if it can. Copies would
    then go one by one, more slowly than the multipliers work. So each address serves several, and stays alive.
    """
    counter, ticket, draws = tickets
    first_row = (thread >> 6) * what.last_128
    codes = what.codes + ((first_row + (thread & 56) * 2) * (what.inputs >> 1) + (thread & 7) * 16)
    rows = gl.where(thread < 64, what.rows[0], what.rows[1]) - (thread & 56) * 2
    scales = what.scales + ((first_row + (thread & 48) * 2) * (what.inputs >> 5) + (thread & 15) * 16)
    TILE: gl.constexpr = C.tile
    offsets: gl.tuple = ()
    for first in gl.static_range(0, TILE, 16):
        offsets += (load_shared(ring.base + C.sources_at + (first + (thread >> 3)) * 4) + (thread & 7) * 16,)
    warp = uniform(thread >> 5)
    size = stage_bytes(what.stage_halves, what.capacity, what.is_int8)
    half, left = 0, ((what.halves + what.stage_halves - 1) >> (what.stage_halves - 1)) * what.blocks
    while left > 0:
        dont_unroll()
        left -= 1
        ticket = draw_ticket(counter, ticket, draws & (left == 0))
        ring = claim(ring, size, C)
        stage, halves = ring.base + ring.end - size, gl.minimum(what.halves - half, what.stage_halves)
        # With the XOR last, no uniform register enters the address: ptxas 12.8 miscompiles that beside a policy.
        copy_16_with_policy((stage + thread * 16) ^ swizzle(thread >> 4), advance(scales, half >> 1, 256), what.policy)
        at = advance(codes, half, 1024)
        _copy_codes(stage + CODES_AT, thread, at, what.policy, rows <= 0)
        if halves == 2:
            _copy_codes(stage + CODES_AT + HALF_BYTES, thread, at + 1024, what.policy, rows <= 0)
        to = stage + CODES_AT + what.stage_halves * HALF_BYTES
        if what.h_pitch == 0:
            for piece in range(gl.maximum(halves - what.is_int8, 1)):
                dont_unroll()
                start = what.activations + ((half >> what.is_int8) + piece) * 256
                _gather_tokens(to + piece * what.capacity * 256, start, offsets, thread, what)
        elif warp < 2 * halves >> what.is_int8:  # a run for each
            run = what.activations + ((2 * half >> what.is_int8) + warp) * what.h_pitch
            copy_run(
                to + warp * what.capacity * 128, run, what.count * 128, full_barrier(ring.base, ring.number - 1, C)
            )
        signal_full(ring, C)
        half += halves
        if half == what.halves:
            half, codes, scales = 0, advance(codes, what.inputs, 128), advance(scales, what.inputs, 8)
            rows -= 256
    return ring, ticket
