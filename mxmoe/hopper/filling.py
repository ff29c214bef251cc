"""The loader's inner loop: copy a task's weights and tokens into the ring, stage by stage."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import (
    advance,
    barrier_arrive_after_copies,
    copy_16,
    copy_16_with_policy,
    dont_unroll,
    draw_ticket,
    load_shared_4,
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
)

# While the first stages are few at a time, the earliest arrive sooner, and so does the code that uses them.
SLOW_START = gl.constexpr(28)  # stages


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
    policy: gl.tensor
    activations: gl.tensor  # shared memory holds each token's offset from here, at `C.sources_at`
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
    if (number < SLOW_START) & (in_flight >= 2):
        await_full(base, number - 2, C)
    return Filling(base, number + 1, start + size, in_flight + 1, used + taken, sizes << 8 | taken >> 10)


@gluon.jit
def signal_full(ring: Filling, C: gl.constexpr) -> None:
    """The barrier completes once the copies have landed, so wgmma may read them with no further fence."""
    barrier_arrive_after_copies(full_barrier(ring.base, ring.number - 1, C))


@gluon.jit
def _copy_codes(to: gl.tensor, codes: gl.tensor, last_128: gl.tensor, both: gl.tensor, what: Copies) -> None:
    """Of a half's 1024 bytes for 16 rows, 64 threads take 16 each."""
    for side in gl.static_range(2):
        start = advance(codes, last_128, 1) if side else codes
        for i in gl.static_range(4):
            at = advance(start, what.inputs, 16 * i)
            copy_16_with_policy(to + (side * 4 + i) * 2048, at, what.policy)
            copy_16_with_policy(to + (side * 4 + i) * 2048 + HALF_BYTES, at + 1024, what.policy, both)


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
def fill_stages(ring: Filling, what: Copies, tickets: gl.tuple, thread: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """`tickets` is their counter, the present one, and whether to draw the next, which hides behind the last stage."""
    counter, ticket, draws = tickets
    codes = what.codes + ((thread >> 6) * what.inputs * 8 + (thread & 63) * 16)
    scale_row = (thread >> 6) * what.last_128 + (thread & 48) * 2
    scales = what.scales + (scale_row * (what.inputs >> 5) + (thread & 15) * 16)
    activations, last_128 = what.activations + (thread & 15) * 16, what.last_128 * (what.inputs >> 1)
    tokens_to = CODES_AT + what.stage_halves * HALF_BYTES + (thread & 8) * what.capacity * 16 + (thread >> 4) * 512
    tokens_to += ((thread ^ thread >> 2 & 4) & 7) * 16
    size = stage_bytes(what.stage_halves, what.capacity, what.is_int8)
    half, left = 0, ((what.halves + what.stage_halves - 1) >> (what.stage_halves - 1)) * what.blocks
    while left > 0:
        dont_unroll()
        left -= 1
        ticket = draw_ticket(counter, ticket, draws & (left == 0))
        ring = claim(ring, size, C)
        stage, halves = ring.base + ring.end - size, gl.minimum(what.halves - half, what.stage_halves)
        # With the XOR last, no uniform register enters the address: ptxas 12.8 miscompiles that beside a policy.
        to = (stage + thread * 16) ^ swizzle(thread >> 4)
        copy_16_with_policy(to, advance(scales, half >> 1, 256), what.policy)
        _copy_codes(to + CODES_AT, advance(codes, half, 1024), last_128, halves == 2, what)
        for piece in range(gl.maximum(halves - what.is_int8, 1)):
            dont_unroll()
            at, offsets_at = (
                advance(activations, (half >> what.is_int8) + piece, 256),
                ring.base + C.sources_at + (thread >> 4) * 16,
            )
            _copy_tokens(stage + tokens_to + piece * what.capacity * 256, at, offsets_at, what.count, C)
        signal_full(ring, C)
        half += halves
        if half == what.halves:
            half, codes, scales = 0, advance(codes, what.inputs, 128), advance(scales, what.inputs, 8)
    return ring, ticket
